"""How each family spells a tool call. Where the formats have names, they are vLLM's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spelling:
    """The text around one call's name and arguments. A grammar holds the model to its whitespace, and a
    reader takes any."""

    before_name: str
    before_arguments: str
    after_arguments: str = ""
    delimiter: str = ""  # This goes between two calls, if the format's spellings differ in that.


# A parser reads this spelling as JSON, so its keys may come in any order.
JSON_OBJECT = Spelling('{"name": "', '", "arguments": ', "}")


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Arguments that are written one to an element, with strings unquoted."""

    before_key: str
    after_key: str
    after_value: str
    padding: str  # This goes on both sides of a value.
    delimiter: str  # This goes after each element.
    parent: tuple[str, str]  # These begin and end the element around all of a call's arguments.

    @property
    def stem(self) -> str:
        """The start of any element of this name, such as one in an XML file that a value holds."""
        return self.before_key.rstrip("=")

    def spell(self, key: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        padded = f"{self.padding}{text}{self.padding}"
        return f"{self.before_key}{key}{self.after_key}{padded}{self.after_value}{self.delimiter}"


NOT_STRINGS = ("array", "boolean", "integer", "null", "number", "object")


@dataclass(frozen=True, kw_only=True)
class TokenTags:
    """As `Tags`, but a model writes these with tokens that ordinary text lacks. Values have no padding."""

    tokens: tuple[str, ...]
    before_key: str
    after_key: str
    before_value: tuple[str, ...]  # If there are two, the first is for strings and the second for JSON.
    after_value: str
    delimiter: str = ""  # This goes after each element.

    @property
    def states_types(self) -> bool:
        return len(self.before_value) > 1

    @property
    def opening(self) -> str:
        """The text that pairs up with `after_value`."""
        return self.before_key.split()[0] if self.states_types else self.before_value[0]

    def spell(self, key: str, value: Any) -> str:
        is_string = isinstance(value, str)
        text = value if is_string else json.dumps(value, ensure_ascii=False)
        start = self.before_value[0 if is_string else -1]
        return f"{self.before_key}{key}{self.after_key}{start}{text}{self.after_value}{self.delimiter}"


@dataclass(frozen=True)
class CallId:
    """An id that holds the tool's name and a count of the chat's calls. It is written in the name's place."""

    before_name: str
    before_count: str

    def spell(self, name: str, count: int | str) -> str:
        return f"{self.before_name}{name}{self.before_count}{count}"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    signature: str  # A chat template or a vocabulary that has this speaks the format.
    openers: tuple[str, ...]  # The first opener is the canonical one.
    closer: str = ""
    padding: str = ""  # This goes after the opener and before the closer.
    spellings: tuple[Spelling, ...]
    tags: Tags | TokenTags | None = None  # With None, the arguments are a JSON object.
    call_id: CallId | None = None
    delimiter: str = ""  # This goes between two calls.
    in_list: bool = False  # One opener comes before a JSON list of all the calls.
    section: tuple[str, ...] = ()  # These markers go before and after all of an output's calls.
    section_padding: str = ""  # This goes between those markers and the calls.
    separators: tuple[str, ...] = ()  # These markers occur within a spelling.

    @property
    def markers(self) -> tuple[str, ...]:
        """The pieces that a vocabulary may have as single tokens."""
        in_tags = self.tags.tokens if isinstance(self.tags, TokenTags) else ()
        return (*self.openers, *self.section, *self.separators, *in_tags, *filter(None, [self.closer]))

    def spelling_in(self, template: str) -> Spelling:
        """The first spelling whose words a chat template has, or else the last."""
        for spelling in self.spellings:
            if all(word in template for word in spelling.before_arguments.split()):
                return spelling
        return self.spellings[-1]

    def head(self, spelling: Spelling, name: str) -> str:
        """The text of a call before its arguments."""
        written = json.dumps(name, ensure_ascii=False)[1:-1] if spelling is JSON_OBJECT else name
        return f"{spelling.before_name}{written}{spelling.before_arguments}"

    def spell(self, spelling: Spelling, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Writes calls as the model would. Each is a name, or the id that holds it, and arguments that
        print as JSON."""
        bodies = []
        for name, arguments in calls:
            text = "".join(map(self.tags.spell, arguments, arguments.values())) if self.tags else arguments
            bodies.append(f"{self.head(spelling, name)}{text}{spelling.after_arguments}")
        if self.in_list:
            return f"{self.openers[0]}[{self.delimiter.join(bodies)}]"
        whole = [f"{self.openers[0]}{self.padding}{body}{self.padding}{self.closer}" for body in bodies]
        before, after = self.section or ("", "")
        joined = (spelling.delimiter or self.delimiter).join(whole)
        return f"{before}{self.section_padding}{joined}{self.section_padding}{after}"


DSML = "｜DSML｜"  # This is one token, within each of DeepSeek's tags.


def _dsml(section: str) -> CallFormat:
    return CallFormat(
        signature=f"{DSML}{section}",
        section=(f"<{DSML}{section}>", f"</{DSML}{section}>"),
        section_padding="\n",
        openers=(f"<{DSML}invoke",),
        closer=f"</{DSML}invoke>",
        spellings=(Spelling(' name="', '">\n'),),
        tags=TokenTags(
            tokens=(DSML,),
            before_key=f'<{DSML}parameter name="',
            after_key='"',
            before_value=(' string="true">', ' string="false">'),
            after_value=f"</{DSML}parameter>",
            delimiter="\n",
        ),
        delimiter="\n",
    )


# Formats are detected in this order, which matters because the last three share their markers.
CALL_FORMATS = {
    "kimi_k2": CallFormat(
        signature="<|tool_calls_section_begin|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        openers=("<|tool_call_begin|>",),
        closer="<|tool_call_end|>",
        spellings=(Spelling("", "<|tool_call_argument_begin|>"),),
        separators=("<|tool_call_argument_begin|>",),
        call_id=CallId("functions.", ":"),
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v3": CallFormat(
        signature="<｜tool▁calls▁begin｜>",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        openers=("<｜tool▁call▁begin｜>",),
        closer="<｜tool▁call▁end｜>",
        spellings=(
            Spelling("function<｜tool▁sep｜>", "\n```json\n", "\n```", delimiter="\n"),  # V3 and R1
            Spelling("", "<｜tool▁sep｜>"),  # V3.1
        ),
        separators=("<｜tool▁sep｜>",),
    ),
    "granite": CallFormat(
        signature="<|tool_call|>",
        openers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 writes the second as often as the first.
        spellings=(JSON_OBJECT,),
        delimiter=", ",
        in_list=True,
    ),
    "glm47": CallFormat(
        signature="<arg_key>",
        openers=("<tool_call>",),
        closer="</tool_call>",
        spellings=(Spelling("", ""),),
        tags=TokenTags(
            tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
            before_key="<arg_key>",
            after_key="</arg_key>",
            before_value=("<arg_value>",),
            after_value="</arg_value>",
        ),
    ),
    "qwen3_coder": CallFormat(
        signature="<function=",
        openers=("<tool_call>",),
        closer="</tool_call>",
        padding="\n",
        spellings=(Spelling("<function=", ">\n", "</function>"),),
        tags=Tags(
            before_key="<parameter=",
            after_key=">",
            after_value="</parameter>",
            padding="\n",
            delimiter="\n",
            parent=("<function=", "</function>"),
        ),
        delimiter="\n",
    ),
    "hermes": CallFormat(
        signature="<tool_call>",
        openers=("<tool_call>",),
        closer="</tool_call>",
        padding="\n",
        spellings=(JSON_OBJECT,),
        delimiter="\n",
    ),
}
FORMAT_ALIASES = {"deepseek_v31": "deepseek_v3", "glm45": "glm47", "qwen3_xml": "qwen3_coder"}
