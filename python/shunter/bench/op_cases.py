"""Single ops. src/bench checks and times them."""

from dataclasses import asdict, dataclass

from shunter import _core
from shunter.bench.report import Machine, Result
from shunter.bench.sizes import Work


@dataclass(frozen=True)
class Projection:
    rows: int
    inputs: int
    outputs: int
    fp8: bool

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_projection(machine.device, **asdict(self)), self.fp8)


@dataclass(frozen=True)
class Experts:
    experts: int
    tokens_each: int
    hidden: int
    inner: int
    fp8: bool

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_experts(machine.device, **asdict(self)), self.fp8)


@dataclass(frozen=True)
class Attention:
    sequences: int
    context: int
    new_tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    rotated: int = 0  # If not 0, the attention is latent, and `head_dim` is the latent's width.

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_attention(machine.device, **asdict(self)), fp8=False)


@dataclass(frozen=True)
class AllReduce:
    ranks: int
    tokens: int
    hidden: int
    norm: bool = False

    def measure(self, machine: Machine) -> Result:
        return result_of(machine, _core.measure_all_reduce(machine.device, **asdict(self)), fp8=False)


def result_of(machine: Machine, measured: _core.Measurement, fp8: bool) -> Result:
    flops = measured.flops
    work = Work(measured.bytes, fp8_flops=flops) if fp8 else Work(measured.bytes, bf16_flops=flops)
    return Result(machine, measured.seconds, work, measured.error)
