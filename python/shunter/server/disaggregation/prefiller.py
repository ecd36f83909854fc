"""The routes of `--role prefill`. A router brings decoders' prefill requests, and learns how each ended."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from shunter import _core
from shunter.generation.model import Model
from shunter.http import protocol
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.http.request_log import current_record
from shunter.server.disaggregation.replica import ReplicaRoutes
from shunter.server.disaggregation.router_link import Call
from shunter.server.routes import Routes

log = logging.getLogger(__name__)


class _Failure(NamedTuple):
    cause: str
    worth_retrying: bool


class PrefillerRoutes(ReplicaRoutes):
    def __init__(self, model: Model, name: str, lifecycle: Lifecycle, routes: Routes) -> None:
        super().__init__(model, name, lifecycle, routes)
        # The keys are the engine's request ids.
        self._pending: dict[int, asyncio.Future[_Failure | None]] = {}
        # A router may ask any front process, so these are the whole server's.
        shared = lifecycle.shared
        self._queued_tokens = shared.gauge("prefill_queued_tokens")
        self._cached_queued_tokens = shared.gauge("prefill_cached_queued_tokens")
        self._accepted_tokens = shared.counter("prefill_accepted_tokens")
        self._filled_tokens = shared.counter("prefill_filled_tokens")
        self._busy_seconds = shared.counter("prefill_busy_seconds")
        self._counted_until = shared.counter("prefill_counted_until")  # A reading of time.monotonic.

    def status(self) -> protocol.Status:
        self._count_time()
        return msgspec.structs.replace(
            super().status(),
            queued_tokens=int(self._queued_tokens.total()),
            cached_queued_tokens=int(self._cached_queued_tokens.total()),
            accepted_tokens=int(self._accepted_tokens.total()),
            filled_tokens=int(self._filled_tokens.total()),
            busy_seconds=self._busy_seconds.total(),
        )

    def on_handoff_events(self, events: list[_core.HandoffEvent]) -> None:
        metrics = self._routes.metrics.handoffs
        for event in events:
            if (pending := self._pending.get(event.request)) is None or pending.done():
                continue
            if event.kind == "sent":
                metrics.bytes.add(event.bytes_sent)
                metrics.exposed.observe(event.timeline.confirmed - event.timeline.prefilled)
                pending.set_result(None)
            else:
                metrics.failures.add()
                log.error("A hand-off failed: %s", event.cause)
                pending.set_result(_Failure(event.cause, event.worth_retrying))

    def close(self, error: ApiError) -> None:
        for pending in self._pending.values():
            if not pending.done():
                pending.set_result(_Failure(str(error), worth_retrying=True))

    async def run_call(self, call: Call, message: protocol.Generate | protocol.Fill) -> None:
        if not isinstance(message, protocol.Fill):
            raise ApiError(400, "this server has --role prefill, and takes only prefill requests")
        accepted = self._engine.fill(message.order)
        message.order = b""  # The message lives as long as the call.
        current_record().prompt_tokens = accepted.tokens
        with self._prefilling(accepted, min(message.cached_tokens, accepted.tokens)) as pending:
            call.link.send(protocol.Accepted(call.number))
            if (failure := await pending) is None:
                self._filled_tokens.add(accepted.tokens)
            else:
                current_record().fail(500, "prefill_failed", failure.cause)
            call.link.send(protocol.PrefillResult(call.number, *failure or ()))

    @contextmanager
    def _prefilling(
        self, accepted: _core.AcceptedOrder, cached: int
    ) -> Iterator[asyncio.Future[_Failure | None]]:
        """However the block ends, even by a Cancel, the engine stops work on the prefill."""
        self._count_time()
        self._pending[accepted.request] = asyncio.get_running_loop().create_future()
        self._accepted_tokens.add(accepted.tokens)
        self._queued_tokens.add(accepted.tokens)
        self._cached_queued_tokens.add(cached)
        try:
            yield self._pending[accepted.request]
        finally:
            self._count_time()
            del self._pending[accepted.request]
            self._queued_tokens.add(-accepted.tokens)
            self._cached_queued_tokens.add(-cached)
            self._engine.cancel(accepted.request)

    def _count_time(self) -> None:
        """If another process has the lock, it is counting the same time."""

        def count() -> None:
            elapsed = time.monotonic() - self._counted_until.total()
            if self._queued_tokens.total():
                self._busy_seconds.add(elapsed)
            self._counted_until.add(elapsed)

        self._lifecycle.shared.run_unless_locked(count)
