"""The routes of `--role decode`. A router brings the clients' requests, and carries prefill requests away."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from aiohttp import web

from shunter import _core
from shunter.api.neutral.adapter import GenerationRoute
from shunter.api.neutral.events import Delta
from shunter.api.registry import api_routes
from shunter.generation.model import Model
from shunter.http import protocol
from shunter.http.bodies import read_body
from shunter.http.errors import OPENAI_ERRORS, ApiError, ErrorFormat, as_api_error
from shunter.http.lifecycle import Lifecycle
from shunter.http.protocol import encode_frame
from shunter.http.tenants import tenant_of
from shunter.server.delivery import Delivery
from shunter.server.replica import BINARY, ReplicaRoutes
from shunter.server.routes import Routes

MAX_QUEUED_FRAMES = 16


class DecoderRoutes(ReplicaRoutes):
    def __init__(self, model: Model, name: str, lifecycle: Lifecycle, routes: Routes) -> None:
        super().__init__(model, name, lifecycle, routes)
        self._prefill_requests: dict[Delivery, asyncio.Queue[protocol.Frame]] = {}

    def table(self) -> list[web.RouteDef]:
        return [
            *super().table(),
            *api_routes(self._generate, self._routes.query, prefix=protocol.PREFIX),
            web.post(protocol.REORDER_PATH, self._reissue),
        ]

    def on_handoff_events(self, events: list[_core.HandoffEvent]) -> None:
        output_processor = self._routes.output_processor
        for event in events:
            if (delivery := output_processor.delivery_of(event.request)) is None:
                continue
            if event.kind == "ordered":
                self._prefill_requests[delivery].put_nowait(
                    protocol.PrefillRequest(event.request, event.tokens, event.prefixes, event.order)
                )
            else:
                output_processor.fail(delivery, ApiError(504, event.cause, code="prefill_timeout"))

    def close(self, error: ApiError) -> None:
        """Does nothing, since the output processor holds all of a decoder's work."""

    async def _generate(
        self, route: GenerationRoute, _errors: ErrorFormat, request: web.Request
    ) -> web.StreamResponse:
        """Errors go out in the protocol's format, and the router puts them into the API's."""
        response = web.StreamResponse(headers=BINARY)
        tenant = request.headers.get(protocol.TENANT_HEADER) or tenant_of(request)
        async with self._routes.generating(route, request, tenant) as delivery:
            prefill_requests = self._prefill_requests[delivery] = asyncio.Queue()
            try:
                with suppress(ConnectionError):
                    await response.prepare(request)
                    try:
                        last: protocol.Frame = await _write_frames(response, delivery, prefill_requests)
                    except ConnectionError:
                        raise
                    except Exception as error:
                        failure = as_api_error(error, request)
                        last = protocol.Failure(failure.status, OPENAI_ERRORS.body(failure))
                    await response.write_eof(encode_frame(last))
            finally:
                del self._prefill_requests[delivery]
        return response

    async def _reissue(self, request: web.Request) -> web.Response:
        try:
            sequence = msgspec.msgpack.decode(await read_body(request), type=protocol.ReissueRequest).sequence
        except msgspec.DecodeError as error:
            raise ApiError(400, f"the request is malformed: {error}") from error
        if self._routes.output_processor.delivery_of(sequence) is not None:
            self._engine.reorder(sequence)
        return web.Response(status=204)


class _FrameSink:
    def __init__(self, delivery: Delivery, frames: asyncio.Queue[protocol.Frame]) -> None:
        self._delivery = delivery
        self._frames = frames

    def send(self, data: bytes, deltas: Sequence[Delta]) -> None:
        if data:
            self._frames.put_nowait(protocol.Events(data))
            if self._frames.qsize() > MAX_QUEUED_FRAMES:
                self._delivery.pause()


async def _write_frames(
    response: web.StreamResponse, delivery: Delivery, frames: asyncio.Queue[protocol.Frame]
) -> protocol.End:
    """Writes every frame but the last, which it returns."""

    async def forward() -> None:
        while True:
            with suppress(ConnectionError):
                await response.write(encode_frame(await frames.get()))
            frames.task_done()
            if frames.empty():
                delivery.unpause()

    forwarding = asyncio.create_task(forward())
    try:
        ending = await delivery.run(_FrameSink(delivery, frames))
        await frames.join()
        return protocol.End(ending, streamed=delivery.streamed)
    finally:
        forwarding.cancel()
