"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from shunter._core import Role
from shunter.generation.model import Model
from shunter.http.bodies import STREAM_HEADERS, read_body, send
from shunter.http.errors import ApiError, as_api_error
from shunter.http.lifecycle import Lifecycle
from shunter.http.tenants import cache_salt_for, tenant_of
from shunter.server.metrics import Metrics
from shunter.server.output_processor import OutputCollector, OutputProcessor
from shunter.server.replies import ChatReply, CompletionReply, Reply, event
from shunter.server.requests import ChatRequest, CompletionRequest, GenerationRequest, parse_request
from shunter.server.tokens import TOKEN_ROUTES, TokenRequest

MAX_CHOICES = 1024
MAX_ECHOED = 1 << 20


class Routes:
    def __init__(
        self, model: Model, name: str, lifecycle: Lifecycle, may_see_experts: Callable[[web.Request], bool]
    ) -> None:
        self._may_see_experts = may_see_experts
        self._model = model
        self._name = name
        self._lifecycle = lifecycle
        self._started = int(time.time())
        self.stats = Metrics(model.engine, name)
        self.output_processor = OutputProcessor(model.engine, self.stats)

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self.completions),
            web.post("/v1/chat/completions", self.chat_completions),
            *(web.post(path, partial(self.convert, schema)) for path, schema in TOKEN_ROUTES.items()),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
            web.get("/health", self.health),
            web.get("/metrics", self.metrics),
        ]

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionRequest, CompletionReply)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatRequest, ChatReply)

    async def convert(self, schema: type[TokenRequest], request: web.Request) -> web.Response:
        with self._lifecycle.admitted():
            body = await asyncio.to_thread(self._convert, await read_body(request), schema)
            return await send(request, web.Response(body=body, content_type="application/json"))

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return web.json_response(self._model_card())

    async def health(self, request: web.Request) -> web.Response:
        self._lifecycle.check_serving()
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        body = await self.stats.render(by_expert=self._may_see_experts(request))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    @asynccontextmanager
    async def generating(
        self, request: web.Request, schema: type[GenerationRequest], shape: type[Reply], tenant: str
    ) -> AsyncIterator[tuple[OutputCollector, Reply]]:
        """The engine works on the request until the block ends."""
        arrival = time.monotonic()
        with self._lifecycle.admitted():
            # Work that grows with the size of a body runs on other threads, so that streams keep flowing.
            reply = await asyncio.to_thread(self._prepare, await read_body(request), schema, shape, tenant)
            collector = OutputCollector(reply.choices, streamed=reply.streamed, arrival=arrival)
            with self.output_processor.running(collector):
                yield collector, reply

    async def _generate(
        self, request: web.Request, schema: type[GenerationRequest], shape: type[Reply]
    ) -> web.StreamResponse:
        if (role := self._model.info.role) != Role.both:
            message = f"this server has --role {role.name}; send requests to its router, `shunter route`"
            raise ApiError(400, message, code="wrong_role")
        async with self.generating(request, schema, shape, tenant_of(request)) as (collector, reply):
            if reply.streamed:
                return await _stream(request, collector, reply)
            body = await asyncio.to_thread(reply.whole, await collector.read())
            return await send(request, web.Response(body=body, content_type="application/json"))

    def _prepare(
        self, body: bytes, schema: type[GenerationRequest], shape: type[Reply], tenant: str
    ) -> Reply:
        model = self._model
        request = parse_request(body, schema)
        if request.model:
            self._check_model(request.model)
        params = request.sampling_params()
        prompts, output_spec = request.prompts(model)
        # More than the queue holds could never be admitted, so a 429 would invite useless retries.
        limit = min(MAX_CHOICES, model.queue_limit)
        if len(prompts) * params.n > limit:
            raise ApiError(
                400, f"{len(prompts)} prompts with n = {params.n} pass the limit of {limit} choices"
            )
        guide = request.guide(model, output_spec)
        salt = cache_salt_for(tenant, request.cache_salt)
        choices, echoed = [], 0
        for prompt in prompts:
            tokens = model.encode(prompt, add_special_tokens=request.wants_special_tokens())
            echoed += len(tokens) * params.n * (1 + (params.logprobs or 0)) if request.echo else 0
            if echoed > MAX_ECHOED:
                raise ApiError(400, f"echo passes the limit of {MAX_ECHOED} tokens, top logprobs included")
            echo = request.echo_of(prompt, tokens, model)
            choices += model.make_choices(
                tokens, params, output_spec, matcher=guide, echo=echo, cache_salt=salt
            )
        return shape(request, choices, self._name, model.tokenizer)

    def _convert(self, body: bytes, schema: type[TokenRequest]) -> bytes:
        request = parse_request(body, schema)
        if request.model:
            self._check_model(request.model)
        return msgspec.json.encode(request.answer(self._model))

    def _check_model(self, name: str) -> None:
        if name != self._name:
            message = f"the model {name[:100]!r} does not exist; this server has {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "shunter",
            "max_model_len": self._model.info.max_model_len,
        }


async def _stream(request: web.Request, collector: OutputCollector, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            while deltas := await collector.read():
                await response.write(reply.events(deltas))
            ending = reply.last_events()
        except ConnectionError:
            raise
        except Exception as error:  # The status has gone out. OpenAI's clients raise on this event.
            ending = event(as_api_error(error, request).body)
        await response.write_eof(ending)
    return response
