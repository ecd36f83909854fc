"""Weighs what each replica has cached against its load."""

import math
from collections.abc import Iterable, Mapping

from shunter.router.replicas.cache_mirror import Held, Prompt
from shunter.router.replicas.replica import Replica

# A prefix of this many tokens is worth one more sequence on a decoder. The worth grows with the square root
# of the length, so that even the longest cannot keep a conversation on a decoder that is far fuller.
TOKENS_PER_SEQUENCE = 16
# In a batch of this size, one more sequence matters half as much as in an empty one.
LARGE_BATCH = 128
# Pages without a snapshot save their transfer, but not their computation.
PAGES_ONLY_WEIGHT = 1 / 4
# A prefix that many conversations begin with is copied to another decoder once, and then serves them all.
SHARED_PREFIX_WEIGHT = 1 / 16
# A token that must be computed again delays its own request, and then also those behind it.
RECOMPUTE_WEIGHT = 2
# A decoder may take this many times its usual limit, if a prefiller would have twice as much to compute.
MOST_LOCAL_FACTOR = 16


def saved_tokens(held: Held, *, is_shared: bool) -> float:
    return max(held.resumable, held.paged * PAGES_ONLY_WEIGHT) * (SHARED_PREFIX_WEIGHT if is_shared else 1)


def decoder_costs(loads: Mapping[Replica, float], saved: Mapping[Replica, float]) -> dict[Replica, float]:
    """Each decoder's load in sequences, less the worth of what it saves beyond the least loaded one."""
    lightest = min(loads, key=loads.__getitem__)
    scale = 1 + loads[lightest] / LARGE_BATCH

    def worth(decoder: Replica) -> float:
        gain = saved.get(decoder, 0) - saved.get(lightest, 0)
        return math.copysign(math.sqrt(abs(gain) / TOKENS_PER_SEQUENCE), gain) * scale

    return {decoder: load - worth(decoder) for decoder, load in loads.items()}


def better_decoder(
    present: Replica, others: Iterable[Replica], prompt: Prompt, *, is_shared: bool
) -> Replica | None:
    """Where a request that has a slot on `present` should go instead, if anywhere."""
    loads = {present: present.load.total - 1} | {other: other.load.total for other in others}
    saved = {decoder: saved_tokens(decoder.cache.held(prompt), is_shared=is_shared) for decoder in loads}
    costs = decoder_costs(loads, saved)
    best = min(costs, key=costs.__getitem__)
    # A move tokenizes the prompt again, so it must gain more than a sequence, unless it finds more cached.
    margin = 0 if saved[best] > saved[present] else 1 + loads[best] / 32
    return best if costs[best] + margin < costs[present] else None


def prefiller_cost(prefiller: Replica, prompt: Prompt) -> float:
    return prefiller.load.total + RECOMPUTE_WEIGHT * (prompt.tokens - prefiller.cache.held(prompt).resumable)


def local_prefill_limit(usual: int, prefillers: Iterable[Replica], prompt: Prompt) -> int:
    """The most tokens after its cached prefix that a decoder should compute itself. Prefillers see nothing of
    the turns that a decoder took alone, so they may lack far more than it does."""
    cached = max((prefiller.cache.held(prompt).resumable for prefiller in prefillers), default=0)
    return max(usual, min(usual * MOST_LOCAL_FACTOR, (prompt.tokens - cached) // 2))
