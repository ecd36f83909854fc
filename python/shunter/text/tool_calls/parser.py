"""The base of the parsers of JSON calls and of tag calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from shunter.text.tool_calls.cursor import Cursor, Reading
from shunter.text.tool_calls.events import ArgumentText, CallClosed, CallEvent, CallOpened
from shunter.text.tool_calls.formats import CallFormat
from shunter.text.tool_calls.tools import NAME, Tools

# This matches what a mistyped tag leaves in a name or a key, as in `<parameter="city">` or `<function=f/>`.
STRAY_PUNCTUATION = re.compile(r"""=|\A[\s"'/]|[\s"'/]\Z""")
BEFORE_A_MENTION = frozenset(" `'\"(")  # After one of these, a tag is part of a sentence.
_COUNTED = re.compile(r"(.+)[:_.-]([0-9]{1,9})")


class NotACall(Exception):
    """The text that the cursor has passed is content."""


class BrokenCall(NotACall):
    """The cursor may be inside a value of a broken call. A value can quote whole calls, so the rest of the
    text is content too."""


class CallParser(ABC):
    """Reads the calls of one answer.

    Under a grammar (`constrained`), a call is reported as it is written. Otherwise any character could
    still spoil it, so it is reported once it is whole. `forced` says that the grammar holds every tool to
    its schema, and not only the strict ones. With `offered_only`, a name must be one of `tools`.
    """

    def __init__(
        self,
        calls: CallFormat,
        tools: Tools,
        report: Callable[[CallEvent], None],
        *,
        constrained: bool,
        forced: bool,
        offered_only: bool,
    ) -> None:
        self._format = calls
        self._tools = tools
        self._report = report
        self._guided = constrained
        self._forced = forced
        self._offered_only = offered_only or constrained
        self._counts: set[int] = set()  # These are the counts in the call ids so far.
        self._next_count = 0  # This exceeds every count so far.

    @property
    def triggers(self) -> tuple[str, ...]:
        """The markers at which content ends and `read` takes over."""
        return self._format.openers

    @abstractmethod
    def read(self, cursor: Cursor, before: str) -> Reading[None]:
        """Reads from a trigger to the end of its calls. `before` is the character before the trigger."""

    def _identify(self, written: str) -> tuple[str, int] | None:
        """The tool that the text in a name's place means, and the count if that text is an id."""
        if (form := self._format.call_id) is None:
            # Where a name is missing, the spelling's own words or the arguments land in its place.
            fixed = [spelling.before_name.partition("<")[0] for spelling in self._format.spellings]
            plausible = NAME.fullmatch(written) and written not in fixed and not written.startswith("{")
            made_up = plausible and not (self._offered_only or STRAY_PUNCTUATION.search(written))
            return (written, 0) if made_up or written in self._tools else None
        counted = _COUNTED.fullmatch(written)
        label, count = (counted[1], int(counted[2])) if counted else (written, 0)
        name = label.removeprefix(form.before_name)
        if written == form.spell(name, count) and (name in self._tools or not self._offered_only):
            return name, count
        # A model that has seen other ids gets the punctuation wrong. Only an offered tool is then believed.
        prefix = re.compile(rf"\A{re.escape(form.before_name[:-1])}[\W_]")
        names = (prefix.sub("", written), written, prefix.sub("", label), label)
        return next(((name, count) for name in names if name in self._tools), None)

    def _open(self, name: str, count: int) -> None:
        identifier = ""
        if self._format.call_id is not None:
            count = self._next_count if count in self._counts else count
            self._counts.add(count)
            self._next_count = max(self._next_count, count + 1)
            identifier = self._format.call_id.spell(name, count)
        self._report(CallOpened(identifier, name))

    def _send(self, text: str) -> None:
        self._report(ArgumentText(text))

    def _check(self, written: str, arguments: str) -> tuple[str, int]:
        """Validates a call that no grammar has constrained, and returns its name and count."""
        if (found := self._identify(written)) is None:
            raise NotACall
        tool = self._tools.get(found[0])
        if tool is not None and tool.strict and not tool.parameters.allows(arguments):
            raise NotACall
        return found

    def _send_whole(self, name: str, count: int, arguments: str) -> None:
        self._open(name, count)
        self._send(arguments)
        self._report(CallClosed())
