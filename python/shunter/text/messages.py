"""Chat messages as clients send them, and as templates expect them."""

from typing import Literal

import msgspec

from shunter._core import InvalidInput


class _ToolCall(msgspec.Struct, gc=False):
    """Only their presence is read."""


class ContentPart(msgspec.Struct, gc=False):
    type: str
    text: str | None = None


class Message(msgspec.Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | tuple[ContentPart, ...] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[_ToolCall, ...] | None = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls:
            raise InvalidInput("messages with tool_calls are not supported")
        fields = {
            # OpenAI's newer name for "system". Templates that do not know a role often drop its message.
            "role": "system" if self.role == "developer" else self.role,
            "content": self._text(),
            "name": self.name,
            "reasoning_content": self.reasoning_content,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _text(self) -> str:
        if not isinstance(self.content, tuple):
            return self.content or ""
        texts = []
        for part in self.content:
            if part.type != "text":
                raise InvalidInput(f"content of type {part.type[:40]!r} is not supported, only 'text'")
            if part.text is None:
                raise InvalidInput("a content part of type 'text' has no text")
            texts.append(part.text)
        return "\n".join(texts)
