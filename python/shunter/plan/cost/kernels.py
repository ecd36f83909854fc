"""The time of one kernel, from its bytes and its arithmetic."""

import math
from dataclasses import dataclass

from shunter.bench.floors import BF16_BYTES, BYTES_A_WEIGHT
from shunter.model_info.presets import Format
from shunter.plan.cost.efficiencies import MEASURED, Efficiencies
from shunter.plan.cost.hardware import Gpu

# On Blackwell, a weight-only GEMM of more rows than this first dequantises its weights to BF16.
MOST_SKINNY_ROWS = 64


@dataclass(frozen=True)
class Kernels:
    """Every time is in seconds."""

    gpu: Gpu
    table: Efficiencies = MEASURED
    weight_only: bool = False  # Whether the input of microscaled weights stays in BF16 on Blackwell too.

    def gemm(
        self, weights: Format, *, read: float, products: float, channels: float, count: int = 1
    ) -> float:
        """`count` GEMMs that between them read `read` weights, and take in and put out `channels` values."""
        nbytes = read * BYTES_A_WEIGHT[weights] + channels * BF16_BYTES
        seconds = self._bounded(nbytes, 2 * products / (self._rate(weights) * self.table.gemm), count)
        is_wide = weights != Format.BF16 and not self.quantizes_input(weights)
        if self.gpu.blackwell and is_wide and products > MOST_SKINNY_ROWS * read:
            seconds += self._bounded(2 * read * BF16_BYTES, 0, count)  # They are written and read again.
        return seconds

    def gated_mlp(self, weights: Format, hidden: int, inner: int, rows: float, experts: float = 1) -> float:
        """Gate, up and down for `rows` in all, which reach that many `experts`."""
        each = 3 * hidden * inner
        channels = 2 * rows * (hidden + inner)
        return self.gemm(weights, read=experts * each, products=rows * each, channels=channels, count=2)

    def attend(self, nbytes: float, products: float) -> float:
        return self._bounded(nbytes, 2 * products / (self.gpu.attention_rate * self.table.attention), 1)

    def rows(self, channels: float) -> float:
        """A norm or the like, which reads and writes `channels` values in all."""
        return self.table.kernel_us * 1e-6 + channels * BF16_BYTES / (
            self.gpu.bytes_per_second * self.table.rows
        )

    def stages(self, count: int, nbytes: float = 0) -> float:
        """Kernels that copy rows and signal other ranks."""
        return count * self.table.stage_us * 1e-6 + nbytes / (
            self.gpu.bytes_per_second * self.table.streaming
        )

    def quantizes_input(self, weights: Format) -> bool:
        """When there are many rows."""
        return weights == Format.FP8 or (
            self.gpu.blackwell and weights != Format.BF16 and not self.weight_only
        )

    def _rate(self, weights: Format) -> float:
        if not self.quantizes_input(weights):
            return self.gpu.bf16_rate
        return self.gpu.fp8_rate * (2 if weights in (Format.MXFP4, Format.NVFP4) else 1)

    def _bounded(self, nbytes: float, arithmetic: float, count: int) -> float:
        """Loads and arithmetic overlap, but least well where they take equally long."""
        memory = nbytes / (self.gpu.bytes_per_second * self.table.streaming)
        return count * self.table.kernel_us * 1e-6 + math.hypot(memory, arithmetic)
