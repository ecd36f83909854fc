"""How near Shunter's kernels come to an H200's limits. `python -m shunter.plan.calibration` refits them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Efficiencies:
    streaming: float  # Of the memory's bandwidth, for weights and caches.
    rows: float  # Of the same, for the kernels that only pass over activations.
    gemm: float  # Of the GEMM rate.
    attention: float  # Of the BF16 rate.
    kernel_us: float  # What each kernel adds, whatever its size.
    stage_us: float  # The same for a kernel of the exchange or the all-reduce, which signals other ranks.


MEASURED = Efficiencies(streaming=0.92, rows=0.334, gemm=0.854, attention=0.703, kernel_us=1.41, stage_us=7.2)
