"""The engine loop's own work for a step of many DP ranks. src/bench/planner.cpp runs and times it."""

from dataclasses import asdict, dataclass

from shunter import _core
from shunter.bench.ops.exchange import Figures
from shunter.bench.report import Machine


@dataclass(frozen=True)
class Planner:
    """The defaults are a 64-GPU server under agent traffic, with Qwen3's vocabulary."""

    dp_ranks: int = 64
    requests_each: int = 256
    arrivals: int = 30
    system_tokens: int = 16_000
    guided_share: float = 0.1
    vocabulary: int = 151_936
    steps: int = 200

    def measure(self, machine: Machine) -> Figures:
        figures = _core.measure_planner(_core.PlannerCase(**asdict(self)))
        return Figures(
            machine.name,
            {
                "engine_loop_ms": figures.loop_seconds * 1e3,
                "link_threads_ms": figures.link_seconds * 1e3,
                "tokens": figures.tokens,
                "masks": figures.masks,
                "cached_percent": figures.cached_share * 100,
            },
        )
