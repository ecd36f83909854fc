"""Splits an assistant's text into reasoning, content and tool calls, as it arrives."""

from dataclasses import dataclass, field

import msgspec

from shunter.text.stop_strings import StopStrings
from shunter.text.tool_calls.events import CallEvent
from shunter.text.tool_calls.formats import CallFormat
from shunter.text.tool_calls.reader import CallExtractor, CallText
from shunter.text.tool_calls.tools import Tools

THINK, END_THINK = "<think>", "</think>"


class Reasoning(msgspec.Struct, gc=False, array_like=True, tag=0):
    text: str


Part = str | Reasoning | CallEvent  # A plain string is content.


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """Describes what a request's output may hold besides content."""

    may_reason: bool = False
    reasoning_begun: bool = False  # The prompt ends with the opening tag.
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)
    one_call: bool = False
    forced: bool = False  # After any reasoning, a grammar allows only calls or only JSON.

    @property
    def markers(self) -> tuple[str, ...]:
        return ((THINK, END_THINK) if self.may_reason else ()) + (self.calls.markers if self.calls else ())


class OutputParser:
    """The parts do not depend on how the text is cut. Newlines next to a marker belong to it.

    `constrained` says that a grammar holds each call outside the reasoning, from its opener on.
    """

    def __init__(self, spec: OutputSpec, *, constrained: bool = False) -> None:
        self._spec = spec
        self._guided = constrained
        self._reasoning = spec.reasoning_begun
        # This buffers the output until it is known whether it starts with <think>.
        self._start = "" if spec.may_reason and not spec.reasoning_begun else None
        self._reasoning_end = StopStrings([END_THINK])
        self._after_marker = spec.reasoning_begun
        self._newlines = ""  # Newlines are held back until it is known what follows them.
        self._calls = self._call_extractor()
        self._initials = {marker[0] for marker in (END_THINK, *(self._calls.markers if self._calls else ()))}
        self._idle = False  # No text is held back but newlines.
        # These are the latest run of calls inside the reasoning, and its text while nothing has followed it.
        self._tentative_calls: list[CallEvent] = []
        self._tentative_text: list[str] = []
        # This is the whitespace after the reasoning, while those calls are tentative.
        self._blank: list[str] = []

    def push(self, text: str) -> list[Part]:
        parts: list[Part] = []
        if self._idle and self._initials.isdisjoint(text):  # Nearly every token goes this way.
            if not text:
                return parts
            if self._calls is not None:
                self._calls.before = text
            if self._newlines or self._after_marker or "\n" in text:
                self._take(text, parts)
                return parts
            return [Reasoning(text) if self._reasoning else text]
        self._read(text, parts)
        held = self._start is not None or self._tentative_text or self._reasoning_end.holds_text
        self._idle = not held and (self._calls is None or self._calls.idle)
        return parts

    def flush(self, *, cut_short: bool = False) -> list[Part]:
        """Call it at the end of the output. Unless that was cut short, calls left in the reasoning count."""
        parts: list[Part] = []
        if self._reasoning:
            self._read_reasoning(self._reasoning_end.flush(), parts, last=True)
        else:
            self._read_content(self._start or "", parts, last=True)
        if self._tentative_calls and not cut_short:
            return [*parts, *self._tentative_calls]
        self._release_tentative_text(parts)
        if self._newlines and not self._reasoning:
            parts.append(self._newlines)
        return parts

    def _read(self, text: str, parts: list[Part]) -> None:
        if self._start is not None:
            text = self._read_start(text)
        if self._reasoning:
            thought = self._reasoning_end.push(text)
            closed = self._reasoning_end.match is not None
            self._read_reasoning(thought, parts, last=closed)
            if not closed:
                return
            text = self._reasoning_end.flush()
            self._close_reasoning(parts)
        self._read_content(text, parts, last=False)

    def _call_extractor(self) -> CallExtractor | None:
        spec = self._spec
        if spec.calls is None:
            return None
        if self._reasoning:
            return CallExtractor(spec.calls, spec.tools, offered_only=True)
        return CallExtractor(spec.calls, spec.tools, constrained=self._guided, forced=spec.forced)

    def _read_start(self, text: str) -> str:
        text = f"{self._start}{text}"
        words = text.lstrip("\n")
        self._newlines += text[: len(text) - len(words)]
        self._start = words if THINK.startswith(words) and words != THINK else None
        if words.startswith(THINK):
            self._reasoning = True
            self._calls = self._call_extractor()
            self._pass_marker()
        return words.removeprefix(THINK) if self._start is None else ""

    def _read_reasoning(self, text: str, parts: list[Part], *, last: bool) -> None:
        events: list[CallEvent] = []
        for piece in [text] if self._calls is None else self._calls.push(text, last=last):
            if isinstance(piece, CallText):
                if not self._tentative_text:
                    self._tentative_calls = []
                self._tentative_calls += events
                self._tentative_text.append(piece.text)
                events = []
            elif not isinstance(piece, str):
                events.append(piece)
            elif self._tentative_text and not piece.strip():
                self._tentative_text.append(piece)
            else:
                self._release_tentative_text(parts)
                self._take(piece, parts)

    def _close_reasoning(self, parts: list[Part]) -> None:
        """Calls just before </think> stay tentative, until it is known whether content follows."""
        if not (self._tentative_text and self._tentative_calls):
            self._release_tentative_text(parts)
            self._tentative_calls = []
            self._pass_marker()
        self._reasoning = False
        self._calls = self._call_extractor()

    def _read_content(self, text: str, parts: list[Part], *, last: bool) -> None:
        if self._tentative_text:
            self._blank.append(text)
            if not text.strip():
                return
            text = "".join(self._blank)
            self._reasoning = True
            self._release_tentative_text(parts)
            self._reasoning, self._tentative_calls = False, []
            self._pass_marker()
        for piece in [text] if self._calls is None else self._calls.push(text, last=last):
            if isinstance(piece, str):
                self._take(piece, parts)
            else:
                self._pass_marker()
                if not isinstance(piece, CallText):
                    parts.append(piece)

    def _release_tentative_text(self, parts: list[Part]) -> None:
        if self._tentative_text:
            self._take("".join(self._tentative_text), parts)
            self._tentative_text = []

    def _take(self, text: str, parts: list[Part]) -> None:
        if self._after_marker:
            text = text.lstrip("\n")
        if words := text.rstrip("\n"):
            shown, self._newlines = self._newlines + words, text[len(words) :]
            parts.append(Reasoning(shown) if self._reasoning else shown)
            self._after_marker = False
        else:
            self._newlines += text

    def _pass_marker(self) -> None:
        self._newlines, self._after_marker = "", True
