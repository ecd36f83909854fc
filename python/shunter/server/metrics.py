"""The server's Prometheus metrics, under vLLM's names, and the routes that serve them."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from aiohttp import web

from shunter import _core
from shunter.generation.choice import Choice
from shunter.http.errors import ApiError
from shunter.http.metrics import EXPERT_METRICS_PATH, Registry, scrape_response
from shunter.http.shared import SharedNumbers
from shunter.server.engine_metrics import EngineMetrics, render_expert_metrics

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)] + [10**6]


class RequestTimes(NamedTuple):
    """These are readings of time.monotonic, in order."""

    arrival: float
    queued: float
    scheduled: float
    first_token: float
    last_token: float


class HandoffMetrics:
    """The metrics of a prefiller's KV transfers."""

    def __init__(self, registry: Registry) -> None:
        self.bytes = registry.counter("handoff_bytes", "Bytes written to decoders, in filled orders.")
        self.failures = registry.counter("handoff_failures", "Orders that failed on the way.")
        self.exposed = registry.histogram(
            "handoff_exposed_seconds", "From the end of a prefill until its decoder has it all.", SECONDS
        )


class Metrics:
    """Each choice counts as a request, as in vLLM. Only the event loop may count."""

    def __init__(
        self,
        engine: _core.Engine,
        shared: SharedNumbers,
        *,
        model_name: str,
        prefix: str,
        may_see_experts: Callable[[web.Request], bool],
    ) -> None:
        self._engine = engine
        self._may_see_experts = may_see_experts
        self._new_registry = partial(Registry, shared, prefix, {"model_name": model_name})
        self._registry = registry = self._new_registry()
        self._engine_metrics = EngineMetrics(engine, registry)
        self._rendering_experts = asyncio.Lock()
        prefills = engine.info().role == _core.Role.prefill
        self.handoffs = HandoffMetrics(registry if prefills else self._new_registry())
        # The engine's own count includes what it made after a stop string, before it was cancelled.
        self.generated = registry.counter("generation_tokens", "Tokens generated.")
        self._ended = {
            reason: registry.counter("request_success", "Requests that ended.", finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        seconds = partial(registry.histogram, bounds=SECONDS)
        self.first_token = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = seconds("inter_token_latency_seconds", "Between two tokens.")
        self._latency = seconds("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue_time = seconds("request_queue_time_seconds", "Waiting in the engine's queue.")
        self._prefill_time = seconds("request_prefill_time_seconds", "From the queue to the first token.")
        self._decode_time = seconds("request_decode_time_seconds", "From the first token to the last.")
        self._inference_time = seconds("request_inference_time_seconds", "From the queue to the last token.")
        self._token_time = seconds(
            "request_time_per_output_token_seconds", "A request's mean after its first."
        )
        tokens = partial(registry.histogram, bounds=TOKENS)
        self._prompt_tokens = tokens("request_prompt_tokens", "Length of the prompt.")
        self._output_tokens = tokens("request_generation_tokens", "Length of the output.")
        self.longest_choice = tokens("request_max_num_generation_tokens", "The longest of a call's choices.")

    def table(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self._scrape), web.get(EXPERT_METRICS_PATH, self._scrape_experts)]

    def finished(self, choice: Choice, reason: str, times: RequestTimes) -> None:
        self._ended[reason].add()
        self._latency.observe(times.last_token - times.arrival)
        self._queue_time.observe(times.scheduled - times.queued)
        self._prefill_time.observe(times.first_token - times.scheduled)
        self._decode_time.observe(decoding := times.last_token - times.first_token)
        self._inference_time.observe(times.last_token - times.scheduled)
        self._token_time.observe(decoding / max(choice.token_count - 1, 1))
        self._prompt_tokens.observe(len(choice.prompt))
        self._output_tokens.observe(choice.token_count)

    def aborted(self, reason: str) -> None:
        self._ended[reason].add()

    async def _scrape(self, request: web.Request) -> web.Response:
        self._engine_metrics.refresh()
        return scrape_response(self._registry.render())

    async def _scrape_experts(self, request: web.Request) -> web.Response:
        if not self._may_see_experts(request):
            message = (
                "the experts' counts can reveal prompts, so this server shows them only to a scraper "
                "whose bearer token is its --cluster-secret"
            )
            raise ApiError(401, message, code="invalid_secret")
        async with self._rendering_experts:
            text = await asyncio.to_thread(render_expert_metrics, self._engine, self._new_registry())
        return scrape_response(text)
