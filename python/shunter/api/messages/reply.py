"""The reply to a Messages request."""

from collections.abc import Sequence

from msgspec.json import encode

from shunter.api.agents.blocks import Block, BlockReply, named_event
from shunter.api.agents.reasoning import pack_reasoning
from shunter.api.neutral.events import Delta, Generation
from shunter.text.messages import JsonObject

# The type of each kind of block's deltas, and their field for the text.
DELTAS = {
    "text": (b"text_delta", b"text"),
    "reasoning": (b"thinking_delta", b"thinking"),
    "call": (b"input_json_delta", b"partial_json"),
}
DELTA_EVENT = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)


class MessagesReply(BlockReply):
    def __init__(self, generation: Generation, *, hides_reasoning: bool) -> None:
        super().__init__(generation)
        self._hides_reasoning = hides_reasoning
        self._delta_event = b""  # A template for the current block, with a place for its text.

    def _start(self) -> bytes:
        message = self._message() | {"usage": self._usage() | {"output_tokens": 0}}
        return named_event({"type": "message_start", "message": message})

    def _on_open(self, block: Block) -> bytes:
        hidden = block.kind == "reasoning" and self._hides_reasoning
        self._delta_event = b"" if hidden else DELTA_EVENT % (block.index, *DELTAS[block.kind])
        content = self._content(block)
        return named_event({"type": "content_block_start", "index": block.index, "content_block": content})

    def _on_text(self, block: Block, text: str) -> bytes:
        return self._delta_event and self._delta_event % encode(text)

    def _keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def _on_close(self, block: Block) -> bytes:
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind != "reasoning":
            return stop
        delta = {"type": "signature_delta", "signature": self._signature(block)}
        return named_event({"type": "content_block_delta", "index": block.index, "delta": delta}) + stop

    def _end(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._final_usage()}
        return named_event(delta) + named_event({"type": "message_stop"})

    def _body(self) -> bytes:
        content = [self._content(block) for block in self._blocks]
        return encode(self._message() | self._stop() | {"content": content, "usage": self._final_usage()})

    def _message(self) -> JsonObject:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _content(self, block: Block) -> JsonObject:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            signature = self._signature(block) if block.data else ""
            thinking = "" if self._hides_reasoning else block.text
            return {"type": "thinking", "thinking": thinking, "signature": signature}
        call_id = self._id("toolu", block)
        return {"type": "tool_use", "id": call_id, "name": block.tool, "input": block.arguments}

    def _signature(self, block: Block) -> str:
        """Clients return only thinking that has a signature. That of hidden reasoning holds its text."""
        return pack_reasoning(block.data if self._hides_reasoning else b"")

    def _stop(self) -> JsonObject:
        sampling, last = self._generation.request.sampling, self._last
        assert last is not None
        reason, sequence = "end_turn", None
        count = last.position + 1
        fills_context = self._generation.usage().prompt_tokens + count >= self._generation.max_model_len
        if last.finish_reason == "length" and fills_context and count != sampling.max_tokens:
            reason = "model_context_window_exceeded"
        elif self._cut_short:
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        elif last.stop_reason in sampling.stop_strings:
            reason, sequence = "stop_sequence", last.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> JsonObject:
        """The three counts of the input add up to the prompt."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }

    def _final_usage(self) -> JsonObject:
        return self._usage() | {"output_tokens_details": {"thinking_tokens": self._reasoning_tokens}}


class WarmingReply(MessagesReply):
    """A `max_tokens` of 0 only fills the prefix cache. The engine always makes a token, which is dropped."""

    def events(self, deltas: Sequence[Delta]) -> bytes:
        if not deltas:
            return b""
        self._last = deltas[-1]
        return self._start()

    def _stop(self) -> JsonObject:
        return {"stop_reason": "max_tokens", "stop_sequence": None}

    def _usage(self) -> JsonObject:
        return super()._usage() | {"output_tokens": 0}
