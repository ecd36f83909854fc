"""Predicts the cases in the results file, and fits the efficiencies to some of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cache

from shunter.model_info.configs import first_layers
from shunter.model_info.facts import ModelInfo
from shunter.model_info.formats import Format
from shunter.model_info.presets import PRESETS
from shunter.model_info.settings import ONE_RANK, Features, Layout
from shunter.plan.cost.efficiencies import Efficiencies
from shunter.plan.cost.hardware import H200, Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import Direction, Routing
from shunter.plan.cost.step import Step, StepTimer
from shunter.results import RECORDED

Predictor = Callable[[Efficiencies], float]  # It returns seconds.
# Every fit starts here, so that its result depends on the measured times alone.
FIRST_GUESS = Efficiencies(streaming=0.7, elementwise=0.5, gemm=0.7, attention=0.5, kernel_us=2, signal_us=5)


class Use(StrEnum):
    FITTED = "fitted"
    HELD_OUT = "held out"
    SHARED_GPU = "held out, shared GPU"  # Several ranks run on one GPU, which no plan describes.


@dataclass(frozen=True)
class Case:
    name: str  # The case in the results file.
    use: Use
    predict: Predictor

    @property
    def us(self) -> float:
        """With drafts, a row's `us` is the time of a token, and its `step_us` that of a step."""
        row = RECORDED[self.name]
        return float(row["step_us" if "step_us" in row else "us"])

    def error(self, efficiencies: Efficiencies) -> float:
        return self.predict(efficiencies) * 1e6 / self.us - 1


def fit(cases: Sequence[Case]) -> Efficiencies:
    """Minimises the squares of the errors' logarithms, by ever smaller moves of one value at a time."""

    def loss(values: Efficiencies) -> float:
        return sum(math.log1p(case.error(values)) ** 2 for case in cases if case.use is Use.FITTED)

    best, stride = FIRST_GUESS, 0.2
    while stride > 1e-4:
        moves = [
            replace(best, **{name: value * math.exp(sign * stride)})
            for name, value in asdict(best).items()
            for sign in (1, -1)
        ]
        nearest = min(best, *moves, key=loss)
        best, stride = nearest, stride / 2 if nearest is best else stride
    return Efficiencies(**{name: float(f"{value:.3g}") for name, value in asdict(best).items()})


@cache
def _model(preset: str, layers: int | None = None, layout: Layout = ONE_RANK, drafts: int = 0) -> ModelInfo:
    config = first_layers(PRESETS[preset], layers) if layers else PRESETS[preset]
    return ModelInfo.of(config, Features(num_speculative_tokens=drafts)).shard(layout)


def _experts(preset: str, experts: int, tokens: int) -> Predictor:
    def predict(efficiencies: Efficiencies) -> float:
        gate = _model(preset).layers[-1].mlp.experts[0]
        return Kernels(H200, efficiencies).gated_mlp(gate, experts * tokens, experts)

    return predict


def _attention(preset: str, sequences: int, context: int, new_tokens: int) -> Predictor:
    def predict(efficiencies: Efficiencies) -> float:
        block = _model(preset).layers[-1].attention
        pairs = sequences * new_tokens * (context - (new_tokens - 1) / 2)
        kernels, nbytes = Kernels(H200, efficiencies), sequences * context * block.kv_bytes_per_token
        if new_tokens == 1:
            return kernels.attention(nbytes, pairs * block.macs_per_pair)
        # The benchmark's MLA expands with BF16 weights.
        expansion = sum(
            kernels.expansion(replace(one, format=Format.BF16), context) for one in block.per_head
        )
        return expansion + kernels.attention(nbytes, pairs * block.expanded_macs_per_pair)

    return predict


def _exchange_kernels(ranks: int) -> Predictor:
    routing = Routing(128, hidden=7168, experts=256, top_k=8, ranks=ranks, node_size=8, payload=Format.FP8)
    return lambda values: sum(routing.kernel_seconds(Kernels(H200, values), one) for one in Direction)


def _steps(preset: str, *steps: Step, layers: int | None = None, layout: Layout = ONE_RANK) -> Predictor:
    """Ranks that share the GPU each get an equal part of its rates, and copy through its memory."""
    ranks = layout.ranks
    part = replace(
        H200,
        bytes_per_second=H200.bytes_per_second / ranks,
        bf16_rate=H200.bf16_rate / ranks,
        fp8_rate=H200.fp8_rate / ranks,
        attention_rate=H200.attention_rate / ranks,
        nvlink_bytes_per_second=H200.bytes_per_second / ranks,
    )

    def predict(efficiencies: Efficiencies) -> float:
        shard = _model(preset, layers, layout, steps[0].width - 1)
        timer = StepTimer(shard, Cluster(part, ranks, "connectx-7"), Kernels(part, efficiencies))
        return sum(map(timer.seconds, steps))

    return predict


SMALL, HYBRID, LARGE, MLA = "qwen3-30b-fp8", "qwen3.5-35b-fp8", "qwen3-235b-fp8", "deepseek-v3-fp8"
TP4, DP8 = Layout(4, 1), Layout(1, 8)
FITTED, HELD_OUT, SHARED_GPU = Use
DECODES = {"decode-1": [Step(1, 1024)], "decode-64": [Step(64, 1024)]}
STEPS = DECODES | {"prefill-6000": [Step(prompt_tokens=6000, prompt_context=3000)]}
TWO_CHUNKS = [Step(prompt_tokens=8000, prompt_context=mean) for mean in (4000, 12000)]
# At DP 8, one request keeps one DP rank of the eight busy.
DP8_STEPS = {"decode-1": [Step(1, 1024, load=1 / 8)], "decode-64": [Step(8, 1024)]}


def _engine_cases(preset: str, use: Use, layers: int | None = None, layout: Layout = ONE_RANK) -> list[Case]:
    """The names are those that `shunter bench engine` gives. Models cut to `layers` only decode."""
    prefix = f"engine/{preset}" + (f"/{layers}-layers" if layers else "")
    prefix += "" if layout == ONE_RANK else f"/{layout.tensor_parallel_size}x{layout.data_parallel_size}"
    return [
        Case(f"{prefix}/{name}", use, _steps(preset, *steps, layers=layers, layout=layout))
        for name, steps in (DP8_STEPS if layout == DP8 else DECODES if layers else STEPS).items()
    ]


CASES = (
    Case(f"experts/{LARGE}/8x1", FITTED, _experts(LARGE, 8, 1)),
    Case(f"experts/{LARGE}/32x16", FITTED, _experts(LARGE, 32, 16)),
    Case(f"experts/{LARGE}/32x384", FITTED, _experts(LARGE, 32, 384)),
    Case("attention/gqa/decode-64x4096", FITTED, _attention(SMALL, 64, 4096, 1)),
    Case("attention/gqa/prefill-6000", FITTED, _attention(SMALL, 1, 6000, 6000)),
    Case("ep/halves-16", FITTED, _exchange_kernels(16)),
    *_engine_cases(SMALL, FITTED),
    Case(f"experts/{MLA}/8x16", HELD_OUT, _experts(MLA, 8, 16)),
    Case("attention/mla/decode-64x4096", HELD_OUT, _attention(MLA, 64, 4096, 1)),
    Case("attention/mla/prefill-4096", HELD_OUT, _attention(MLA, 1, 4096, 4096)),
    Case("ep/halves-32", HELD_OUT, _exchange_kernels(32)),
    Case("ep/halves-64", HELD_OUT, _exchange_kernels(64)),
    *_engine_cases(HYBRID, HELD_OUT),
    Case(f"engine/{HYBRID}/decode-1-mtp", HELD_OUT, _steps(HYBRID, Step(1, 1024, width=2))),
    *_engine_cases(MLA, HELD_OUT, layers=12),
    Case("engine/kimi-k2-fp8/6-layers/prefill-16000", HELD_OUT, _steps("kimi-k2-fp8", *TWO_CHUNKS, layers=6)),
    Case(f"engine/{SMALL}/decode-64-dp8", SHARED_GPU, _steps(SMALL, *DP8_STEPS["decode-64"], layout=DP8)),
    *_engine_cases(LARGE, SHARED_GPU, layers=45, layout=TP4),
    *_engine_cases(LARGE, SHARED_GPU, layers=28, layout=DP8),
)
