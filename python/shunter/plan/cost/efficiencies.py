"""How near Shunter's kernels come to an H200's limits. plan/calibration.py fits these to the results file."""

import math
import statistics
from dataclasses import dataclass, fields
from typing import Self

from shunter.results import RECORDED

CASE = "planner/efficiencies"


@dataclass(frozen=True)
class Efficiencies:
    streaming: float  # The share of the memory bandwidth at which weights and caches are read.
    elementwise: float  # The same for norms and other kernels that only pass over activations.
    gemm: float  # The share of the GEMM rate that GEMMs reach.
    attention: float  # The share of the BF16 GEMM rate that attention reaches.
    kernel_us: float  # The time that each kernel adds, whatever its size.
    signal_us: float  # The same for a kernel of the exchange or the all-reduce, which signals other ranks.

    @classmethod
    def recorded(cls) -> Self:
        return cls(**{field.name: RECORDED[CASE][field.name] for field in fields(cls)})


def share_hidden_by_micro_batches() -> float:
    """The mean share of a link's delay that micro-batches were measured to hide, in whole percent."""
    steps = RECORDED["overlap/deepseek-v3-fp8"]["steps"]
    mean = statistics.fmean(step["share_hidden"] or 0 for step in steps if step["mode"] == "micro-batches")
    return min(max(math.floor(100 * mean) / 100, 0), 1)  # Noise can put a measured share outside this range.
