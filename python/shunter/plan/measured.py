"""The times in docs/operators/performance.md and docs/libraries/expert-exchange.md, each with the way to predict it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

from shunter.bench.floors import Sizes
from shunter.model_info.presets import ONE_RANK, PRESETS, Features, Format, Layout, first_layers
from shunter.plan.cost.efficiencies import Efficiencies
from shunter.plan.cost.hardware import H200, Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import COMBINE, DISPATCH, Routes
from shunter.plan.cost.step import Step, StepTimer
from shunter.plan.search.layouts import ranks_of
from shunter.plan.search.model import spelled_out
from shunter.plan.share import Share

Predictor = Callable[[Efficiencies], float]  # In seconds.


class Use(StrEnum):
    FITTED = "fitted"
    HELD_OUT = "held out"
    SHARED_GPU = "held out, shared GPU"  # Several ranks on one GPU, which no plan describes.


@dataclass(frozen=True)
class Case:
    name: str
    us: float
    use: Use
    predict: Predictor

    def error(self, table: Efficiencies) -> float:
        return self.predict(table) * 1e6 / self.us - 1


def _experts(preset: str, experts: int, tokens: int) -> Predictor:
    sizes = Sizes.of(PRESETS[preset])
    shape = sizes.format, sizes.hidden, sizes.expert_inner
    return lambda table: Kernels(H200, table).gated_mlp(*shape, experts * tokens, experts)


def _attention(preset: str, sequences: int, context: int, new_tokens: int) -> Predictor:
    sizes = replace(Sizes.of(PRESETS[preset]), full_layers=1)
    products = sequences * new_tokens * (context - (new_tokens - 1) / 2) * sizes.attention.products
    return lambda table: Kernels(H200, table).attend(sequences * context * sizes.kv_bytes_per_token, products)


def _halves(ranks: int) -> Predictor:
    routes = Routes(128, hidden=7168, experts=256, top_k=8, ranks=ranks, node_size=8, payload=Format.FP8)
    return lambda table: sum(routes.kernel_seconds(Kernels(H200, table), way) for way in (DISPATCH, COMBINE))


def _steps(preset: str, *steps: Step, layers: int = 512, layout: Layout = ONE_RANK) -> Predictor:
    """Ranks that share the GPU each get an equal part of its rates, and copy through its memory."""
    ranks, config = ranks_of(layout), spelled_out(first_layers(PRESETS[preset], layers))
    share = Share.of(config, layout, Features(num_speculative_tokens=steps[0].width - 1))
    part = replace(
        H200,
        bytes_per_second=H200.bytes_per_second / ranks,
        bf16_rate=H200.bf16_rate / ranks,
        fp8_rate=H200.fp8_rate / ranks,
        attention_rate=H200.attention_rate / ranks,
        nvlink_bytes_per_second=H200.bytes_per_second / ranks,
    )
    cluster = Cluster(part, ranks, "connectx-7")
    return lambda table: sum(map(StepTimer(share, cluster, Kernels(part, table)).seconds, steps))


SMALL, HYBRID, LARGE, LATENT = "qwen3-30b-fp8", "qwen3.5-35b-fp8", "qwen3-235b-fp8", "deepseek-v3-fp8"
ONE, MANY, PROMPT = Step(1, 1024), Step(64, 1024), Step(prompt_tokens=6000, prompt_context=3000)
EIGHT_EACH, LONE = Step(8, 1024), Step(1, 1024, load=1 / 8)
LONE_CHUNKS = [Step(prompt_tokens=2000, prompt_context=middle, load=1 / 8) for middle in (1000, 3000, 5000)]
TP4, DP8 = Layout(4, 1), Layout(1, 8)
FITTED, HELD_OUT, SHARED_GPU = Use

CASES = (
    Case("Experts of Qwen3-235B, 8 x 1", 39.0, FITTED, _experts(LARGE, 8, 1)),
    Case("Experts of Qwen3-235B, 32 x 16", 138, FITTED, _experts(LARGE, 32, 16)),
    Case("Experts of Qwen3-235B, 32 x 384", 436, FITTED, _experts(LARGE, 32, 384)),
    Case("Decode attention, 64 x 4,096", 126, FITTED, _attention(SMALL, 64, 4096, 1)),
    Case("Prefill attention, 6,000", 533, FITTED, _attention(SMALL, 1, 6000, 6000)),
    Case("Exchange kernels, 16 ranks", 62, FITTED, _halves(16)),
    Case("Qwen3-30B, decode 1", 1477, FITTED, _steps(SMALL, ONE)),
    Case("Qwen3-30B, decode 64", 10031, FITTED, _steps(SMALL, MANY)),
    Case("Qwen3-30B, prefill", 76397, FITTED, _steps(SMALL, PROMPT)),
    Case("Experts of DeepSeek-V3, 8 x 16", 85.4, HELD_OUT, _experts(LATENT, 8, 16)),
    Case("Latent attention, 64 x 4,096", 152, HELD_OUT, _attention(LATENT, 64, 4096, 1)),
    Case("Latent attention, prefill of 4,096", 4602, HELD_OUT, _attention(LATENT, 1, 4096, 4096)),
    Case("Exchange kernels, 32 ranks", 66, HELD_OUT, _halves(32)),
    Case("Exchange kernels, 64 ranks", 69, HELD_OUT, _halves(64)),
    Case("Qwen3.5-35B, decode 1", 1584, HELD_OUT, _steps(HYBRID, ONE)),
    Case("Qwen3.5-35B, decode 1 with a draft", 2315, HELD_OUT, _steps(HYBRID, replace(ONE, width=2))),
    Case("Qwen3.5-35B, decode 64", 11955, HELD_OUT, _steps(HYBRID, MANY)),
    Case("Qwen3.5-35B, prefill", 66171, HELD_OUT, _steps(HYBRID, PROMPT)),
    Case("DeepSeek-V3, 12 layers, decode 1", 2698, HELD_OUT, _steps(LATENT, ONE, layers=12)),
    Case("DeepSeek-V3, 12 layers, decode 64", 24564, HELD_OUT, _steps(LATENT, MANY, layers=12)),
    Case("DeepSeek-V3, 12 layers, prefill", 241815, HELD_OUT, _steps(LATENT, PROMPT, layers=12)),
    Case("Qwen3-30B, 1 x 8, decode 64", 13573, SHARED_GPU, _steps(SMALL, EIGHT_EACH, layout=DP8)),
    Case("Qwen3-235B, 4 x 1, decode 1", 5568, SHARED_GPU, _steps(LARGE, ONE, layers=45, layout=TP4)),
    Case("Qwen3-235B, 4 x 1, decode 64", 32223, SHARED_GPU, _steps(LARGE, MANY, layers=45, layout=TP4)),
    Case("Qwen3-235B, 4 x 1, prefill", 261805, SHARED_GPU, _steps(LARGE, PROMPT, layers=45, layout=TP4)),
    Case("Qwen3-235B, 1 x 8, decode 1", 9170, SHARED_GPU, _steps(LARGE, LONE, layers=28, layout=DP8)),
    Case("Qwen3-235B, 1 x 8, decode 64", 24972, SHARED_GPU, _steps(LARGE, EIGHT_EACH, layers=28, layout=DP8)),
    Case(
        "Qwen3-235B, 1 x 8, prefill", 511750, SHARED_GPU, _steps(LARGE, *LONE_CHUNKS, layers=28, layout=DP8)
    ),
)
