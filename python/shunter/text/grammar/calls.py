"""The grammar of tool calls, from their format's description."""

from shunter._core import InvalidInput
from shunter.text.grammar.lark import Lark
from shunter.text.grammar.tags import ArgumentGrammar, TagGrammar
from shunter.text.grammar.token_tags import TokenTagGrammar
from shunter.text.tool_calls.formats import CallFormat, TokenTags
from shunter.text.tool_calls.tools import Tool, Tools

COUNT = "/0|[1-9][0-9]{0,5}/"
NEWLINE = r'"\n"?'


class CallGrammar:
    """Each method returns Lark. With `strict_only`, tools that are not strict take any arguments."""

    def __init__(self, lark: Lark, calls: CallFormat, tools: Tools, *, strict_only: bool) -> None:
        self._lark = lark
        self._format = calls
        self._tags: ArgumentGrammar | None = None
        if isinstance(calls.tags, TokenTags):
            self._tags = TokenTagGrammar(lark, calls.tags)
        elif calls.tags:
            self._tags = TagGrammar(lark, calls.tags)
        self._any_arguments = self._tags.any_arguments() if self._tags else lark.json({"type": "object"})
        bodies = []
        for name, tool in tools.items():
            arguments = (
                self._any_arguments if strict_only and not tool.strict else self._arguments(name, tool)
            )
            for spelling in calls.spellings:
                head = self._spelled(calls.head(spelling, name))
                if calls.call_id is not None:
                    before = self._spelled(spelling.before_name + calls.call_id.spell(name, ""))
                    head = f"{before} {COUNT} {self._spelled(spelling.before_arguments)}"
                bodies.append(f"{head} {arguments} {self._spelled(spelling.after_arguments)}")
        self._body = lark.one_of(*bodies)

    def all_calls(self, *, several: bool) -> str:
        """Matches one or more calls, with nothing else."""
        calls, openings = self._format, self.openings(several=several)
        if calls.section or calls.in_list:
            first = (*calls.section, *calls.openers)[0]
            return f"{self._lark.marker(first)} {openings[first]}"
        return self._calls(several)

    def openings(self, *, several: bool) -> dict[str, str]:
        """Maps each marker that opens a call to the expression that must follow it."""
        calls = self._format
        openings = dict.fromkeys(calls.openers, self._after_opener(several))
        if calls.section:
            padding, end = self._spelled(calls.section_padding), self._lark.marker(calls.section[1])
            openings[calls.section[0]] = f"{padding} {self._calls(several)} {padding} {end}"
        return openings

    def _calls(self, several: bool) -> str:
        call = self._lark.rule(f"{self._lark.marker(self._format.openers[0])} {self._after_opener(several)}")
        # DeepSeek-V3 puts a newline between calls, and V3.1 does not.
        delimiter = self._spelled(self._format.delimiter) or NEWLINE
        return f"{call} ({delimiter} {call})*" if several else call

    def _after_opener(self, several: bool) -> str:
        calls, body = self._format, self._body
        if calls.in_list:
            further = f"({self._spelled(calls.delimiter)} {body})*" if several else ""
            return f'"[" {body} {further} "]"'
        # DeepSeek leaves a blank line in a call that has no arguments.
        blank = NEWLINE if calls.section_padding else ""
        return f"{self._spelled(calls.padding)} {body} {blank} {self._spelled(calls.padding + calls.closer)}"

    def _arguments(self, name: str, tool: Tool) -> str:
        try:
            if self._tags:
                return self._tags.arguments(tool.parameters, strict=tool.strict)
            return self._lark.json(tool.parameters.node)
        except (InvalidInput, LookupError) as error:
            raise InvalidInput(f"the schema of {name!r} cannot be enforced: {error}") from error
        except RecursionError as error:
            raise InvalidInput(f"the schema of {name!r} is nested too deeply") from error

    def _spelled(self, text: str) -> str:
        return self._lark.spelled(text, self._format.markers)
