"""Hands the engine's tokens to the requests that wait for them. Everything here runs on the event loop."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shunter import _core
from shunter.generation.choice import Choice, Delta
from shunter.http.errors import ApiError, request_failure
from shunter.server.grammar_bitmasks import BitmaskWorkers
from shunter.server.metrics import Metrics

MAX_UNREAD_TOKENS = 65_536  # A stream is ended if its client falls further behind than this.

log = logging.getLogger(__name__)


class OutputCollector:
    """Collects the deltas of one HTTP request's choices until its handler reads them."""

    def __init__(self, choices: Sequence[Choice], *, streamed: bool, arrival: float) -> None:
        self.choices = choices
        self.streamed = streamed
        self.arrival = arrival  # This is a reading of time.monotonic.
        self.unfinished: set[int] = set()  # These are the engine's request ids.
        self.unread: list[Delta] = []
        self.error: ApiError | None = None
        self._loop = asyncio.get_running_loop()
        # A future is cheaper than an Event, and the difference is paid at every token.
        self._reader: asyncio.Future[None] | None = None

    async def read(self) -> list[Delta]:
        """Returns the new deltas of a stream, or else all of them once complete. After the end, returns
        []."""
        if self.unfinished and not (self.streamed and self.unread):
            self._reader = self._loop.create_future()
            await self._reader
        if self.error is not None:
            raise self.error
        deltas, self.unread = self.unread, []
        return deltas

    def wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


@dataclass(slots=True)
class _RequestState:
    collector: OutputCollector
    choice: Choice
    last_token_at: float


class OutputProcessor:
    def __init__(self, engine: _core.Engine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._live: dict[int, _RequestState] = {}
        self._closed: ApiError | None = None
        self._bitmasks = BitmaskWorkers(engine, self._refuse)

    @contextmanager
    def running(self, collector: OutputCollector) -> Iterator[None]:
        """Submits the choices. However the block ends, even by a disconnect, the engine stops work on
        them."""
        if self._closed is not None:
            raise self._closed
        requests = self._engine.submit([choice.request for choice in collector.choices])
        for request, choice in zip(requests, collector.choices, strict=True):
            self._live[request] = _RequestState(collector, choice, collector.arrival)
        collector.unfinished.update(requests)
        try:
            yield
        finally:
            self._cancel(collector)

    def process_outputs(self, outputs: list[_core.Output]) -> None:
        now = time.monotonic()
        metrics = self._metrics
        for output in outputs:
            if (live := self._live.get(output.request)) is None:
                continue
            if output.in_prompt:
                live.choice.prompt_scores.append(output)
                continue
            collector = live.collector
            if output.finish == "error":
                log.error("A request failed: %s", output.error)
                self.fail(collector, request_failure(output.error), reason="error")
                continue
            delta = live.choice.advance(output)
            collector.unread.append(delta)
            metrics.generated.total += 1
            wait = metrics.between_tokens if delta.position else metrics.first_token
            wait.observe(now - live.last_token_at)
            live.last_token_at = now
            if delta.finish_reason is not None:
                if output.finish is None:
                    self._engine.cancel(output.request)
                del self._live[output.request]
                collector.unfinished.remove(output.request)
                metrics.finished(live.choice, delta.finish_reason, now - collector.arrival)
            elif (drafts := output.next_drafts) is not None:
                self._bitmasks.submit(output.request, live.choice, drafts)
            if collector.streamed or not collector.unfinished:
                collector.wake()
            if collector.streamed and len(collector.unread) > MAX_UNREAD_TOKENS:
                self.fail(collector, ApiError(408, f"the client fell over {MAX_UNREAD_TOKENS} tokens behind"))

    def close(self, error: ApiError) -> None:
        """Fails every running request with `error`, and any that is submitted later."""
        self._closed = self._closed or error
        for collector in {live.collector for live in self._live.values()}:
            self.fail(collector, error)
        self._bitmasks.close()

    def collector_of(self, request: int) -> OutputCollector | None:
        live = self._live.get(request)
        return None if live is None else live.collector

    def fail(self, collector: OutputCollector, error: ApiError, *, reason: str = "abort") -> None:
        self._cancel(collector, reason)
        collector.unread.clear()
        collector.error = error
        collector.wake()

    def _refuse(self, request: int, cause: Exception) -> None:
        if (collector := self.collector_of(request)) is not None:
            self.fail(collector, ApiError(400 if isinstance(cause, _core.InvalidInput) else 500, str(cause)))

    def _cancel(self, collector: OutputCollector, reason: str = "abort") -> None:
        while collector.unfinished:
            request = collector.unfinished.pop()
            del self._live[request]
            self._engine.cancel(request)
            self._metrics.aborted(reason)
