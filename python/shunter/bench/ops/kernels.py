"""Single ops. src/bench checks and times them."""

import random
from dataclasses import asdict, dataclass

from shunter import _core
from shunter.bench.floors import Work
from shunter.bench.ops.placement import result_of_ranks
from shunter.bench.report import Machine, Result
from shunter.bench.skew import zipf_counts
from shunter.model_info.formats import Format


@dataclass(frozen=True)
class Projection:
    rows: int
    inputs: int
    outputs: int
    format: Format

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_gemm(machine.device, **asdict(self)), self.format)


@dataclass(frozen=True)
class Experts:
    experts: int
    tokens_each: int
    hidden: int
    inner: int
    format: Format
    skew: float = 0  # If this is not 0, `tokens_each` is the mean.

    def rows(self) -> list[int]:
        """Every expert gets a row, and the busy ones lie scattered among the rest."""
        extra = zipf_counts(self.experts * (self.tokens_each - 1), self.experts, self.skew)
        return [1 + count for count in random.Random(0).sample(extra, self.experts)]

    def measure(self, machine: Machine) -> Result:
        rows = self.rows()
        fewest = min(rows)
        extra = [count - fewest for count in rows]
        measured = _core.measure_experts(
            machine.device, self.experts, fewest, self.hidden, self.inner, self.format, extra
        )
        return result_of(machine, measured, self.format)


@dataclass(frozen=True)
class Attention:
    sequences: int
    context: int
    new_tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    rotated: int = 0  # If this is not 0, the attention is MLA, and `head_dim` is the latent's width.
    backend: str = ""  # As SHUNTER_ATTENTION, which decides if this is empty.

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_attention(machine.device, **asdict(self)))


@dataclass(frozen=True)
class SparseAttention:
    """Each of a sequence's new tokens attends to `chosen` of its `rows`, picked at random."""

    sequences: int
    rows: int
    new_tokens: int
    heads: int
    chosen: int
    window: int = 0  # DeepSeek-V4's further rows. 0 means MLA, with rope keys.
    fp8: bool = False
    portable: bool = False

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_sparse_attention(machine.device, **asdict(self)))


@dataclass(frozen=True)
class AllReduce:
    ranks: int
    tokens: int
    hidden: int
    norm: bool = False

    def measure(self, machine: Machine) -> Result:
        return result_of_ranks(machine, self.ranks, _core.measure_all_reduce(machine.device, **asdict(self)))


def result_of(machine: Machine, measured: _core.Measurement, weights: Format = Format.BF16) -> Result:
    work = Work.of(weights, measured.bytes, measured.flops)
    return Result(machine, measured.seconds, work, measured.error, path=measured.path)
