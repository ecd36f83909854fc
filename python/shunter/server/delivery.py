"""The way of one HTTP request's tokens to its sink, and the back-pressure from that sink to the engine."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from shunter import _core
from shunter.api.neutral.adapter import Reply
from shunter.api.neutral.events import Delta, Generation, finish_reason
from shunter.server.answer_budget import Reservation
from shunter.server.buffered_answer import SHORT_ANSWER_BYTES, BufferedAnswer, encoder_for

TOKENS_PER_FLUSH = 64  # With 20 log-probabilities each, encoding them takes a millisecond or two.
BUFFERED_TOKENS_PER_FLUSH = 32  # Nobody waits for these tokens, so they gather before they are packed.
MAX_INLINE_PROMPT_IDS = 1 << 20  # Encoding so many ids takes some tens of milliseconds.
# The engine pauses a request that has more unwritten tokens than this, and so many for each choice.
MAX_BACKLOG_TOKENS = 128
MAX_BACKLOG_TOKENS_PER_CHOICE = 4


class Sink(Protocol):
    """A client's socket, or the link to a router."""

    def send(self, data: bytes, deltas: Sequence[Delta]) -> None:
        """`data` holds the events of `deltas`, and is empty for a buffered answer."""


class Delivery:
    """The output processor fills `backlog` and `unread`. The pacer calls `flush`, which `wake` asks for."""

    def __init__(
        self,
        generation: Generation,
        reply: Reply,
        reservation: Reservation,
        arrival: float,
        engine: _core.Engine,
        wake: "Callable[[Delivery], None]",
    ) -> None:
        self.streamed = generation.request.stream
        self.arrival = arrival  # This and the next are readings of time.monotonic.
        self.first_token_at: float | None = None
        self.finish_reason: str | None = None  # It is set once the answer is complete.
        self.unfinished: set[int] = set()  # These are the engine's request ids.
        self.backlog: list[Delta] = []
        # A backlog of this length needs a flush.
        self.flush_at = 1 if self.streamed else BUFFERED_TOKENS_PER_FLUSH
        self._max_backlog = MAX_BACKLOG_TOKENS + MAX_BACKLOG_TOKENS_PER_CHOICE * len(generation.choices)
        # A stream of one choice reads its outputs when it flushes, if the engine needs no answer to them.
        # With hundreds of streams, each visit to a choice's state misses the CPU's cache.
        self._choice = generation.choices[0]
        self.defers = self.streamed and len(generation.choices) == 1 and not self._choice.steers_engine
        self.unread: list[_core.Output] = []
        self._reply = reply
        self._answer = None if self.streamed else BufferedAnswer(generation, reservation)
        # A choice's first event may repeat its prompt, as ids or with scores. A long one needs a thread.
        self._prompt_bytes = reservation.prompt_bytes
        self._long_openings = (
            self._prompt_bytes > SHORT_ANSWER_BYTES
            or sum(len(choice.prompt) for choice in generation.choices) > MAX_INLINE_PROMPT_IDS
        )
        self._encoding: asyncio.Task[None] | None = None
        self._earlier: list[Delta] = []  # These restored deltas are still to be packed, from the end.
        self._engine = engine
        self._wake = wake
        self._sink: Sink | None = None
        self._last: Delta | None = None
        self._error: Exception | None = None
        self._ended = asyncio.Event()
        self._running = False
        # The engine pauses the request while either of the first two holds.
        self._sink_full = self._backlog_full = self._engine_paused = False

    async def run(self, sink: Sink | None = None) -> bytes:
        """Sends every token to `sink`. Returns a stream's last events, or a buffered answer's body."""
        self._sink, self._running = sink, True
        if self.backlog or self._earlier or not self.unfinished:
            self._wake(self)
        await self._ended.wait()
        if self._error is not None:
            raise self._error
        ending = self._reply.last_events() if self._answer is None else await self._answer.encode(self._reply)
        self.finish_reason = None if self._last is None else finish_reason(self._last)
        return ending

    def restore(self, deltas: Sequence[Delta]) -> None:
        """Gives a buffered answer the tokens that it got before it was resumed here."""
        if self._answer is not None and deltas:
            self._earlier, self._last = list(reversed(deltas)), deltas[-1]

    def pause(self) -> None:
        """The sink takes nothing more until `unpause`."""
        self._sink_full = True
        self._regulate()

    def unpause(self) -> None:
        self._sink_full = False
        self._regulate()
        self._wake(self)

    def read_unread(self) -> None:
        try:
            self.backlog += map(self._choice.advance, self.unread)
        finally:  # After an error, `fail` flushes, and must not read the same outputs again.
            self.unread.clear()

    def flush(self) -> bool:
        if self._sink_full or self._encoding is not None or not self._running:
            return False
        backlog = self.backlog
        try:
            if self._earlier and self._answer is not None:
                count = min(len(self._earlier), TOKENS_PER_FLUSH)
                self._answer.extend([self._earlier.pop() for _ in range(count)])
                return True
            self.read_unread()
            if backlog:
                deltas = backlog[:TOKENS_PER_FLUSH]
                del backlog[:TOKENS_PER_FLUSH]
                self._last = deltas[-1]
                if self._answer is not None:
                    self._answer.extend(deltas)
                    if self._sink is not None:
                        self._sink.send(b"", deltas)
                elif self._long_openings and not all(one.position for one in deltas):
                    self._encoding = asyncio.create_task(self._send_openings(deltas))
                    return False
                elif self._sink is not None:
                    self._sink.send(self._reply.events(deltas), deltas)
        except Exception as error:
            self._end(error)
            return False
        if self._backlog_full or backlog:
            # A paused request goes on at half the limit, so that the engine need not pause at every step.
            self._backlog_full = len(backlog) > self._max_backlog // (2 if self._backlog_full else 1)
            self._regulate()
        if not (backlog or self.unfinished):
            self._end(None)
        return bool(backlog)

    def fail(self, error: Exception) -> None:
        """A stream first gets the tokens that only waited for the pacer."""
        more = self.streamed and bool(self.backlog or self.unread)
        while more:
            more = self.flush()
        self._end(error)

    def close(self) -> None:
        """Also drops the references that would leave the request's memory to the garbage collector."""
        self._end(None)
        self._sink = self._error = None

    async def _send_openings(self, deltas: list[Delta]) -> None:
        try:
            encoder = encoder_for(self._prompt_bytes)
            data = await asyncio.get_running_loop().run_in_executor(encoder, self._reply.events, deltas)
            if self._sink is not None:
                self._sink.send(data, deltas)
        except Exception as error:
            self._end(error)
        self._encoding = None
        self._wake(self)

    def _end(self, error: Exception | None) -> None:
        if not self._ended.is_set():
            self._error = error
            self._ended.set()
        self._running = False
        self.backlog.clear()
        self.unread.clear()
        if self._encoding is not None:
            self._encoding.cancel()

    def _regulate(self) -> None:
        paused = self._sink_full or self._backlog_full
        if paused != self._engine_paused:
            self._engine_paused = paused
            change = self._engine.pause if paused else self._engine.unpause
            for request in self.unfinished:
                change(request)
