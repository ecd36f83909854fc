"""The kinds of tool in the Responses API. Models know only functions, so each is offered as one."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec

from shunter._core import InvalidInput
from shunter.api.agents.request import function_tool, unsupported
from shunter.api.neutral.request import NamedTool
from shunter.http.errors import ApiError
from shunter.text.grammar.regular import lark_to_regex
from shunter.text.messages import JsonObject

CUSTOM_INPUT = "input"  # The one parameter of the function that stands for a custom tool.
TOOL_SEARCH = "tool_search"

log = logging.getLogger(__name__)


class InputFormat(msgspec.Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: list["Tool"] | None = None  # The members of a namespace.
    execution: str | None = None
    defer_loading: bool | None = None
    external_web_access: bool | None = None
    output_format: str | None = None


class ToolChoice(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ToolChoice"] | None = None


class ToolName(NamedTuple):
    """How the client knows a function."""

    type: str
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def parse_tools(tools: Sequence[JsonObject]) -> list[Tool]:
    try:
        return msgspec.convert(tools, list[Tool])
    except (msgspec.ValidationError, RecursionError) as error:
        raise ApiError(400, f"tools is malformed: {error}", param="tools") from error


class Toolset:
    """The functions that the model is offered, by the names that it sees."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.names: dict[str, ToolName] = {}
        self.left_out: set[str] = set()  # These are types of tools.
        self._functions: dict[str, JsonObject] = {}
        # Only a client's search can load a deferred tool. Without one, all are offered from the start.
        self.add(tools, defer=any(map(_is_client_search, tools)))
        if self.left_out and not self.names:
            raise _not_hosted(min(self.left_out))
        for kind in self.left_out:
            _log_left_out(kind)

    def add(self, tools: Sequence[Tool], *, defer: bool = False) -> list[str]:
        """Returns the functions' names. A tool replaces one of its name from an earlier call."""
        added: dict[str, None] = {}
        for outer in tools:
            is_namespace = outer.type == "namespace"
            namespace = _name_of(outer) if is_namespace else None
            preface = outer.description if is_namespace else None
            for tool in (outer.tools or ()) if is_namespace else (outer,):
                if _is_codex_default(tool):
                    self.left_out.add(tool.type)
                    continue
                if (defer and tool.defer_loading) or (
                    tool.type == TOOL_SEARCH and not _is_client_search(tool)
                ):
                    continue
                if tool.type not in ("function", "custom", TOOL_SEARCH):
                    raise _not_hosted(tool.type)
                known = ToolName(tool.type, _name_of(tool), namespace)
                name = function_name(known.name, namespace)
                if name in added:
                    raise ApiError(400, f"two tools are named {name!r}", param="tools")
                self.names[name], self._functions[name] = known, _as_function(tool, name, preface)
                added[name] = preface = None  # A namespace is described once, with its first member.
        return list(added)

    def choose(
        self, choice: Literal["none", "auto", "required"] | ToolChoice
    ) -> tuple[list[JsonObject], Literal["auto", "required"] | NamedTool]:
        """The functions for the prompt, and the choice among them."""
        if choice == "none":
            return [], "auto"
        if not isinstance(choice, ToolChoice):
            return list(self._functions.values()), choice
        if choice.type != "allowed_tools":
            return list(self._functions.values()), NamedTool(self._chosen(choice))
        allowed = {self._chosen(member) for member in choice.tools or ()}
        return [
            function for name, function in self._functions.items() if name in allowed
        ], choice.mode or "auto"

    def _chosen(self, choice: ToolChoice) -> str:
        if choice.type not in ("function", "custom", TOOL_SEARCH):
            raise _not_hosted(choice.type, "tool_choice")
        name = function_name(choice.name or choice.type, choice.namespace)
        if name not in self.names:
            raise ApiError(400, f"tool_choice names {name!r}, which is not in tools", param="tool_choice")
        return name


def _is_codex_default(tool: Tool) -> bool:
    """Codex adds these hosted tools unasked, in this form, and works without them. Whoever names one in
    another form has chosen it, and is told that it is lacking."""
    if tool.type == "web_search":
        return tool.external_web_access is not None
    return tool.type == "image_generation" and tool.output_format == "png"


def _is_client_search(tool: Tool) -> bool:
    return tool.type == TOOL_SEARCH and tool.execution == "client"


def _name_of(tool: Tool) -> str:
    if name := TOOL_SEARCH if tool.type == TOOL_SEARCH else tool.name:
        return name
    raise ApiError(400, f"a tool of type {tool.type!r} needs a name beside its type", param="tools")


def _as_function(tool: Tool, name: str, preface: str | None) -> JsonObject:
    description = "\n\n".join(filter(None, [preface, tool.description])) or None
    if tool.type != "custom":
        return function_tool(name, description, tool.parameters, strict=tool.strict)
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    match tool.format:
        case InputFormat("grammar", "regex", definition):
            text["pattern"] = f"^(?:{definition})$"
        case InputFormat("grammar", "lark", definition):
            text["description"] += f" It must match this Lark grammar:\n{definition}"
            try:
                text["pattern"] = f"^(?:{lark_to_regex(definition)})$"
            except InvalidInput as error:
                message = f"the grammar of {name[:100]!r} cannot be enforced in a call: {error}"
                advice = "Give the tool the format 'text', or hold the answer to structured_outputs.grammar"
                raise unsupported("tools", f"{message}. {advice}") from error
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: text},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    return function_tool(name, description, parameters, strict="pattern" in text)


def _not_hosted(kind: str, param: str = "tools") -> ApiError:
    message = f"tools of type {kind[:40]!r} are not supported; define the tool as a function, and run it"
    return unsupported(param, f"{message} in the client")


@lru_cache
def _log_left_out(kind: str) -> None:
    log.warning("requests offer the hosted tool %s, which this server lacks; the model gets the others", kind)
