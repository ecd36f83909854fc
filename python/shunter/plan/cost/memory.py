"""How a rank's memory is divided. The model's own sizes come from the engine, and the policy follows it."""

import math
from dataclasses import dataclass

from shunter._core import Role
from shunter.model_info.facts import ModelInfo
from shunter.model_info.formats import BF16_BYTES, Format
from shunter.plan.cost.hardware import GIB, Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import dispatch_format, row_bytes

MAX_KV_TOKENS = 2**24
PAUSED_SNAPSHOTS = 2048
GRAPH_BYTES = GIB  # The engine leaves this free for CUDA graphs, and half as much again with drafts.
BLACKWELL_WORKSPACE_BYTES = (592 + 384) << 20  # CUTLASS's buffers and cuDNN's.
RELAY_TOKENS = 4 * 512  # The ring of the exchange's prefill mode holds this many.
RECORD_EXTRA_BYTES = 128  # A dispatched token's expert ids, weights and padding take about this much.


@dataclass(frozen=True)
class Limits:
    """The flags that size a server's buffers."""

    role: Role
    sequences: int  # --max-num-seqs
    step_tokens: int  # --max-num-batched-tokens
    micro_batched: bool = False  # --enable-dbo


@dataclass(frozen=True)
class Memory:
    """A rank's bytes, and the tokens of its DP rank that the KV cache holds in the rest."""

    weights: float
    working: float
    state: float
    kv_tokens: int


def divide(
    allowed_bytes: float, shard: ModelInfo, cluster: Cluster, limits: Limits, scratch_bytes: int
) -> Memory:
    working = (
        scratch_bytes
        + GRAPH_BYTES * (1.5 if shard.drafts else 1)
        + cluster.gpu.blackwell * BLACKWELL_WORKSPACE_BYTES
    )
    buffers = _communication_bytes(shard, cluster, limits)
    spare = allowed_bytes - shard.weight_bytes - working - buffers
    states = limits.sequences
    if shard.state_bytes:  # Prefix caching keeps snapshots of the state.
        share = int(spare / shard.state_bytes - states) // (8 if limits.role == Role.decode else 4)
        states += min(max(share, 2), max(4 * limits.sequences, PAUSED_SNAPSHOTS))
    pages = (spare - states * shard.state_bytes) // shard.page_bytes
    kv_tokens = min(max(int(pages), 0) * shard.page_tokens, MAX_KV_TOKENS)
    return Memory(shard.weight_bytes, working + buffers, states * shard.state_bytes, kv_tokens)


def _communication_bytes(shard: ModelInfo, cluster: Cluster, limits: Limits) -> float:
    """The all-reduce's buffer, and one exchange each for decode, the second micro-batch and prefill."""
    layout = shard.layout
    total: float = limits.step_tokens * shard.shape.hidden * BF16_BYTES * (layout.tensor_parallel_size > 1)
    if layout.data_parallel_size == 1:
        return total
    payload = dispatch_format(shard, Kernels(cluster.gpu, weight_only=shard.weight_only))
    decode_tokens, node_size = limits.sequences * (shard.drafts + 1), cluster.node_size(layout.ranks)
    total += _exchange_bytes(shard, node_size, decode_tokens, payload)
    if limits.micro_batched:
        total += _exchange_bytes(shard, node_size, math.ceil(decode_tokens / 2), payload)
    if limits.step_tokens > decode_tokens:
        total += _exchange_bytes(shard, node_size, limits.step_tokens, payload, prefill_mode=True)
    return total


def _exchange_bytes(
    shard: ModelInfo, node_size: int, tokens: int, payload: Format, *, prefill_mode: bool = False
) -> float:
    """An exchange has room for the worst routing of a DP rank's `tokens`."""
    shape, layout = shard.shape, shard.layout
    own_tokens = math.ceil(tokens / layout.tensor_parallel_size)
    results = layout.ranks * own_tokens * min(shape.top_k, shard.local_experts) * shape.hidden * BF16_BYTES
    dispatch_buffer = own_tokens * (row_bytes(shape.hidden, payload) + RECORD_EXTRA_BYTES)
    return (
        results
        + dispatch_buffer
        + wire_bytes(shard, node_size, own_tokens, payload, prefill_mode=prefill_mode)
    )


def wire_bytes(
    shard: ModelInfo, node_size: int, tokens: int, payload: Format, *, prefill_mode: bool
) -> float:
    """The buffers through which a rank's `tokens` cross to other nodes."""
    shape, ranks = shard.shape, shard.layout.ranks
    if ranks == node_size:
        return 0
    record, result = row_bytes(shape.hidden, payload) + RECORD_EXTRA_BYTES, shape.hidden * BF16_BYTES
    if prefill_mode:
        return (ranks // node_size - 1) * min(tokens, RELAY_TOKENS) * 2 * (record + result)
    each_peer = 2 * record + min(shape.top_k, shard.local_experts) * result
    return tokens * ((ranks - node_size) * each_peer + shape.top_k * result)
