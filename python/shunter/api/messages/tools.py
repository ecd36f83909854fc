"""The tools of a Messages request."""

from collections.abc import Sequence

import msgspec

from shunter.api.agents.request import function_tool, unsupported
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject


class Tool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Toolset:
    """A deferred tool is offered to the model once the conversation refers to it."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._functions: dict[str, JsonObject] = {}
        self._hidden: set[str] = set()
        for tool in tools:
            if tool.name in self._functions:
                raise ApiError(400, f"two tools are named {tool.name!r}", param="tools")
            name = self.define(tool)
            if tool.defer_loading:
                self.hide(name)

    def define(self, tool: Tool) -> str:
        if tool.type not in (None, "custom"):
            message = f"tools of type {tool.type[:40]!r} are not supported: give the tool an input_schema"
            raise unsupported("tools", f"{message} in place of its type, and run it in the client")
        if not tool.name or tool.input_schema is None:
            raise ApiError(400, "each tool needs a name and an input_schema", param="tools")
        examples = [f"Example input: {msgspec.json.encode(it).decode()}" for it in tool.input_examples or ()]
        description = "\n".join(filter(None, [tool.description, *examples])) or None
        self._functions[tool.name] = function_tool(
            tool.name, description, tool.input_schema, strict=tool.strict
        )
        self.show(tool.name)
        return tool.name

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def hide(self, name: str) -> None:
        self._hidden.add(name)

    def functions(self) -> list[JsonObject]:
        return [function for name, function in self._functions.items() if name not in self._hidden]
