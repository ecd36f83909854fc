"""The router's handlers, which forward every registered API."""

from contextlib import AbstractAsyncContextManager

from aiohttp import web

from shunter.api.models import model_routes
from shunter.api.neutral.adapter import GenerationRoute, QueryRoute
from shunter.api.registry import api_routes
from shunter.http.bodies import send_json
from shunter.http.body_budget import BodyBudget
from shunter.http.errors import ApiError, ErrorFormat, as_api_error
from shunter.http.lifecycle import Lifecycle
from shunter.http.metrics import scrape_response
from shunter.http.request_log import current_record
from shunter.http.tenants import tenant_of
from shunter.router.client_response import ClientResponse
from shunter.router.metrics import Metrics
from shunter.router.proxy import ClientRequest, Proxy
from shunter.router.replicas.interruptible import Interruptible
from shunter.router.replicas.replica_pool import ReplicaPool

ASSUMED_CONTEXT = 1 << 20  # Until a decoder is known, a long prompt should get a 503 and not a 413.
# A running request's body holds its own tokens, and a prefix that takes no room of its own in the KV cache.
BYTES_PER_CACHED_TOKEN = 8
BYTES_PER_SEQUENCE = 128 << 10


class Routes:
    def __init__(self, pool: ReplicaPool, proxy: Proxy, metrics: Metrics, lifecycle: Lifecycle) -> None:
        self.requests = Interruptible()
        self._bodies = BodyBudget(lifecycle.shared, ASSUMED_CONTEXT)
        self._answer_bytes = lifecycle.shared.gauge("answer_bytes")
        self._pool = pool
        self._proxy = proxy
        self._metrics = metrics
        self._lifecycle = lifecycle

    def table(self) -> list[web.RouteDef]:
        return [
            *api_routes(self._generate, self._query),
            *model_routes(self._context_lengths),
            web.get("/health", self._health),
            web.get("/metrics", self._scrape),
        ]

    async def _generate(
        self, route: GenerationRoute, errors: ErrorFormat, request: web.Request
    ) -> web.StreamResponse:
        with self._lifecycle.admitted():
            response = ClientResponse(request, errors, self._answer_bytes)
            outcome = "abort"
            try:
                async with self.requests.block(), self._read_body(request) as body:
                    end = await self._proxy.generate(
                        ClientRequest(route.path, body, tenant_of(request), response)
                    )
                outcome = "success"
                record = current_record()
                record.prompt_tokens, record.cached_tokens = end.prompt_tokens, end.cached_tokens
                record.output_tokens, record.finish_reason = end.output_tokens, end.finish_reason
                return await response.finish(end)
            except Exception as error:
                # A traceback would form a cycle with this frame, and keep the body until a collection.
                failure = as_api_error(error, request).with_traceback(None)
                outcome = "refused" if failure.status < 500 else "error"
                return await response.fail(failure)
            finally:
                response.close()
                self._metrics.requests[outcome].add()

    async def _query(self, route: QueryRoute, request: web.Request) -> web.Response:
        with self._lifecycle.admitted():
            async with self.requests.block(), self._read_body(request) as body:
                answer = await self._proxy.query(route.path, body)
            del body
            return await send_json(request, answer)

    def _read_body(self, request: web.Request) -> AbstractAsyncContextManager[bytes]:
        """A body is kept until its answer is complete, for a retry. So the budget has room beyond a server's,
        for the requests that the decoders can run."""
        if statuses := [decoder.status for decoder in self._pool.decoders]:
            running = sum(
                BYTES_PER_SEQUENCE * status.max_num_seqs + BYTES_PER_CACHED_TOKEN * status.kv_cache_tokens
                for status in statuses
            )
            self._bodies.resize(max(status.max_model_len for status in statuses), running)
        return self._bodies.read(request)

    async def _health(self, request: web.Request) -> web.Response:
        self._lifecycle.check_serving()
        if not self._pool.decoders:  # This route needs no key, so it tells nothing of the replicas.
            raise ApiError(503, "the router is not ready; its log has the cause", code="no_replica")
        return web.Response()

    async def _scrape(self, request: web.Request) -> web.Response:
        return scrape_response(self._metrics.render())

    def _context_lengths(self) -> dict[str, int]:
        """For each model's name, the context length that all of its decoders can serve."""
        self._pool.check_usable()
        lengths: dict[str, list[int]] = {}
        for decoder in self._pool.decoders:
            status = decoder.status
            for name in (status.model, *status.aliases):
                lengths.setdefault(name, []).extend(
                    (status.max_model_len, self._pool.longest_prefill(decoder))
                )
        own = {decoder.status.model for decoder in self._pool.decoders}  # Clients take the first listed.
        return {name: min(lengths[name]) for name in [*sorted(own), *sorted(lengths.keys() - own)]}
