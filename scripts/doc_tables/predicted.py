"""The tables of the planner's predictions, which change whenever it is refitted."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache

from doc_tables.markdown import figure, paragraphs, percent, table
from shunter._core import Role
from shunter.bench.ops.simulation import Simulation
from shunter.generation.speculation import SpeculativeConfig
from shunter.model_info.settings import Layout
from shunter.plan.calibration import CASES
from shunter.plan.cost.efficiencies import Efficiencies, share_hidden_by_micro_batches
from shunter.plan.cost.hardware import CONNECTX_7, EFA, H200, Cluster, Network
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import Direction
from shunter.plan.cost.step import Step, StepTimer
from shunter.plan.output.text import as_text
from shunter.plan.search.model import Model
from shunter.plan.search.planner import Plan, make_plan, smallest_server
from shunter.plan.search.scenario import Scenario, Settings
from shunter.plan.search.server import OperatingPoint
from shunter.plan.search.traffic import Goals, RequestClass, Traffic
from shunter.results import RECORDED

MEANINGS = {
    "streaming": "The share of the memory bandwidth at which weights and caches are read",
    "elementwise": "The same for norms and the like. It also absorbs what small GEMMs lose in a prefill.",
    "gemm": "The share of the [peak GEMM rate](performance.md#method) that GEMMs reach",
    "attention": "The share of the peak BF16 rate that attention reaches",
    "kernel_us": "The fixed time of a kernel, in µs",
    "signal_us": "The fixed time of a kernel that signals other ranks, in µs",
}
NETWORKS = {"EFA": EFA, "ConnectX-7": CONNECTX_7}
LARGE_MODELS = {
    "Qwen3-235B-A22B in FP8": "qwen3-235b-fp8",
    "Qwen3.5-397B-A17B in FP8": "qwen3.5-397b-fp8",
    "DeepSeek-V3": "deepseek-v3-fp8",
    "DeepSeek-V3.2": "deepseek-v3.2-fp8",
    "DeepSeek-V4 Flash": "deepseek-v4-flash",
    "DeepSeek-V4 Pro": "deepseek-v4-pro",
    "GLM-5.2 in FP8": "glm-5.2-fp8",
    "Kimi-K2": "kimi-k2-fp8",
    "Kimi-K2.5": "kimi-k2.5-int4",
}
_model = cache(Model.read)


def example() -> str:
    scenario = Scenario(
        _model("qwen3-235b-fp8"), Cluster.named("h200", 8), Traffic([RequestClass(2000, 500)])
    )
    _, layouts, _, best, *_ = as_text(make_plan(scenario)).split("\n\n")
    return f"```\n{layouts}\n\n{best}\n```"


def efficiencies() -> str:
    cells = [[f"`{name}`", value, MEANINGS[name]] for name, value in asdict(Efficiencies.recorded()).items()]
    return paragraphs(
        table(["Efficiency", "Value", "Meaning"], cells),
        f"Micro-batches hide at most {percent(share_hidden_by_micro_batches())} of a link's delay, which is "
        "the mean of the [measured shares](performance.md#overlap).",
    )


def errors() -> str:
    fitted = Efficiencies.recorded()
    cells = [
        [f"`{case.name}`", case.use, case.predict(fitted) * 1e6, f"{case.error(fitted):+z.0%}"]
        for case in CASES
    ]
    return table(["Case", "Use", "Predicted, µs", "Error"], cells)


def _pair(dispatch_us: float, combine_us: float) -> str:
    return f"{dispatch_us:,.0f} / {combine_us:,.0f}"


def _published(case: str) -> str:
    return _pair(*(RECORDED[f"published/{case}"][f"{direction}_us"] for direction in Direction))


def _own_exchange(network: Network, ranks: int, step: Step) -> str:
    shard = _model("deepseek-v3-fp8").info.shard(Layout(1, ranks))
    timer = StepTimer(shard, Cluster(H200, ranks, network.name), Kernels(H200))
    return _pair(*((time.busy + time.waiting) * 1e6 for time in timer.exchange(step)))


def decode_exchange() -> str:
    step = Step(128, 1024)
    cells = [["NVLink", "8", _published("pplx-garden/nvlink/8x128"), "", _own_exchange(EFA, 8, step)]]
    for label, network in NETWORKS.items():
        for ranks in (16, 32, 64):
            published = _published(f"pplx-garden/{network.name}/{ranks}x128")
            times = Simulation(ranks, network.name, network.nics).measure().values
            simulated = _pair(times["dispatch_us"], times["combine_us"])
            own = _own_exchange(network, ranks, step)
            cells.append([label * (ranks == 16), str(ranks), published, simulated, own])
    return table(
        ["Fabric", "Ranks", "pplx-garden, published", "Shunter, simulated", "Shunter, planned"], cells
    )


def prefill_exchange() -> str:
    step = Step(prompt_tokens=4096)
    cells = [
        [
            ranks,
            _published(f"pplx-garden/efa/{ranks}x4096"),
            _own_exchange(EFA, ranks, step),
            _published(f"deepep/connectx-7/{ranks}x4096"),
            _own_exchange(CONNECTX_7, ranks, step),
        ]
        for ranks in (16, 32, 64)
    ]
    headings = ["Ranks", "pplx-garden on EFA, published", "Shunter on EFA, predicted"]
    return table([*headings, "DeepEP on ConnectX-7, published", "Shunter on ConnectX-7, predicted"], cells)


def _point(plan: Plan, layout: Layout, role: Role) -> OperatingPoint:
    return next(option.points[role] for option in plan.options if option.server.layout == layout)


def rack() -> str:
    model, cluster = _model("qwen3-235b-mxfp8"), Cluster.named("gb200", 72)
    widths, cells = (8, 16, 32, 64), []
    for speed in (20, 50, 80, 100):
        plan = make_plan(Scenario(model, cluster, Traffic([RequestClass(6000, 1000)]), Goals(speed)))
        rates = [plan.tokens_per_second_per_gpu(_point(plan, Layout(1, n), Role.decode)) for n in widths]
        best = "None"
        if plan.best:
            point, count = plan.best.groups[-1]
            best = f"{count} of TP {point.layout.tensor_parallel_size}, DP {point.layout.data_parallel_size}"
        cells.append([speed, *rates, best])
    tp4, dp2 = (_point(plan, layout, Role.prefill) for layout in (Layout(4, 1), Layout(1, 2)))
    return paragraphs(
        table(
            ["`--min-decode-speed`", *(f"DP {n}" for n in widths), "The best deployment's decoders"], cells
        ),
        f"Perplexity prefills at TP 4, for which the planner predicts "
        f"{figure(plan.tokens_per_second_per_gpu(tp4))} input tokens per second per GPU and "
        f"{tp4.prefill_seconds:.2f} s a prompt. At DP 2 it predicts "
        f"{figure(plan.tokens_per_second_per_gpu(dp2))} and {dp2.prefill_seconds:.2f} s.",
    )


def vllm() -> str:
    def combined(settings: Settings) -> dict[int, OperatingPoint]:
        """One H200's operating points by batch, up to the largest that keeps the default speed."""
        model, traffic = _model("qwen3.5-35b-fp8", settings.features), Traffic([RequestClass(1000, 2000)])
        plan = make_plan(Scenario(model, Cluster.named("h200", 1), traffic, settings=settings))
        best = _point(plan, Layout(), Role.both)
        at_256 = replace(best, limits=replace(best.limits, sequences=256 + 1))
        points = [*plan.server_of(best).curve(at_256), best]
        return {
            one.limits.sequences - 1: one for one in points if one.limits.sequences <= best.limits.sequences
        }

    plain, lone = combined(Settings()), combined(Settings(speculation=SpeculativeConfig("mtp")))[1]
    rates = [f"{figure(plain[n].requests_per_second * 2000)} at a batch of {n}" for n in (256, max(plain))]
    published = [
        RECORDED[f"published/vllm/qwen3.5-35b-fp8/{case}"] for case in ("1000-in-2000-out", "one-stream-mtp")
    ]
    cells = [
        [
            "1,000 tokens in and 2,000 out",
            published[0]["tokens_per_second"],
            ", and ".join(rates),
        ],
        [
            "One stream with a draft token",
            f"About {figure(published[1]['tokens_per_second'])}",
            f"{figure(lone.decode_speed)}, with {percent(Settings.acceptance_rate)} of drafts accepted",
        ],
    ]
    return paragraphs(
        table(["Output tokens per second", "vLLM, published", "Shunter, predicted"], cells),
        f"The published figures are from {published[0]['source']}.",
    )


def least_gpus() -> str:
    def cell(preset: str, tokens: int) -> str:
        if tokens > _model(preset).info.max_positions:
            return "-"
        traffic = Traffic([RequestClass(tokens - 500, 500)])
        server = smallest_server(Scenario(_model(preset), Cluster.named("h200", 1), traffic))
        assert server is not None
        layout = server.layout
        return f"{layout.ranks} (TP {layout.tensor_parallel_size}, DP {layout.data_parallel_size})"

    rows = [
        [name, f"`{preset}`", f"{_model(preset).info.weight_bytes / 1e9:,.0f}"]
        + [cell(preset, tokens) for tokens in (4_000, 128_000)]
        for name, preset in LARGE_MODELS.items()
    ]
    return table(["Model", "Preset", "Weights, GB", "For 4,000 tokens", "For 128,000 tokens"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "plan-example": example,
    "plan-efficiencies": efficiencies,
    "plan-errors": errors,
    "plan-decode-exchange": decode_exchange,
    "plan-prefill-exchange": prefill_exchange,
    "plan-rack": rack,
    "plan-vllm": vllm,
    "least-gpus": least_gpus,
}
