"""Chat messages as clients send them, and as templates expect them."""

from contextlib import suppress
from typing import Any, Literal

import msgspec

from shunter._core import InvalidInput

JsonObject = dict[str, Any]


class FunctionCall(msgspec.Struct, gc=False):
    name: str
    arguments: str | JsonObject | None = None  # OpenAI sends JSON in a string, and transformers an object.


class ToolCall(msgspec.Struct, gc=False, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> JsonObject:
        """Arguments that are no JSON object stay a string."""
        name, arguments = self.function.name, self.function.arguments or {}
        if isinstance(arguments, str):
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                arguments = msgspec.json.decode(arguments, type=JsonObject | None) or {}
        call = {"id": self.id, "type": self.type, "function": {"name": name, "arguments": arguments}}
        return _without_nulls(call)


class ContentPart(msgspec.Struct, gc=False):
    type: str
    text: str | None = None


class Message(msgspec.Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | tuple[ContentPart, ...] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[ToolCall, ...] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None

    def for_template(self) -> JsonObject:
        fields = {
            # "developer" is OpenAI's newer name for "system". Templates often drop a role that they do not
            # know.
            "role": "system" if self.role == "developer" else self.role,
            "content": self.text(),
            "name": self.name,
            "reasoning_content": self.reasoning if self.reasoning_content is None else self.reasoning_content,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        # Beside calls, some templates tell a null content from an empty one.
        wordless = self.role == "assistant" and self.tool_calls and self.content is None
        return _without_nulls(fields) | ({"content": None} if wordless else {})

    def text(self) -> str:
        if not isinstance(self.content, tuple):
            return self.content or ""
        texts = []
        for part in self.content:
            if part.type != "text":
                raise InvalidInput(
                    f"content of type {part.type[:40]!r} is not supported: this API takes only text"
                )
            if part.text is None:
                raise InvalidInput("a content part of type 'text' has no text")
            texts.append(part.text)
        return "\n".join(texts)


def _without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
