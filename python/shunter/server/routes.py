"""The server's handlers, which serve every registered API."""

import time
from collections.abc import Sequence
from contextlib import closing

from aiohttp import web

from shunter._core import Role
from shunter.api.models import model_routes
from shunter.api.neutral.adapter import GenerationRoute, QueryRoute
from shunter.api.neutral.events import Delta
from shunter.api.registry import api_routes
from shunter.generation.model import Model
from shunter.http.bodies import send_json
from shunter.http.errors import ApiError, ErrorFormat, as_api_error
from shunter.http.large_body import send_large_json
from shunter.http.lifecycle import Lifecycle
from shunter.http.sse import EventStream
from shunter.http.tenants import tenant_of
from shunter.server.answer_budget import AnswerBudget
from shunter.server.delivery import Delivery
from shunter.server.metrics import Metrics
from shunter.server.output_processor import OutputProcessor
from shunter.server.preparation.preparer import Preparer
from shunter.server.write_pacer import WritePacer


class Routes:
    def __init__(
        self,
        model: Model,
        name: str,
        lifecycle: Lifecycle,
        metrics: Metrics,
        max_stream_delay: float,
        aliases: Sequence[str] = (),
    ) -> None:
        self._model = model
        self._names = [name, *aliases]
        self.aliases = aliases
        self._lifecycle = lifecycle
        self.preparer = Preparer(model, name, lifecycle.shared, aliases)
        self.metrics = metrics
        answers = AnswerBudget(lifecycle.shared.gauge("answer_bytes"), model.info)
        pacer = WritePacer(max_stream_delay, cpu_model=model.info.device == "cpu")
        self.output_processor = OutputProcessor(model.engine, metrics, answers, pacer)

    def table(self) -> list[web.RouteDef]:
        return [
            *api_routes(self._generate, self.query),
            *model_routes(lambda: dict.fromkeys(self._names, self._model.info.max_model_len)),
            web.get("/health", self._health),
            *self.metrics.table(),
        ]

    async def query(self, route: QueryRoute, request: web.Request) -> web.Response:
        with self._lifecycle.admitted():
            return await send_json(request, await self.preparer.read_and_answer(route, request))

    async def _generate(
        self, route: GenerationRoute, errors: ErrorFormat, request: web.Request
    ) -> web.StreamResponse:
        if (role := self._model.info.role) != Role.both:
            message = f"this server has --role {role.name}; send requests to its router, `shunter route`"
            raise ApiError(400, message, code="wrong_role")
        arrival = time.monotonic()
        with self._lifecycle.admitted():
            async with self.preparer.prepared(route, request, tenant_of(request)) as (generation, reply):
                with self.output_processor.running(generation, reply, arrival) as delivery:
                    if delivery.streamed:
                        return await _stream(request, delivery, errors)
                    return await send_large_json(request, await delivery.run())

    async def _health(self, request: web.Request) -> web.Response:
        self._lifecycle.check_serving()
        return web.Response()


class _ClientSink:
    def __init__(self, stream: EventStream) -> None:
        self._stream = stream

    def send(self, data: bytes, deltas: Sequence[Delta]) -> None:
        self._stream.write(data)


async def _stream(request: web.Request, delivery: Delivery, errors: ErrorFormat) -> web.StreamResponse:
    with closing(await EventStream.open(request, delivery.pause, delivery.unpause)) as stream:
        try:
            ending = await delivery.run(_ClientSink(stream))
        except Exception as error:  # The status has gone out, so the error becomes the last event.
            ending = errors.event(as_api_error(error, request))
        await stream.end(ending)
    return stream.response
