"""The tools that a request offers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from shunter._core import InvalidInput
from shunter.text.json_schema.schema import Schema
from shunter.text.messages import JsonObject

MAX_TOOLS = 1024
NAME = re.compile(r"\A[^\s<>]{1,256}\Z")
NO_ARGUMENTS = {"additionalProperties": False}


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=NAME.pattern)]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    function: _Function
    type: Literal["function"] = "function"


@dataclass(frozen=True)
class Tool:
    parameters: Schema
    strict: bool


Tools = Mapping[str, Tool]  # The keys are the tools' names.


def read_tools(tools: Sequence[JsonObject]) -> Tools:
    """Parses and checks `tools`. A template gets them as sent, since it prints their fields in order."""
    if len(tools) > MAX_TOOLS:
        raise InvalidInput(f"there are {len(tools)} tools, but the limit is {MAX_TOOLS}")
    found = {}
    for index, tool in enumerate(tools):
        try:
            function = msgspec.convert(tool, _Tool).function
        except msgspec.ValidationError as error:
            raise InvalidInput(f"tools[{index}] is malformed: {error}") from error
        if function.name in found:
            raise InvalidInput(f"two tools are named {function.name!r}")
        parameters = (function.parameters or NO_ARGUMENTS) | {"type": "object"}
        found[function.name] = Tool(Schema(parameters), bool(function.strict))
    return found
