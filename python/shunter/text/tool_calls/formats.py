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
    tags: Tags | None = None  # With None, the arguments are a JSON object.
    call_id: CallId | None = None
    delimiter: str = ""  # This goes between two calls.
    in_list: bool = False  # One opener comes before a JSON list of all the calls.
    section: tuple[str, ...] = ()  # These markers go before and after all of an output's calls.
    separators: tuple[str, ...] = ()  # These markers occur within a spelling.

    @property
    def markers(self) -> tuple[str, ...]:
        """The pieces that a vocabulary may have as single tokens."""
        return (*self.openers, *self.section, *self.separators, *filter(None, [self.closer]))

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
        return f"{before}{(spelling.delimiter or self.delimiter).join(whole)}{after}"


# Formats are detected in this order, which matters because the last two share their markers.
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
FORMAT_ALIASES = {"deepseek_v31": "deepseek_v3", "qwen3_xml": "qwen3_coder"}
