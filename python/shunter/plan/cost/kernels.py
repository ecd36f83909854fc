"""The time of one kernel, from its bytes and its arithmetic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from shunter.model_info.facts import Gemms, Weight
from shunter.model_info.formats import BF16_BYTES, BYTES_PER_WEIGHT, Format
from shunter.plan.cost.efficiencies import Efficiencies
from shunter.plan.cost.hardware import Gpu

# On Blackwell, a weight-only GEMM of more rows than this first dequantises its weights to BF16.
MAX_WEIGHT_ONLY_ROWS = 64


@dataclass(frozen=True)
class Kernels:
    """Every time is in seconds, and a MAC is one multiply-add."""

    gpu: Gpu
    efficiencies: Efficiencies = field(default_factory=Efficiencies.recorded)
    weight_only: bool = False  # Whether the input of microscaled weights stays in BF16 on Blackwell too.

    def gemm(self, weights: Format, *, read: float, macs: float, channels: float, count: int = 1) -> float:
        """Times `count` GEMMs that together read `read` weights and move `channels` activations."""
        nbytes = read * BYTES_PER_WEIGHT[weights] + channels * BF16_BYTES
        seconds = self._roofline(nbytes, 2 * macs / (self._rate(weights) * self.efficiencies.gemm), count)
        is_weight_only = weights != Format.BF16 and not self.quantizes_input(weights)
        if self.gpu.blackwell and is_weight_only and macs > MAX_WEIGHT_ONLY_ROWS * read:
            seconds += self._roofline(2 * read * BF16_BYTES, 0, count)  # The BF16 copy is written and read.
        return seconds

    def linears(self, gemms: Iterable[Gemms], rows: float) -> float:
        return sum(
            self.gemm(
                one.format,
                read=one.elements,
                macs=rows * one.elements,
                channels=rows * one.channels,
                count=one.count,
            )
            for one in gemms
        )

    def gated_mlp(self, gate: Weight, rows: float, experts: float = 1) -> float:
        """Times gate, up and down projections shaped like `gate`, for `rows` that reach so many `experts`."""
        each, channels = 3 * gate.inputs * gate.outputs, 2 * rows * (gate.inputs + gate.outputs)
        return self.gemm(gate.format, read=experts * each, macs=rows * each, channels=channels, count=2)

    def expansion(self, weight: Weight, rows: float) -> float:
        """Times the GEMM that turns `rows` of MLA's latents into every head's keys, or values."""
        channels = rows * weight.groups * min(weight.inputs, weight.outputs)
        return self.gemm(weight.format, read=weight.elements, macs=rows * weight.elements, channels=channels)

    def attention(self, nbytes: float, macs: float) -> float:
        """The cache streams in long runs, so its loads and the arithmetic overlap fully."""
        arithmetic = 2 * macs / (self.gpu.attention_rate * self.efficiencies.attention)
        return self.efficiencies.kernel_us * 1e-6 + max(self._streaming(nbytes), arithmetic)

    def elementwise(self, channels: float, count: int = 1) -> float:
        """Times `count` norms or the like, which together read and write `channels` activations."""
        bandwidth = self.gpu.bytes_per_second * self.efficiencies.elementwise
        return count * self.efficiencies.kernel_us * 1e-6 + channels * BF16_BYTES / bandwidth

    def signalling(self, count: int, nbytes: float = 0) -> float:
        """Times `count` kernels that copy `nbytes` in all and signal other ranks."""
        return count * self.efficiencies.signal_us * 1e-6 + self._streaming(nbytes)

    def quantizes_input(self, weights: Format) -> bool:
        """Whether a large GEMM rounds its input to the weights' format."""
        return weights == Format.FP8 or (
            self.gpu.blackwell and weights != Format.BF16 and not self.weight_only
        )

    def _rate(self, weights: Format) -> float:
        if not self.quantizes_input(weights):
            return self.gpu.bf16_rate
        return self.gpu.fp8_rate * (2 if weights in (Format.MXFP4, Format.NVFP4) else 1)

    def _streaming(self, nbytes: float) -> float:
        return nbytes / (self.gpu.bytes_per_second * self.efficiencies.streaming)

    def _roofline(self, nbytes: float, arithmetic: float, count: int) -> float:
        """Loads and arithmetic overlap, but least well where they take equally long."""
        return count * self.efficiencies.kernel_us * 1e-6 + math.hypot(self._streaming(nbytes), arithmetic)
