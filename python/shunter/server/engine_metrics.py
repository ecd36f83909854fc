"""The metrics that the engine counts itself. They cost nothing until they are scraped."""

from collections.abc import Callable
from itertools import chain, islice, repeat
from operator import attrgetter

from shunter import _core
from shunter.http.metrics import Kind, Registry

_Stat = tuple[Kind, str, str, Callable[[_core.EngineStats], float]]

_STATS: tuple[_Stat, ...] = (
    ("gauge", "num_requests_running", "Sequences being computed.", lambda stats: stats.running),
    ("gauge", "num_requests_waiting", "Sequences in the queue.", lambda stats: stats.waiting),
    (
        "gauge",
        "kv_cache_usage_perc",
        "Share of KV pages held by live requests, 0 to 1.",
        lambda stats: stats.pages_in_use / stats.pages_total,
    ),
    ("counter", "prompt_tokens", "Prompt tokens, cached or computed.", lambda stats: stats.prompt_tokens),
    ("counter", "prefix_cache_queries", "Tokens sought in the cache.", lambda stats: stats.prompt_tokens),
    ("counter", "prefix_cache_hits", "Tokens found in the cache.", lambda stats: stats.cached_prompt_tokens),
    ("counter", "num_preemptions", "Sequences queued again to free pages.", lambda stats: stats.preemptions),
    ("counter", "steps", "Steps of the engine.", lambda stats: stats.steps),
    ("counter", "experts_touched", "Experts read, in all layers.", lambda stats: stats.experts_touched),
)

# The last of each is a field of OffloadStats.
_OFFLOAD_STATS: tuple[tuple[Kind, str, str, str], ...] = (
    ("counter", "external_prefix_cache_queries", "Tokens sought in the host tier.", "queried_tokens"),
    ("counter", "external_prefix_cache_hits", "Tokens found in the host tier.", "restored_tokens"),
    ("counter", "kv_offload_store_bytes", "Bytes copied to the host tier.", "stored_bytes"),
    ("counter", "kv_offload_load_bytes", "Bytes copied back from it.", "loaded_bytes"),
    ("counter", "kv_offload_evicted_bytes", "Bytes that it gave up because it was full.", "evicted_bytes"),
    (
        "counter",
        "kv_offload_allocation_failure",
        "Evictions that found no room.",
        "allocation_failures",
    ),
    ("gauge", "kv_offload_used_bytes", "Bytes that it holds.", "used_bytes"),
    ("gauge", "kv_offload_pinned_bytes", "Host memory that it has taken.", "pinned_bytes"),
)


class EngineMetrics:
    def __init__(self, engine: _core.Engine, registry: Registry) -> None:
        self._engine = engine
        self._registry = registry
        self._stats = engine.stats()
        info = engine.info()
        for stat in _STATS:
            self._add(*stat)
        for kind, name, description, field in _OFFLOAD_STATS if info.kv_offloading_bytes else ():
            self._add(kind, name, description, attrgetter(f"offload.{field}"))
        # An endpoint picker reads the cache's size from these labels.
        registry.computed(
            "gauge",
            "cache_config_info",
            "The KV cache's settings, as labels.",
            lambda: 1,
            block_size=info.page_tokens,
            num_gpu_blocks=info.kv_cache_tokens // info.page_tokens * info.data_parallel_size,
            cache_dtype=info.kv_cache_dtype,
        )
        registry.computed_series(
            "counter",
            "peer_wait_seconds",
            "Time spent waiting for other ranks.",
            lambda: engine.load().peer_wait_seconds,
            ({"rank": rank} for rank in range(info.tensor_parallel_size * info.data_parallel_size)),
        )
        registry.computed_series(
            "counter",
            "replica_requests",
            "Sequences given to a data-parallel rank.",
            lambda: self._stats.requests_by_replica,
            ({"replica": rank} for rank in range(info.data_parallel_size)),
        )
        if info.num_speculative_tokens:
            self._add_drafts(info.num_speculative_tokens)

    def refresh(self) -> None:
        """Call this before each scrape, so that all its values are of one moment."""
        self._stats = self._engine.stats()

    def _add(
        self, kind: Kind, name: str, description: str, read: Callable[[_core.EngineStats], float]
    ) -> None:
        self._registry.computed(kind, name, description, lambda: read(self._stats))

    def _add_drafts(self, length: int) -> None:
        """As in vLLM, a draft is all the tokens that one step guesses for one sequence."""
        self._add("counter", "spec_decode_num_drafts", "Drafts checked.", lambda stats: stats.drafts)
        self._add(
            "counter", "spec_decode_num_draft_tokens", "Tokens in them.", lambda stats: stats.drafts * length
        )
        self._add(
            "counter",
            "spec_decode_num_accepted_tokens",
            "Drafted tokens that were accepted.",
            lambda stats: sum(stats.accepted_by_position),
        )
        self._registry.computed_series(
            "counter",
            "spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens, by their place in the draft.",
            lambda: islice(chain(self._stats.accepted_by_position, repeat(0)), length),
            ({"position": position} for position in range(length)),
        )


def render_expert_metrics(engine: _core.Engine, registry: Registry) -> bytes:
    """A large model has over ten thousand experts, so call this on a worker thread, with a new registry."""
    # Dense layers are all zeros.
    layers = {layer: counts for layer, counts in enumerate(engine.load().expert_tokens) if any(counts)}
    registry.computed_series(
        "counter",
        "expert_tokens",
        "Tokens routed to an expert.",
        lambda: chain.from_iterable(layers.values()),
        ({"layer": layer, "expert": expert} for layer in layers for expert in range(len(layers[layer]))),
    )
    return registry.render()
