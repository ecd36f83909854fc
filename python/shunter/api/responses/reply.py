"""The reply to a Responses request. Each block of the output is one item."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.json import encode

from shunter.api.agents.blocks import Block, BlockReply, named_event
from shunter.api.agents.reasoning import pack_reasoning
from shunter.api.neutral.events import Delta, Generation
from shunter.api.openai.logprobs import finite, token_name
from shunter.api.responses.tools import CUSTOM_INPUT, ToolName
from shunter.text.messages import JsonObject


@dataclass(frozen=True)
class ItemKind:
    type: str
    id_prefix: str
    field: str  # This holds the text, in the event that ends it.
    events: str | None  # The stem of the names of the text's events, if it has any.


TEXT = ItemKind("message", "msg", "text", "response.output_text")
REASONING = ItemKind("reasoning", "rs", "text", "response.reasoning_text")
FUNCTION_CALL = ItemKind("function_call", "fc", "arguments", "response.function_call_arguments")
CUSTOM_CALL = ItemKind("custom_tool_call", "ctc", "input", "response.custom_tool_call_input")
SEARCH_CALL = ItemKind("tool_search_call", "tsc", "arguments", None)
CALLS = {"function": FUNCTION_CALL, "custom": CUSTOM_CALL, "tool_search": SEARCH_CALL}


class ResponsesReply(BlockReply):
    """`settings` are the request's fields that a response repeats."""

    def __init__(
        self,
        generation: Generation,
        settings: JsonObject,
        tools: Mapping[str, ToolName],
        *,
        with_reasoning: bool,
        packs_reasoning: bool,
    ) -> None:
        super().__init__(generation, with_reasoning=with_reasoning)
        # An agent's instructions and tools are long, and a stream repeats them three times.
        self._settings = {name: msgspec.Raw(encode(value)) for name, value in settings.items()}
        self._tools = tools
        self._packs_reasoning = packs_reasoning
        self._event_count = 0
        self._delta_event = b""  # A template for the current block, with places for its text and number.
        self._with_logprobs = generation.request.sampling.logprobs is not None
        self._unsent_logprobs: list[JsonObject] = []
        # By block. A stream has them only in its deltas, since keeping them would cost a kilobyte a token.
        self._logprobs: dict[int, list[msgspec.Raw]] = {}

    def events(self, deltas: Sequence[Delta]) -> bytes:
        if not self._with_logprobs:
            return BlockReply.events(self, deltas)
        events = []
        for delta in deltas:
            tops = [self._logprob(*top) for top in delta.top_logprobs or ()]
            self._unsent_logprobs.append(self._logprob(delta.token, delta.logprob) | {"top_logprobs": tops})
            events.append(BlockReply.events(self, (delta,)))
            if delta.parts:  # These tokens were reasoning or a call, which have no log-probabilities.
                self._unsent_logprobs = []
        return b"".join(events)

    def _start(self) -> bytes:
        return self._event("response.created", response=self._response("in_progress")) + self._keep_alive()

    def _keep_alive(self) -> bytes:
        """A comment would not do, since Codex times the gaps between events."""
        return self._event("response.in_progress", response=self._response("in_progress"))

    def _on_open(self, block: Block) -> bytes:
        kind, place = self._kind(block), self._place(block)
        self._delta_event = b""
        if kind in (TEXT, REASONING, FUNCTION_CALL):  # The others' arguments must be parsed, and so be whole.
            fields: JsonObject = {"type": f"{kind.events}.delta"} | place
            fields |= {"logprobs": []} if kind is TEXT else {}
            self._delta_event = named_event(fields).removesuffix(b"}\n\n")
            self._delta_event += b',"delta":%b,"sequence_number":%d}\n\n'
        item = self._item(block, "in_progress")
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            events += self._event("response.content_part.added", **place, part=self._part(block))
        return events

    def _on_text(self, block: Block, text: str) -> bytes:
        if self._with_logprobs and block.kind == "text":
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            if not self._generation.request.stream:
                self._logprobs.setdefault(block.index, []).extend(msgspec.Raw(encode(it)) for it in logprobs)
            return self._event(f"{TEXT.events}.delta", **self._place(block), delta=text, logprobs=logprobs)
        if not self._delta_event:
            return b""
        number = self._event_count
        self._event_count = number + 1
        return self._delta_event % (encode(text), number)

    def _on_close(self, block: Block) -> bytes:
        if not self._generation.request.stream:
            return b""
        kind, place, item = self._kind(block), self._place(block), self._item(block)
        done: JsonObject = {kind.field: item[kind.field] if block.kind == "call" else block.text}
        events = []
        if kind is CUSTOM_CALL:
            events.append(self._event(f"{kind.events}.delta", **place, delta=item["input"]))
        elif kind is FUNCTION_CALL:
            done["name"] = item["name"]
        elif kind is TEXT:
            done["logprobs"] = []
        if kind.events:
            events.append(self._event(f"{kind.events}.done", **place, **done))
        if block.kind != "call":
            events.append(self._event("response.content_part.done", **place, part=item["content"][0]))
        events.append(self._event("response.output_item.done", output_index=block.index, item=item))
        return b"".join(events)

    def _end(self) -> bytes:
        response = self._final_response()
        return self._event(f"response.{response['status']}", response=response)

    def _body(self) -> bytes:
        return encode(self._final_response())

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._event_count += 1
        return named_event({"type": name, **fields, "sequence_number": self._event_count - 1})

    def _response(self, status: str) -> JsonObject:
        return {
            "id": f"resp_{self._generation.id}",
            "object": "response",
            "created_at": self._generation.created,
            "model": self._generation.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [],
            "usage": None,
            **self._settings,
        }

    def _final_response(self) -> JsonObject:
        usage = self._generation.usage()
        return self._response("incomplete" if self._cut_short else "completed") | {
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _tool(self, block: Block) -> ToolName:
        """A call of a tool that the request lacks goes out as written, so that the client can answer it."""
        return self._tools.get(block.tool) or ToolName("function", block.tool)

    def _kind(self, block: Block) -> ItemKind:
        if block.kind == "call":
            return CALLS[self._tool(block).type]
        return TEXT if block.kind == "text" else REASONING

    def _place(self, block: Block) -> JsonObject:
        place = {"item_id": self._id(self._kind(block).id_prefix, block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _part(self, block: Block) -> JsonObject:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, status: str | None = None) -> JsonObject:
        """Without a `status`, the block is closed."""
        kind = self._kind(block)
        item: JsonObject = {
            "id": self._id(kind.id_prefix, block),
            "type": kind.type,
            "status": status or ("completed" if block.complete else "incomplete"),
        }
        if block.kind != "call":
            if kind is TEXT:
                item["role"] = "assistant"
            else:
                item["summary"] = []
            if kind is REASONING and self._packs_reasoning and not status:
                item["encrypted_content"] = pack_reasoning(block.data)
            return item | {"content": [] if status else [self._part(block)]}
        item["call_id"] = self._id("call", block)
        if kind is SEARCH_CALL:
            return item | {"execution": "client", "arguments": block.arguments}
        tool = self._tool(block)
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        return item | {kind.field: _custom_input(block) if kind is CUSTOM_CALL else block.text}

    def _logprob(self, token: int, logprob: float) -> JsonObject:
        tokenizer = self._generation.tokenizer
        data = tokenizer.token_bytes(token) if tokenizer else b""
        return {"token": token_name(token, tokenizer), "logprob": finite(logprob), "bytes": list(data)}


def _custom_input(block: Block) -> str:
    """Arguments of another shape go out as written, for the tool to refuse. An unfinished call has none."""
    if not block.complete:
        return ""
    try:
        return msgspec.json.decode(block.data, type=dict[str, str])[CUSTOM_INPUT]
    except (msgspec.DecodeError, KeyError):
        return block.text
