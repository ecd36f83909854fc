"""How a rank's memory is divided, after src/engine/memory_plan.cpp."""

import math
from dataclasses import dataclass

from shunter._core import Role
from shunter.bench.floors import BF16_BYTES
from shunter.model_info.presets import Format
from shunter.plan.cost.hardware import GIB, Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import row_bytes
from shunter.plan.share import Share

PAGE_TOKENS = 64
MOST_KV_TOKENS = 2**24
GRAPH_BYTES = GIB
BLACKWELL_WORKSPACE_BYTES = 592 << 20
RELAY_TOKENS = 4 * 512  # The ring of the exchange's prefill mode.
RECORD_EXTRA_BYTES = 128  # About, for a token's choices and padding.
LOGIT_BYTES = 4


@dataclass(frozen=True)
class Limits:
    """The flags that size a server's buffers."""

    role: Role
    sequences: int  # --max-num-seqs
    step_tokens: int  # --max-num-batched-tokens
    halved: bool = False  # --enable-dbo


@dataclass(frozen=True)
class Memory:
    """A rank's bytes, and the tokens that the rest holds for its replica."""

    weights: float
    working: float
    state: float
    kv_tokens: int


def divide(allowed_bytes: float, share: Share, cluster: Cluster, limits: Limits) -> Memory:
    working = GRAPH_BYTES + cluster.gpu.blackwell * BLACKWELL_WORKSPACE_BYTES
    weights, state_bytes = share.weight_bytes, share.state_bytes
    buffers = scratch_bytes(share, limits) + _peer_bytes(share, cluster, limits)
    spare = allowed_bytes - weights - working - buffers
    states = limits.sequences
    if state_bytes and limits.role != Role.decode:  # Snapshots, for prefix caching.
        states += min(max(int(spare / state_bytes - states) // 4, 2), 4 * limits.sequences)
    pages = (spare - states * state_bytes) // max(PAGE_TOKENS * share.kv_bytes_per_token, 1)
    kv_tokens = min(max(int(pages), 0) * PAGE_TOKENS, MOST_KV_TOKENS)
    return Memory(weights, working + buffers, states * state_bytes, kv_tokens)


def scratch_bytes(share: Share, limits: Limits) -> float:
    """The buffers of the largest block, since blocks take turns in them."""
    sizes, replicas = share.sizes, share.layout.data_parallel_size
    decode_tokens = limits.sequences * (sizes.drafts + 1)

    def largest_block(tokens: float) -> float:
        attention = sizes.attention
        channels = (
            attention.products + attention.cached + 2 * attention.prefill_products * bool(attention.rotated)
        )
        mixing = tokens * BF16_BYTES * max(channels, 2 * share.linear_channels)
        # An MLP keeps its inner rows in both BF16 and FP8. Every token could choose this rank's experts.
        has_dense = sizes.sparse_layers < sizes.full_layers + sizes.linear_layers
        rows = tokens * (sizes.top_k if replicas == 1 else replicas * min(sizes.top_k, share.local_experts))
        experts = (
            rows * (sizes.hidden * BF16_BYTES + 3 * sizes.expert_inner) + 3 * tokens * sizes.shared_inner
        )
        stream = 4 * tokens * sizes.hidden * BF16_BYTES
        return stream + max(mixing, experts, 3 * tokens * sizes.dense_inner * has_dense)

    logits = decode_tokens * sizes.vocabulary * LOGIT_BYTES
    second_half = largest_block(decode_tokens / 2) if replicas > 1 else 0
    return max(largest_block(limits.step_tokens), logits) + second_half


def _peer_bytes(share: Share, cluster: Cluster, limits: Limits) -> float:
    """The all-reduce's buffer, and an exchange for each kind of step, as in src/model/group_collectives.cpp."""
    sizes, layout = share.sizes, share.layout
    total: float = limits.step_tokens * sizes.hidden * BF16_BYTES * (layout.tensor_parallel_size > 1)
    if layout.data_parallel_size == 1:
        return total
    kernels = Kernels(cluster.gpu, weight_only=share.weight_only)
    narrow = sizes.format if kernels.quantizes_input(sizes.format) else Format.BF16
    decode_tokens, node_size = limits.sequences * (sizes.drafts + 1), cluster.node_size(share.ranks)
    for payload in {Format.BF16, narrow}:
        total += _exchange_bytes(share, node_size, decode_tokens, payload)
        if limits.halved:
            total += _exchange_bytes(share, node_size, math.ceil(decode_tokens / 2), payload)
    if limits.step_tokens > decode_tokens:
        total += _exchange_bytes(share, node_size, limits.step_tokens, narrow, bulk=True)
    return total


def _exchange_bytes(
    share: Share, node_size: int, tokens: int, payload: Format, *, bulk: bool = False
) -> float:
    """Room for the worst routing of a replica's `tokens`, as in src/comm/protocol/plan.cpp."""
    sizes, own_tokens = share.sizes, math.ceil(tokens / share.layout.tensor_parallel_size)
    results = share.ranks * own_tokens * min(sizes.top_k, share.local_experts) * sizes.hidden * BF16_BYTES
    parcel = own_tokens * (row_bytes(sizes.hidden, payload) + RECORD_EXTRA_BYTES)
    return results + parcel + wire_bytes(share, node_size, own_tokens, payload, bulk=bulk)


def wire_bytes(share: Share, node_size: int, tokens: int, payload: Format, *, bulk: bool) -> float:
    """For a rank's `tokens` to cross to other nodes."""
    sizes, ranks = share.sizes, share.ranks
    if ranks == node_size:
        return 0
    record, result = row_bytes(sizes.hidden, payload) + RECORD_EXTRA_BYTES, sizes.hidden * BF16_BYTES
    if bulk:
        return (ranks // node_size - 1) * min(tokens, RELAY_TOKENS) * 2 * (record + result)
    each_peer = 2 * record + min(sizes.top_k, share.local_experts) * result
    return tokens * ((ranks - node_size) * each_peer + sizes.top_k * result)
