"""Groups a choice's tokens into blocks of text, reasoning and tool calls, for the APIs that stream those."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Raw
from msgspec.json import encode

from shunter.api.neutral.events import ArgumentText, CallOpened, Delta, Generation, Reasoning
from shunter.text.messages import JsonObject

Kind = Literal["text", "reasoning", "call"]
# Hidden reasoning and a call that is held back send nothing, and agents give up on a stream that is silent
# for some minutes. The silence is counted in tokens, since a replay must give the same bytes.
MAX_SILENT_TOKENS = 256


def named_event(fields: JsonObject) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), encode(fields))


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    tool: str = ""  # The name under which the model called a tool.
    data: bytearray = field(default_factory=bytearray)  # UTF-8. A call's data are its arguments.
    complete: bool = False

    @property
    def text(self) -> str:
        return self.data.decode()

    @property
    def arguments(self) -> Raw:
        """A call's arguments as a JSON object, which is empty unless the call is complete."""
        # Outside its strings, JSON may have line breaks, but an event must be one line.
        return Raw(self.data.translate(None, b"\r\n") if self.complete else b"{}")


class BlockReply(ABC):
    """The reply to a request with one choice. Its bytes do not depend on how the tokens were batched, so
    another decoder that replays them can continue the stream.

    The abstract methods return server-sent events, except for `_body`.
    """

    def __init__(self, generation: Generation, *, with_reasoning: bool = True) -> None:
        self._generation = generation
        self._blocks: list[Block] = []
        self._current: Block | None = None
        self._last: Delta | None = None
        self._with_reasoning = with_reasoning
        self._reasoning_tokens = 0
        self._sent_at = 0  # This is the position of the last token that sent text or a keep-alive.

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        for delta in deltas:
            self.events((delta,))
        self._close_last()
        return self._body()

    def events(self, deltas: Sequence[Delta]) -> bytes:
        events: list[bytes] = []
        for delta in deltas:
            if self._last is None:
                events.append(self._start())
            self._last = delta
            for part in delta.parts or (delta.text,):
                kind: Kind
                if isinstance(part, str):
                    kind, text = "text", part
                elif isinstance(part, Reasoning):
                    kind, text = "reasoning", part.text if self._with_reasoning else ""
                    self._reasoning_tokens = delta.position + 1  # Reasoning comes before all else.
                elif isinstance(part, ArgumentText):
                    kind, text = "call", part.text
                elif isinstance(part, CallOpened):
                    self._begin("call", events, part.name)
                    continue
                else:
                    events.append(self._close(complete=True))
                    continue
                if not text:
                    continue
                block = self._current
                if block is None or block.kind != kind:
                    block = self._begin(kind, events)
                block.data += text.encode()
                if event := self._on_text(block, text):
                    events.append(event)
                    self._sent_at = delta.position
            if delta.position - self._sent_at >= MAX_SILENT_TOKENS:
                events.append(self._keep_alive())
                self._sent_at = delta.position
        return b"".join(events)

    def last_events(self) -> bytes:
        return self._close_last() + self._end()

    @property
    def _cut_short(self) -> bool:
        """Whether the output hit its length limit, or has a call that the client must not run."""
        at_limit = self._last is not None and self._last.finish_reason == "length"
        return at_limit or not all(block.complete for block in self._blocks)

    def _id(self, prefix: str, block: Block) -> str:
        """Calls get such an id too, since Kimi's own can repeat in a chat, and agents need them unique."""
        return f"{prefix}_{self._generation.id}{block.index:02x}"

    def _begin(self, kind: Kind, events: list[bytes], tool: str = "") -> Block:
        if self._current is not None:
            events.append(self._close(complete=self._current.kind != "call"))
        block = self._current = Block(kind, len(self._blocks), tool)
        self._blocks.append(block)
        events.append(self._on_open(block))
        return block

    def _close(self, *, complete: bool) -> bytes:
        block, self._current = self._current, None
        assert block is not None
        block.complete = complete
        return self._on_close(block)

    def _close_last(self) -> bytes:
        if self._current is None or self._last is None:
            return b""
        return self._close(complete=self._current.kind != "call" and self._last.finish_reason != "length")

    @abstractmethod
    def _start(self) -> bytes: ...

    @abstractmethod
    def _on_open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _on_text(self, block: Block, text: str) -> bytes:
        """This runs for nearly every token."""

    @abstractmethod
    def _keep_alive(self) -> bytes: ...

    @abstractmethod
    def _on_close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _end(self) -> bytes: ...

    @abstractmethod
    def _body(self) -> bytes:
        """The JSON of a reply that is not streamed, once every block is closed."""
