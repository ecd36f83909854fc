"""The routes of `--role decode`. A router brings the clients' requests, and carries prefill requests away."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web

from shunter import _core
from shunter.api.neutral.adapter import GenerationRoute
from shunter.api.neutral.events import Delta, Generation, Usage
from shunter.api.registry import APIS, api_routes
from shunter.generation.model import Model
from shunter.http import protocol
from shunter.http.errors import ApiError, ErrorFormat
from shunter.http.lifecycle import Lifecycle
from shunter.http.link import BATCH_BYTES
from shunter.http.protocol import Events, Fill, Generate, Message
from shunter.server.delivery import Delivery
from shunter.server.disaggregation.cache_reports import send_changes
from shunter.server.disaggregation.journal import Journal
from shunter.server.disaggregation.replica import ReplicaRoutes
from shunter.server.disaggregation.router_link import Call, check_version
from shunter.server.routes import Routes

MAX_BACKLOG_BYTES = 4 * 2**20  # A stream that finds this much unsent on its link waits until that has left.
PROCEED_SECONDS = 10  # If its router has not answered Prepared by then, a request runs here.


class _CallSink:
    """Sends a request's tokens to its router, and pauses it while its client or the link is behind."""

    def __init__(self, call: Call, delivery: Delivery, journal: Journal, engine: _core.Engine) -> None:
        self.call = call
        self._delivery = delivery
        self._journal = journal
        self._engine = engine
        self._client_is_full = False
        self._link_is_full = False

    def send(self, data: bytes, deltas: Sequence[Delta]) -> None:
        link = self.call.link
        link.send(Events(self.call.number, data, self._journal.record(deltas)))
        if link.backlog > MAX_BACKLOG_BYTES and not self._link_is_full:
            self._link_is_full = True
            self._delivery.pause()
            link.flushed().add_done_callback(self._on_flushed)

    def on_message(self, message: Message) -> None:
        if isinstance(message, protocol.Reissue):
            self._engine.reorder(message.sequence)
        elif isinstance(message, protocol.Pause):
            self._client_is_full = True
            self._delivery.pause()
        elif isinstance(message, protocol.Unpause):
            self._client_is_full = False
            self._unpause()

    def _on_flushed(self, _: object) -> None:
        self._link_is_full = False
        self._unpause()

    def _unpause(self) -> None:
        if not (self._client_is_full or self._link_is_full):
            self._delivery.unpause()


class DecoderRoutes(ReplicaRoutes):
    def __init__(self, model: Model, name: str, lifecycle: Lifecycle, routes: Routes) -> None:
        super().__init__(model, name, lifecycle, routes)
        self._calls: dict[Delivery, Call] = {}
        self._generation_routes = {
            route.path: route for api in APIS for route in api.routes if isinstance(route, GenerationRoute)
        }

    def table(self) -> list[web.RouteDef]:
        return [*super().table(), *api_routes(_refuse_post, self._routes.query, prefix=protocol.PREFIX)]

    def on_handoff_events(self, events: list[_core.HandoffEvent]) -> None:
        output_processor = self._routes.output_processor
        for event in events:
            if (delivery := output_processor.delivery_of(event.request)) is None:
                continue
            if event.kind == "ordered":
                call = self._calls[delivery]
                call.link.send(
                    protocol.PrefillRequest(
                        call.number, event.request, event.tokens, event.prefixes, event.order
                    )
                )
            else:
                output_processor.fail(delivery, ApiError(504, event.cause, code="prefill_timeout"))

    def close(self, error: ApiError) -> None:
        """Does nothing, since the output processor holds all of a decoder's work."""

    async def run_call(self, call: Call, message: Generate | Fill) -> None:
        if not isinstance(message, Generate) or message.path not in self._generation_routes:
            raise ApiError(404, "this decoder has no such route; run the same release as on the router")
        arrival, link, preparer = time.monotonic(), call.link, self._routes.preparer
        route = self._generation_routes[message.path]
        with preparer.bodies.reserve(len(message.body)):
            if message.is_retry:
                link.send(protocol.Received(call.number))
                await link.flushed()
            generation, reply = await preparer.prepare(
                route, message.body, message.tenant, id=message.id, created=message.created
            )
            if message.cache_version is not None:
                await self._ask_router(call, generation, message.cache_version)
            journal = Journal(generation, reply)
            earlier = await journal.replay(message.journal) if message.journal else []
        surplus = preparer.reserve_surplus(len(message.body), generation)
        message.body = message.journal = b""  # The message lives as long as the call.
        with (
            surplus,
            self._routes.output_processor.running(generation, reply, arrival, earlier=earlier) as delivery,
        ):
            del earlier  # A buffered answer has packed them.
            self._calls[delivery] = call
            try:
                sink = _CallSink(call, delivery, journal, self._engine)
                call.listen(sink.on_message)
                link.send(protocol.Accepted(call.number))
                ending = await delivery.run(sink)
            finally:
                del self._calls[delivery]
            await _send_end(call, ending, delivery, generation.usage())

    async def _ask_router(self, call: Call, generation: Generation, cache_version: int) -> None:
        """Tells the router the prompt's hashes, so that it can move the request to where those are cached."""
        longest = max(generation.choices, key=lambda choice: len(choice.prompt))
        if len(longest.prompt) <= protocol.BLOCK_TOKENS or longest.request.prompt_logprobs:
            return
        send_changes(self._engine, call.link, cache_version)  # The last turn may have ended a moment ago.
        call.link.send(protocol.Prepared(call.number, len(longest.prompt), longest.request.page_hashes()))
        with suppress(TimeoutError):
            async with asyncio.timeout(PROCEED_SECONDS):
                proceed = await call.receive(protocol.Proceed)
            for choice in generation.choices:
                choice.request.max_local_prefill_tokens = proceed.max_local_prefill_tokens


async def _send_end(call: Call, ending: bytes, delivery: Delivery, usage: Usage) -> None:
    rest = memoryview(ending)
    while not delivery.streamed and len(rest) > BATCH_BYTES:
        call.link.send(protocol.BodyPart(call.number, bytes(rest[:BATCH_BYTES])))
        rest = rest[BATCH_BYTES:]
        await call.link.flushed()
    call.link.send(protocol.End(call.number, bytes(rest), delivery.streamed, *usage, delivery.finish_reason))


async def _refuse_post(route: GenerationRoute, errors: ErrorFormat, request: web.Request) -> web.Response:
    """Only a router of another version would post a request here."""
    check_version(request)
    raise ApiError(404, f"a router must send {route.path} over a link")
