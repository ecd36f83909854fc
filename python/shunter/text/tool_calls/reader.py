"""Finds the tool calls in a text, as it arrives."""

import msgspec

from shunter.text.stop_strings import StopStrings
from shunter.text.tool_calls.cursor import Cursor, Reading
from shunter.text.tool_calls.events import ArgumentText, CallEvent
from shunter.text.tool_calls.formats import CallFormat, Tags, TokenTags
from shunter.text.tool_calls.json_parser import JsonCallParser
from shunter.text.tool_calls.parser import BrokenCall, CallParser, NotACall
from shunter.text.tool_calls.tag_parser import TagCallParser
from shunter.text.tool_calls.token_tag_parser import TokenTagParser
from shunter.text.tool_calls.tools import Tools

_PARSERS: dict[type, type[CallParser]] = {
    type(None): JsonCallParser,
    Tags: TagCallParser,
    TokenTags: TokenTagParser,
}


class CallText(msgspec.Struct, gc=False):
    """The text of the calls that were just reported, or a marker around calls."""

    text: str


Piece = str | CallText | CallEvent  # A plain string is no part of a call.


class CallExtractor:
    """The options are `CallParser`'s."""

    def __init__(
        self,
        calls: CallFormat,
        tools: Tools,
        *,
        constrained: bool = False,
        forced: bool = False,
        offered_only: bool = False,
    ) -> None:
        self._parser = _PARSERS[type(calls.tags)](
            calls, tools, self._report, constrained=constrained, forced=forced, offered_only=offered_only
        )
        self._section = calls.section
        self._forced = forced
        self.markers = (*self._parser.triggers, *calls.section)
        self._scanner = StopStrings(self.markers)
        self._pieces: list[Piece] = []
        self.before = ""  # This is the last piece of text outside a call.
        self._cursor = Cursor()
        self._reading: Reading[None] | None = None
        self._reported = False  # An event of the call in progress has been reported.

    @property
    def idle(self) -> bool:
        """Whether text that begins no marker may bypass `push`. The caller must then set `before`."""
        return self._reading is None and not self._scanner.holds_text and not self._forced

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        pieces = self._pieces = []
        while True:
            if self._reading is not None:
                self._cursor.feed(text)
                self._cursor.ended = last
                for _ in self._reading:
                    return pieces
                text, self._reading = self._cursor.rest(), None
            words = self._scanner.push(text)
            marker, self._scanner.match = self._scanner.match, None
            if self._forced and words.strip():  # The answer is JSON, and a marker in its strings is text.
                words += (marker or "") + self._scanner.flush()
                marker, self._scanner, self._forced = None, StopStrings(()), False
            if marker is None and last:
                words += self._scanner.flush()
            if words:
                pieces.append(words)
                self.before = words
            if marker is None:
                return pieces
            text = self._scanner.flush()
            if marker in self._section:
                pieces.append(CallText(marker))
            else:
                text, self._cursor = marker + text, Cursor()
                self._reading = self._read()

    def _read(self) -> Reading[None]:
        self._reported = False
        try:
            yield from self._parser.read(self._cursor, self.before[-1:])
        except NotACall as failure:
            if isinstance(failure, BrokenCall):
                self._scanner = StopStrings(())
            # The client gets what the model wrote, unless it has had it as the start of a call.
            if not self._reported:
                self.before = self._cursor.passed()
                self._pieces.append(self.before)
                return
        self._pieces.append(CallText(self._cursor.passed()))
        self.before = ""

    def _report(self, event: CallEvent) -> None:
        self._reported = True
        if not isinstance(event, ArgumentText) or event.text:
            self._pieces.append(event)
