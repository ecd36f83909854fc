"""The time of dispatch, combine and all-reduce: a fixed latency, and the bytes at the link's rate."""

import math
from dataclasses import dataclass

from shunter.bench.floors import BF16_BYTES, BYTES_A_WEIGHT
from shunter.model_info.presets import Format
from shunter.plan.cost.hardware import H200, Cluster, Network
from shunter.plan.cost.kernels import Kernels

# The published cases have DeepSeek-V3's rows, 8 for each token: FP8 out and BF16 back.
PUBLISHED_ROW_BYTES = (7392, 14336)
PUBLISHED_HOST = 8
EP8_US = (50, 64)
# At EP8, pplx-garden's combine takes 1,333 us more for 4,096 tokens than for 128: 299 of NVLink's 450 GB/s.
NVLINK_SHARE = 2 / 3
RACK_DOUBLING_SECONDS = 5e-6  # What Perplexity measured from EP8 to EP16, for dispatch and combine together.
ONE_SHOT_BYTES = 2 << 20
DISPATCH, COMBINE = 0, 1


def _published_bytes(way: int, ranks: int, tokens: int = 128) -> float:
    """That leave a rank by its slowest link. Those kernels send a token once for each of its experts."""
    near = PUBLISHED_HOST if ranks > PUBLISHED_HOST else 1
    return tokens * 8 * (1 - near / ranks) * PUBLISHED_ROW_BYTES[way]


def network_latency(network: Network, way: int) -> float:
    """The part of the published time at EP16 that the bytes do not explain."""
    return network.ep16_us[way] * 1e-6 - _published_bytes(way, 16) / network.bytes_per_second


def nvlink_latency(way: int) -> float:
    """The same at EP8."""
    return EP8_US[way] * 1e-6 - _published_bytes(way, 8) / (H200.nvlink_bytes_per_second * NVLINK_SHARE)


def published_kernel_seconds(network: Network, way: int, ranks: int) -> float:
    """What the model predicts for pplx-garden's kernels, at 128 tokens on several hosts."""
    return network_latency(network, way) + _published_bytes(way, ranks) / network.bytes_per_second


def row_bytes(hidden: int, payload: Format) -> float:
    return hidden * BYTES_A_WEIGHT[Format.MXFP8 if payload == Format.FP8 else payload]  # With the scales.


@dataclass(frozen=True)
class Routes:
    """One rank's tokens in one layer, if they choose their experts evenly."""

    tokens: float
    hidden: int
    experts: int
    top_k: int
    ranks: int
    node_size: int
    payload: Format
    bulk: bool = False  # The exchange's prefill mode.

    def network_bytes(self, way: int) -> float:
        if self.bulk:  # A token crosses to a node once, and one sum returns.
            rows = (self.ranks // self.node_size - 1) * self._chance(self.node_size)
            return self.tokens * rows * self._row(way)
        return self.bytes_to(self.ranks - self.node_size, way)

    def nvlink_bytes(self, way: int) -> float:
        """In prefill mode, the rows of other nodes pass between a relay and its mates too."""
        nodes = self.ranks // self.node_size if self.bulk else 1
        return self.bytes_to(nodes * (self.node_size - 1), way)

    def bytes_to(self, peers: int, way: int) -> float:
        """A token goes to a rank once, and each expert's result comes back."""
        rows = self._chance(1) if way == DISPATCH else self.top_k / self.ranks
        return self.tokens * peers * rows * self._row(way)

    def kernel_seconds(self, kernels: Kernels, way: int) -> float:
        """Of the stages in docs/libraries/expert-exchange.md, with what they move in the rank's own memory."""
        own, rows = self.tokens * self.hidden * BF16_BYTES, self.tokens * self.top_k * self._row(way)
        crossing = self.network_bytes(way)
        if way == DISPATCH:
            return kernels.stages(4, own + crossing + self.bytes_to(self.ranks, way) + rows)
        return kernels.stages(3, 2 * crossing + rows + own)

    def _row(self, way: int) -> float:
        return row_bytes(self.hidden, self.payload if way == DISPATCH else Format.BF16)

    def _chance(self, ranks: int) -> float:
        """That a token has an expert on given ranks."""
        elsewhere = self.experts * (1 - ranks / self.ranks)
        return 1 - math.prod(
            max(elsewhere - chosen, 0) / (self.experts - chosen) for chosen in range(self.top_k)
        )


@dataclass(frozen=True)
class Trip:
    """A dispatch or a combine, in seconds."""

    busy: float  # The GPU runs its kernels, which also do the copies over NVLink.
    waiting: float  # It is free for other work.
    on_wire: float  # The NIC sends bytes.


def trip(routes: Routes, way: int, cluster: Cluster, kernels: Kernels) -> Trip:
    """The published latencies include kernels. Where Shunter's own take longer, those count instead."""
    own = routes.kernel_seconds(kernels, way)
    copying = routes.nvlink_bytes(way) / _nvlink_rate(kernels)
    doublings = max(math.log2(routes.node_size / PUBLISHED_HOST), 0)
    busy = max(own, nvlink_latency(way)) + copying + doublings * RACK_DOUBLING_SECONDS / 2
    if routes.node_size == routes.ranks:
        return Trip(busy, 0, 0)
    on_wire = routes.network_bytes(way) / cluster.network.bytes_per_second
    return Trip(busy, max(max(own, network_latency(cluster.network, way)) + on_wire - busy, 0), on_wire)


def all_reduce(nbytes: float, ranks: int, kernels: Kernels) -> float:
    """What it adds to the norm that it is fused with."""
    if ranks == 1:
        return 0
    if (ranks - 1) * nbytes <= ONE_SHOT_BYTES:
        return kernels.stages(1) + (ranks - 1) * nbytes / _nvlink_rate(kernels)
    return 2 * all_gather(nbytes, ranks, kernels)


def all_gather(nbytes: float, ranks: int, kernels: Kernels) -> float:
    return 0 if ranks == 1 else kernels.stages(1) + nbytes * (1 - 1 / ranks) / _nvlink_rate(kernels)


def _nvlink_rate(kernels: Kernels) -> float:
    return kernels.gpu.nvlink_bytes_per_second * NVLINK_SHARE
