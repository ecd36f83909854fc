"""Reads the turns and content blocks of a Messages request as a conversation."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import msgspec

from shunter.api.agents.reasoning import unpack_reasoning
from shunter.api.agents.request import MessageBuilder, unsupported
from shunter.api.messages.tools import Tool, Toolset
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject

# Claude Code begins its system prompt with this line. It is meant for Anthropic's servers, and its checksum
# changes with each request, so no prompt would hit the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
MAX_DEPTH = 3  # A tool's result may hold a document, which may hold text.


class Source(msgspec.Struct):
    type: str
    data: str | None = None
    content: "str | list[ContentBlock] | None" = None


class Citations(msgspec.Struct):
    enabled: bool | None = None


class ToolChange(msgspec.Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Tool | None = None


class ContentBlock(msgspec.Struct, gc=False):
    """The fields of all types of content block."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | ContentBlock | None" = None
    is_error: bool | None = None
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    citations: Citations | list[JsonObject] | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(msgspec.Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None
    task_budget: JsonObject | None = None


class Turn(msgspec.Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock] = ""
    # Only a system message has these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


def read_turns(turns: Sequence[Turn], history: MessageBuilder, toolset: Toolset) -> None:
    """Consecutive turns of one role are one turn."""
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = (
        turn
        for index, turn in enumerate(turns)
        if turn.clear_at != "next_user_message" or index > last_question
    )
    for role, group in groupby(shown, lambda turn: turn.role):
        blocks = [block for turn in group for block in _blocks(turn.content)]
        if role == "system":
            _read_system(blocks, history, toolset)
        elif role == "user":
            _read_user(blocks, history, toolset)
        else:
            _read_assistant(blocks, history, toolset)


def _read_system(blocks: Sequence[ContentBlock], history: MessageBuilder, toolset: Toolset) -> None:
    texts = []
    for block in blocks:
        match block.type, block.tool:
            case "tool_addition", ToolChange(definition=Tool() as tool):
                toolset.define(tool)
            case "tool_addition", ToolChange(name=name):
                toolset.show(name)
            case "tool_removal", ToolChange(name=name):
                toolset.hide(name)
            case _:
                text = _text(block, toolset)
                texts.append(text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text)
    if text := "\n".join(filter(None, texts)):
        history.add_text("system", text)


def _read_user(blocks: Sequence[ContentBlock], history: MessageBuilder, toolset: Toolset) -> None:
    """Results go first, since templates expect them right after the calls."""
    texts = []
    for block in blocks:
        if block.type == "tool_result":
            result = _joined(block.content, toolset, depth=1)
            # Templates have no field for a failure, so the text must tell of it.
            history.add_result(block.tool_use_id, f"Error: {result}" if block.is_error else result)
        else:
            texts.append(_text(block, toolset))
    if texts or not blocks:
        history.add_text("user", "\n".join(texts))


def _read_assistant(blocks: Sequence[ContentBlock], history: MessageBuilder, toolset: Toolset) -> None:
    for block in blocks:
        if block.type == "thinking":
            history.add_reasoning(block.thinking or unpack_reasoning(block.signature))
        elif block.type == "tool_use":
            if not block.name:
                raise ApiError(400, "a tool_use block needs a name", param="messages")
            history.add_call(block.id, block.name, block.input)
        elif block.type != "redacted_thinking":  # Only Anthropic's models can read that.
            history.add_text("assistant", _text(block, toolset))


def _blocks(content: str | list[ContentBlock] | ContentBlock | None) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock("text", content)]
    return [content] if isinstance(content, ContentBlock) else content or []


def _joined(content: str | list[ContentBlock] | ContentBlock | None, toolset: Toolset, depth: int) -> str:
    if depth > MAX_DEPTH:
        raise ApiError(400, "content blocks are nested too deeply", param="messages")
    return "\n".join(_text(block, toolset, depth) for block in _blocks(content))


def _text(block: ContentBlock, toolset: Toolset, depth: int = 0) -> str:
    if isinstance(block.citations, Citations) and block.citations.enabled:
        raise unsupported("messages", "citations are not supported")
    match block:
        case ContentBlock("text", None):
            raise ApiError(400, "a content block of type 'text' has no text", param="messages")
        case ContentBlock("text", str(text)):
            return text
        case ContentBlock("tool_reference", tool_name=str(name)):
            toolset.show(name)
            return f"Tool found: {name}"
        case ContentBlock("document", source=Source("text" | "content") as source):
            body = _joined(source.data or source.content, toolset, depth + 1)
            return "\n".join(filter(None, [block.title, block.context, body]))
        case ContentBlock("search_result", source=str(origin)):
            return "\n".join(filter(None, [block.title, origin, _joined(block.content, toolset, depth + 1)]))
        case ContentBlock("image" | "document"):
            # At these words Claude Code drops the file from its history. At others, all later turns fail.
            opening = f"Could not process {'image' if block.type == 'image' else 'PDF'}"
            raise unsupported("messages", f"{opening}: this API takes only text")
    raise unsupported("messages", f"a content block of type {block.type[:40]!r} is not supported here")
