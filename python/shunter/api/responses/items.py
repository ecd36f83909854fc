"""Reads the input items of the Responses API as a conversation."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from shunter.api.agents.reasoning import unpack_reasoning
from shunter.api.agents.request import MessageBuilder, unsupported
from shunter.api.responses.errors import needs_state
from shunter.api.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, Tool, Toolset, function_name
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject

TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class Part(msgspec.Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(msgspec.Struct, gc=False):
    """The fields of all types of item. A message and a reference may both come without a type."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: str | list[Part] | Part | None = None
    tools: list[Tool] | None = None


def read_items(items: Sequence[Item], history: MessageBuilder, toolset: Toolset) -> None:
    for item in items:
        match item.type or ("item_reference" if item.id and not item.role else "message"):
            case "message":
                if item.role is None or item.content is None:
                    raise ApiError(400, "a message in input needs a role and content", param="input")
                history.add_text(item.role, _text(item.content))
            case "reasoning":
                history.add_reasoning(
                    _text(item.content) or unpack_reasoning(item.encrypted_content) or _text(item.summary)
                )
            case "function_call":
                history.add_call(item.call_id, _called(item), item.arguments)
            case "custom_tool_call":
                history.add_call(item.call_id, _called(item), {CUSTOM_INPUT: item.input or ""})
            case "function_call_output" | "custom_tool_call_output":
                history.add_result(item.call_id, _text(item.output))
            case "tool_search_call":
                history.add_call(item.call_id, TOOL_SEARCH, item.arguments)
            case "tool_search_output":
                names = ", ".join(toolset.add(item.tools or ()))
                history.add_result(item.call_id, f"Tools found: {names or 'none'}")
            case "additional_tools":
                toolset.add(item.tools or ())
            case "item_reference" | "compaction" as kind:
                raise needs_state(f"an input item of type {kind!r}", param="input")
            case kind:
                raise unsupported("input", f"input items of type {kind[:40]!r} are not supported")


def _called(item: Item) -> str:
    if not item.name:
        raise ApiError(400, f"a {item.type} in input needs a name", param="input")
    return function_name(item.name, item.namespace)


def _text(content: str | list[Part] | Part | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if part.type not in (*TEXT_PARTS, "refusal"):
            message = f"content of type {part.type[:40]!r} is not supported: this API takes only text"
            raise unsupported("input", message)
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise ApiError(400, f"a content part of type {part.type!r} has no text", param="input")
        texts.append(text)
    return "\n".join(texts)
