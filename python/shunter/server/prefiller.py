"""The routes of `--role prefill`. A router brings decoders' prefill requests, and learns how each ended."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import web

from shunter import _core
from shunter.generation.model import Model
from shunter.http import protocol
from shunter.http.bodies import read_body
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.server.replica import BINARY, ReplicaRoutes
from shunter.server.routes import Routes

log = logging.getLogger(__name__)


class PrefillerRoutes(ReplicaRoutes):
    def __init__(self, model: Model, name: str, lifecycle: Lifecycle, routes: Routes) -> None:
        super().__init__(model, name, lifecycle, routes)
        # The keys are the engine's request ids.
        self._pending: dict[int, asyncio.Future[protocol.PrefillResult]] = {}
        self._queued_tokens = 0
        self._accepted_tokens = 0
        self._filled_tokens = 0
        self._busy_seconds = 0.0
        self._counted_until = time.monotonic()

    def table(self) -> list[web.RouteDef]:
        return [*super().table(), web.post(protocol.FILL_PATH, self._prefill)]

    def status(self) -> protocol.Status:
        self._count_time()
        return msgspec.structs.replace(
            super().status(),
            queued_tokens=self._queued_tokens,
            accepted_tokens=self._accepted_tokens,
            filled_tokens=self._filled_tokens,
            busy_seconds=self._busy_seconds,
        )

    def on_handoff_events(self, events: list[_core.HandoffEvent]) -> None:
        metrics = self._routes.metrics.handoffs
        for event in events:
            if (pending := self._pending.get(event.request)) is None or pending.done():
                continue
            if event.kind == "sent":
                metrics.bytes.total += event.bytes_sent
                metrics.exposed.observe(event.timeline.confirmed - event.timeline.prefilled)
                pending.set_result(protocol.PrefillResult())
            else:
                metrics.failures.total += 1
                log.error("A hand-off failed: %s", event.cause)
                pending.set_result(protocol.PrefillResult(event.cause, event.worth_retrying))

    def close(self, error: ApiError) -> None:
        for pending in self._pending.values():
            if not pending.done():
                pending.set_result(protocol.PrefillResult(str(error)))

    async def _prefill(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers=BINARY)
        with self._lifecycle.admitted():
            accepted = self._engine.fill(await read_body(request))
            with self._prefilling(accepted) as pending, suppress(ConnectionError):
                await response.prepare(request)
                if (filled := await pending).error is None:
                    self._filled_tokens += accepted.tokens
                await response.write_eof(msgspec.msgpack.encode(filled))
        return response

    @contextmanager
    def _prefilling(self, accepted: _core.AcceptedOrder) -> Iterator[asyncio.Future[protocol.PrefillResult]]:
        """However the block ends, even by a disconnect, the engine stops work on the prefill."""
        self._count_time()
        self._pending[accepted.request] = asyncio.get_running_loop().create_future()
        self._accepted_tokens += accepted.tokens
        self._queued_tokens += accepted.tokens
        try:
            yield self._pending[accepted.request]
        finally:
            self._count_time()
            del self._pending[accepted.request]
            self._queued_tokens -= accepted.tokens
            self._engine.cancel(accepted.request)

    def _count_time(self) -> None:
        now = time.monotonic()
        if self._pending:
            self._busy_seconds += now - self._counted_until
        self._counted_until = now
