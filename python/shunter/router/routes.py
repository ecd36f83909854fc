"""The router's HTTP routes."""

import time
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from shunter.http.bodies import read_body, send
from shunter.http.errors import ApiError, as_api_error
from shunter.http.lifecycle import Lifecycle
from shunter.http.tenants import tenant_of
from shunter.router.client_response import ClientDisconnected, ClientResponse
from shunter.router.interruptible import Interruptible
from shunter.router.metrics import Metrics
from shunter.router.proxy import Proxy
from shunter.router.replica_pool import ReplicaPool
from shunter.server.tokens import TOKEN_ROUTES

GENERATION_PATHS = ("/v1/completions", "/v1/chat/completions")


class Routes:
    def __init__(self, pool: ReplicaPool, proxy: Proxy, metrics: Metrics, lifecycle: Lifecycle) -> None:
        self.requests = Interruptible()
        self._pool = pool
        self._proxy = proxy
        self._metrics = metrics
        self._lifecycle = lifecycle
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self.generate, path)) for path in GENERATION_PATHS),
            *(web.post(path, partial(self.convert, path)) for path in TOKEN_ROUTES),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
            web.get("/health", self.health),
            web.get("/metrics", self.metrics),
        ]

    async def generate(self, path: str, request: web.Request) -> web.StreamResponse:
        with self._lifecycle.admitted():
            answer = ClientResponse(request)
            outcome = "abort"
            try:
                async with self.requests.block():
                    end = await self._proxy.run(path, await read_body(request), tenant_of(request), answer)
                outcome = "success"
                return await answer.finish(end)
            except ClientDisconnected:
                return answer.stream
            except Exception as error:
                failure = as_api_error(error, request)
                outcome = "refused" if failure.status < 500 else "error"
                return await answer.fail(failure)
            finally:
                answer.close()
                self._metrics.requests[outcome].inc()

    async def convert(self, path: str, request: web.Request) -> web.Response:
        with self._lifecycle.admitted():
            async with self.requests.block():
                body = await self._proxy.ask(path, await read_body(request))
            return await send(request, web.Response(body=body, content_type="application/json"))

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(self._model_cards().values())})

    async def model(self, request: web.Request) -> web.Response:
        name, cards = request.match_info["name"], self._model_cards()
        if name not in cards:
            message = (
                f"the model {name[:100]!r} does not exist; this server has {', '.join(map(repr, cards))}"
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        return web.json_response(cards[name])

    async def health(self, request: web.Request) -> web.Response:
        self._lifecycle.check_serving()
        if not self._pool.decoders:  # This route needs no key, so it tells nothing of the replicas.
            raise ApiError(503, "the router is not ready; its log has the cause", code="no_replica")
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _model_cards(self) -> dict[str, dict[str, Any]]:
        self._pool.check_usable()
        lengths: dict[str, list[int]] = {}
        for decoder in self._pool.decoders:
            status = decoder.status
            lengths.setdefault(status.model, []).extend(
                (status.max_model_len, self._pool.longest_prefill(decoder))
            )
        return {
            name: {
                "id": name,
                "object": "model",
                "created": self._started,
                "owned_by": "shunter",
                "max_model_len": min(lengths[name]),
            }
            for name in sorted(lengths)
        }
