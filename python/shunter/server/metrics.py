"""Prometheus metrics, under vLLM's names."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, zip_longest

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

from shunter import _core
from shunter.generation.choice import Choice

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class _EngineCollector(Collector):
    """The engine does its own counting, so these metrics cost nothing until they are scraped."""

    def __init__(self, engine: _core.Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        kv_usage = stats.pages_in_use / stats.pages_total
        for kind, name, description, value in (
            (gauge, "num_requests_running", "Sequences being computed.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Share of KV pages held by live requests, 0 to 1.", kv_usage),
            (counter, "prompt_tokens", "Prompt tokens, cached or computed.", stats.prompt_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens sought in the cache.", stats.prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", stats.cached_prompt_tokens),
            (counter, "num_preemptions", "Sequences put back in the queue to free pages.", stats.preemptions),
            (counter, "steps", "Steps of the engine.", stats.steps),
            (counter, "experts_touched", "Experts read, over layers and steps.", stats.experts_touched),
        ):
            family = kind(f"shunter:{name}", description, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family


class _DraftCollector(Collector):
    """As in vLLM, a draft is all the tokens that one step guesses for one sequence."""

    def __init__(self, engine: _core.Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self._length = engine.info().num_speculative_tokens

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, description, value in (
            ("drafts", "Drafts checked.", stats.drafts),
            ("draft_tokens", "Tokens in those drafts.", stats.drafts * self._length),
            ("accepted_tokens", "Drafted tokens that were accepted.", sum(stats.accepted_by_position)),
        ):
            family = CounterMetricFamily(
                f"shunter:spec_decode_num_{name}", description, labels=["model_name"]
            )
            family.add_metric([self._model_name], value)
            yield family
        family = CounterMetricFamily(
            "shunter:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens, by their place in the draft.",
            labels=["model_name", "position"],
        )
        for position, count in zip_longest(range(self._length), stats.accepted_by_position, fillvalue=0):
            family.add_metric([self._model_name, str(position)], count)
        yield family


class _LoadCollector(Collector):
    """Reports how the load is spread over experts, ranks and DP ranks."""

    def __init__(self, engine: _core.Engine, model_name: str, *, by_expert: bool) -> None:
        self._engine = engine
        self._model_name = model_name
        self._by_expert = by_expert

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load()
        experts = CounterMetricFamily(
            "shunter:expert_tokens", "Tokens routed to an expert.", labels=["model_name", "layer", "expert"]
        )
        for layer, counts in enumerate(load.expert_tokens if self._by_expert else ()):
            for expert, count in enumerate(counts if any(counts) else ()):  # Dense layers are all zeros.
                experts.add_metric([self._model_name, str(layer), str(expert)], count)
        yield experts
        for name, description, label, values in (
            ("peer_wait_seconds", "Time spent waiting for other ranks.", "rank", load.peer_wait_seconds),
            (
                "replica_requests",
                "Sequences given to a data-parallel replica.",
                "replica",
                self._engine.stats().requests_by_replica,
            ),
        ):
            family = CounterMetricFamily(f"shunter:{name}", description, labels=["model_name", label])
            for index, value in enumerate(values):
                family.add_metric([self._model_name, str(index)], value)
            yield family


class _Counter(Collector):
    """A counter for the event loop only. prometheus_client's would take a lock at every token."""

    def __init__(self, name: str, description: str, model_name: str) -> None:
        self._name = f"shunter:{name}"
        self._description = description
        self._model_name = model_name
        self.total = 0

    def add(self, amount: int) -> None:
        self.total += amount

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._description, labels=["model_name"])
        family.add_metric([self._model_name], self.total)
        yield family


class _Histogram(Collector):
    """A histogram for the event loop only. prometheus_client's takes two locks and scans its buckets."""

    def __init__(self, name: str, description: str, bounds: Sequence[float], model_name: str) -> None:
        self._name = f"shunter:{name}"
        self._description = description
        self._model_name = model_name
        self._bounds = [*map(float, bounds), INF]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._description, labels=["model_name"])
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        family.add_metric([self._model_name], list(buckets), self._sum)
        yield family


class HandoffMetrics:
    """The metrics of a prefiller's KV transfers."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self.bytes = _Counter("handoff_bytes", "Bytes written to decoders, in filled orders.", model_name)
        self.failures = _Counter("handoff_failures", "Orders that failed on the way.", model_name)
        self.exposed = _Histogram(
            "handoff_exposed_seconds",
            "From the end of a prefill until its decoder has it all.",
            SECONDS,
            model_name,
        )
        for collector in (self.bytes, self.failures, self.exposed):
            registry.register(collector)


class Metrics:
    """Each choice counts as a request, as in vLLM."""

    def __init__(self, engine: _core.Engine, model_name: str) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_EngineCollector(engine, model_name))
        if engine.info().num_speculative_tokens:
            self._registry.register(_DraftCollector(engine, model_name))
        prefills = engine.info().role == _core.Role.prefill
        self.handoffs = HandoffMetrics(self._registry if prefills else CollectorRegistry(), model_name)
        # The engine's own count includes what it made after a stop string, before it was cancelled.
        self.generated = _Counter("generation_tokens", "Tokens generated.", model_name)
        self._registry.register(self.generated)
        self._load = partial(_LoadCollector, engine, model_name)

        def histogram(name: str, description: str, bounds: Sequence[float]) -> _Histogram:
            made = _Histogram(name, description, bounds, model_name)
            self._registry.register(made)
            return made

        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", SECONDS
        )
        self.between_tokens = histogram("inter_token_latency_seconds", "Between two tokens.", SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", SECONDS)
        self._prompt_tokens = histogram("request_prompt_tokens", "Length of the prompt.", TOKENS)
        self._output_tokens = histogram("request_generation_tokens", "Length of the output.", TOKENS)
        ended = Counter(
            "shunter:request_success",
            "Requests that ended.",
            ["model_name", "finished_reason"],
            registry=self._registry,
        )
        self._ended = {
            reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")
        }

    def finished(self, choice: Choice, reason: str, seconds: float) -> None:
        self._ended[reason].inc()
        self._latency.observe(seconds)
        self._prompt_tokens.observe(len(choice.prompt))
        self._output_tokens.observe(choice.token_count)

    def aborted(self, reason: str) -> None:
        self._ended[reason].inc()

    async def render(self, *, by_expert: bool) -> bytes:
        # A large model has over ten thousand experts, and their lines would hold up the streams.
        load = await asyncio.to_thread(generate_latest, self._load(by_expert=by_expert))
        return generate_latest(self._registry) + load
