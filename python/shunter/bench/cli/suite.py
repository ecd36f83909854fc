"""The named cases whose times the results file holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import groupby
from operator import attrgetter

from shunter.bench.engine.conversations import Conversations, ConversationsResult
from shunter.bench.engine.front import FrontResult, FrontStreams
from shunter.bench.engine.http import Streams
from shunter.bench.engine.load import Load, LoadResult
from shunter.bench.engine.offload import DecodeWhileOffloading, OffloadResult, Restore
from shunter.bench.engine.overlap import Overlap, OverlapResult
from shunter.bench.engine.steps import EngineBench, runs_like_peer
from shunter.bench.ops.exchange import Exchange, Figures, Measure
from shunter.bench.ops.kernels import AllReduce, Attention, Experts, SparseAttention
from shunter.bench.ops.transfer import Scatter, TransferResult, Writes
from shunter.bench.peers import beside_peers
from shunter.bench.report import Machine, Result
from shunter.bench.workloads import QWEN_SAMPLING, Decode, Prefill, Workload
from shunter.generation.speculation import DEFAULT_NGRAMS
from shunter.model_info.configs import first_layers
from shunter.model_info.facts import Config
from shunter.model_info.formats import Format
from shunter.model_info.presets import PRESETS
from shunter.model_info.settings import NO_FEATURES, ONE_RANK, Features, Layout

Outcome = (
    Result
    | ConversationsResult
    | TransferResult
    | Figures
    | OverlapResult
    | LoadResult
    | FrontResult
    | OffloadResult
)
OpShape = Experts | Attention | SparseAttention | Writes | Scatter | Exchange | AllReduce


@dataclass(frozen=True)
class Case:
    name: str
    shape: (
        OpShape
        | Workload
        | Streams
        | Conversations
        | FrontStreams
        | Overlap
        | Load
        | Restore
        | DecodeWhileOffloading
    )
    preset: str = ""  # The model that a workload runs on.
    device: str = "cuda"
    layout: Layout = ONE_RANK
    features: Features = NO_FEATURES
    layers: int | None = None  # The preset is cut to this many.

    @property
    def config(self) -> Config:
        return (
            PRESETS[self.preset] if self.layers is None else first_layers(PRESETS[self.preset], self.layers)
        )


qwen3_235b_experts = partial(Experts, hidden=4096, inner=1536, format=Format.FP8)
deepseek_v3_experts = partial(Experts, hidden=7168, inner=2048, format=Format.FP8)
deepseek_v3_attention = partial(Attention, heads=128, kv_heads=1, head_dim=512, rotated=64)
deepseek_v32_attention = partial(SparseAttention, heads=128, chosen=2048)
deepseek_v4_attention = partial(SparseAttention, heads=64, chosen=512, window=128)
qwen3_30b_attention = partial(Attention, heads=32, kv_heads=4, head_dim=128)
QWEN3_30B_12_LAYERS = first_layers(PRESETS["qwen3-30b-bf16"], 12)

CASES = (
    Case("experts/qwen3-235b-fp8/8x1", qwen3_235b_experts(8, 1)),
    Case("experts/qwen3-235b-fp8/32x16", qwen3_235b_experts(32, 16)),
    Case("experts/qwen3-235b-fp8/32x384", qwen3_235b_experts(32, 384)),
    Case("experts/qwen3-235b-mxfp8/32x16", qwen3_235b_experts(32, 16, format=Format.MXFP8)),
    Case("experts/qwen3-235b-nvfp4/32x16", qwen3_235b_experts(32, 16, format=Format.NVFP4)),
    Case("experts/deepseek-v3-fp8/8x16", deepseek_v3_experts(8, 16)),
    Case("experts/qwen3-235b-fp8/32x16-skewed", qwen3_235b_experts(32, 16, skew=1)),
    Case("experts/qwen3-235b-fp8/32x384-skewed", qwen3_235b_experts(32, 384, skew=1)),
    Case("experts/qwen3-235b-nvfp4/32x16-skewed", qwen3_235b_experts(32, 16, format=Format.NVFP4, skew=1)),
    Case("attention/gqa/decode-64x4096", qwen3_30b_attention(64, 4096, 1)),
    Case("attention/gqa/prefill-6000", qwen3_30b_attention(1, 6000, 6000)),
    Case("attention/mla/decode-64x4096", deepseek_v3_attention(64, 4096, 1)),
    Case("attention/mla/prefill-4096", deepseek_v3_attention(1, 4096, 4096)),
    Case("attention/sparse-mla/decode-64x32768", deepseek_v32_attention(64, 32768, 1)),
    Case("attention/sparse-mla/decode-64x32768-fp8", deepseek_v32_attention(64, 32768, 1, fp8=True)),
    Case("attention/sparse-mla/prefill-4096-of-32768", deepseek_v32_attention(1, 32768, 4096)),
    Case("attention/sparse-mla/v4-decode-1", deepseek_v4_attention(1, 8192, 1)),
    Case("attention/sparse-mla/v4-prefill-4096", deepseek_v4_attention(1, 8192, 4096)),
    # Blackwell's attention, which Hopper can run too, and then what replaces cuDNN where that is missing.
    Case("portable-attention/gqa/prefill-6000", qwen3_30b_attention(1, 6000, 6000, backend="cudnn")),
    Case("portable-attention/mla/decode-64x4096", deepseek_v3_attention(64, 4096, 1, backend="cudnn")),
    Case("portable-attention/mla/prefill-4096", deepseek_v3_attention(1, 4096, 4096, backend="cudnn")),
    Case("portable-attention/sparse-mla/prefill-4096", deepseek_v32_attention(1, 32768, 4096, portable=True)),
    Case("portable-attention/gqa/fallback-6000", qwen3_30b_attention(1, 6000, 6000, backend="portable")),
    Case("portable-attention/mla/fallback-4096", deepseek_v3_attention(1, 4096, 4096, backend="portable")),
    Case("engine/qwen3-30b-fp8/decode-1", Decode(1, 1024), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/decode-64", Decode(64, 1024), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/prefill-6000", Prefill(6000), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/decode-1-filtered", Decode(1, 1024, QWEN_SAMPLING), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/decode-64-filtered", Decode(64, 1024, QWEN_SAMPLING), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/decode-64-skewed", Decode(64, 1024, skew=1), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/prefill-6000-skewed", Prefill(6000, skew=1), preset="qwen3-30b-fp8"),
    Case("engine/qwen3-30b-fp8/decode-64-dp8", Decode(64, 1024), preset="qwen3-30b-fp8", layout=Layout(1, 8)),
    Case("engine/qwen3-30b-nvfp4/decode-1", Decode(1, 1024), preset="qwen3-30b-nvfp4"),
    Case("engine/qwen3-30b-nvfp4/decode-64", Decode(64, 1024), preset="qwen3-30b-nvfp4"),
    Case("engine/kimi-k2-fp8/6-layers/prefill-16000", Prefill(16000), preset="kimi-k2-fp8", layers=6),
    *(
        Case(f"engine/deepseek-v3.2-fp8/6-layers/{name}", workload, preset="deepseek-v3.2-fp8", layers=6)
        for name, workload in (("decode-16-at-65536", Decode(16, 65536)), ("prefill-60000", Prefill(60000)))
    ),
    Case("engine/deepseek-v3-fp8/6-layers/prefill-60000", Prefill(60000), preset="deepseek-v3-fp8", layers=6),
    *(
        Case(f"engine/deepseek-v4-flash/16-layers/{name}", workload, preset="deepseek-v4-flash", layers=16)
        for name, workload in (
            ("decode-1", Decode(1, 1024)),
            ("decode-64", Decode(64, 1024)),
            ("prefill-30000", Prefill(30000)),
        )
    ),
    Case("engine/kimi-k2.5-int4/6-layers/decode-24", Decode(24, 1024), preset="kimi-k2.5-int4", layers=6),
    Case("engine/qwen3.5-35b-fp8/decode-1", Decode(1, 1024), preset="qwen3.5-35b-fp8"),
    Case("engine/qwen3.5-35b-fp8/decode-64", Decode(64, 1024), preset="qwen3.5-35b-fp8"),
    Case("engine/qwen3.5-35b-fp8/prefill-6000", Prefill(6000), preset="qwen3.5-35b-fp8"),
    Case(
        "engine/qwen3.5-35b-fp8/decode-1-mtp",
        Decode(1, 1024),
        preset="qwen3.5-35b-fp8",
        features=Features(num_speculative_tokens=1, synthetic_acceptance_rate=0.8),
    ),
    # Random tokens have no repeats, so without a rate these show what looking for drafts costs.
    *(
        Case(
            f"ngram/qwen3-30b-fp8/decode-{batch}-{name}",
            Decode(batch, 1024),
            preset="qwen3-30b-fp8",
            features=Features("auto", 4, rate, *DEFAULT_NGRAMS),
        )
        for name, rate in (("no-repeats", None), ("repeats", 0.8))
        for batch in (1, 64)
    ),
    Case("http/qwen3.5-35b-fp8/1000-in-2000-out", Streams(256, 1000, 2000), preset="qwen3.5-35b-fp8"),
    Case("kv-offload/qwen3-30b-fp8/restore-30000", Restore(30000), preset="qwen3-30b-fp8"),
    Case(
        "kv-offload/qwen3-30b-fp8/decode-64", DecodeWhileOffloading(64, 1024, 8192, 8), preset="qwen3-30b-fp8"
    ),
    *(
        Case(
            f"conversations/{preset}/12-layers/{'routed' if routed else 'one-server'}",
            Conversations(32, 4, first_len=6000, turn_len=384, answer_len=64, concurrency=6, routed=routed),
            preset=preset,
            layers=12,
        )
        for preset in ("qwen3-30b-fp8", "qwen3.5-35b-fp8")
        for routed in (False, True)
    ),
    Case("front/streams-4096", FrontStreams(4096, 1000)),
    Case("front/routed-streams-4096", FrontStreams(4096, 1000, routed=True)),
    # The planner reads this case. At larger batches the link's copies vary by more than the delay adds.
    Case("overlap/deepseek-v3-fp8", Overlap("deepseek-v3-fp8", batches=(8, 32), rounds=2)),
    Case("overlap/qwen3.5-397b-fp8", Overlap.usual("qwen3.5-397b-fp8", "cuda")),
    Case("overlap/narrow-deepseek-v3-fp8", Overlap.usual("deepseek-v3-fp8", "cpu"), device="cpu"),
    Case("load/qwen3-30b-bf16-12", Load(QWEN3_30B_12_LAYERS)),
    Case("load/qwen3-30b-bf16-12-dp8", Load(QWEN3_30B_12_LAYERS, Layout(1, 8))),
    Case("ep/8x128", Exchange(8, 128)),
    Case("ep/8x4096", Exchange(8, 4096, prefill=True)),
    Case("ep/8x128-shm", Exchange(8, 128, ranks_per_node=2, transport="shm")),
    *(
        Case(f"ep/{what}-{ranks}", Exchange(ranks, 128, what), device=device)
        for what, device in ((Measure.HALVES, "cuda"), (Measure.PROXY, "cuda"), (Measure.TRAFFIC, "cpu"))
        for ranks in (16, 32, 64)
    ),
    *(
        Case(f"all-reduce/4x{tokens}x4096{'-norm' * norm}", AllReduce(4, tokens, 4096, norm))
        for norm in (False, True)
        for tokens in (16, 6000)
    ),
    Case("all-reduce/8x64x4096-norm", AllReduce(8, 64, 4096, norm=True)),
    Case("cpu/granite-1b-bf16/decode-1", Decode(1, 128), preset="granite-1b-bf16", device="cpu"),
    Case("transfer/tcp/write-256KiB", Writes("tcp", 256 << 10, pages=0, depth=64), device="cpu"),
    Case("transfer/shm/paged-16KiB", Writes("shm", 16 << 10, pages=256, depth=64), device="cpu"),
    Case("transfer/local/scatter-63", Scatter("local", peers=63, nbytes=64), device="cpu"),
)


def matching(pattern: str) -> list[Case]:
    """A pattern is any part of a name, and may hold shell wildcards."""
    return [case for case in CASES if fnmatchcase(case.name, f"*{pattern}*")]


def has_peer(shape: Attention | Experts | Exchange) -> bool:
    if isinstance(shape, Exchange):  # A permutation within one GPU says nothing about a fabric.
        return shape.transport == "local"
    return not (shape.rotated if isinstance(shape, Attention) else shape.skew)


def plan(cases: list[Case], peers: bool) -> Iterator[tuple[Case, Callable[[], Outcome]]]:
    """Pairs each case with the call that measures it. Neighbours that run one preset alike share one load."""
    machine_of = cache(Machine.measure)
    load_of = attrgetter("device", "preset", "layers", "layout", "features")
    for (device, _, _, layout, features), neighbours in groupby(cases, load_of):
        group = list(neighbours)
        bench = None  # This frees the last group's model.
        workloads = [case.shape for case in group if isinstance(case.shape, Workload)]
        for case in group:
            if isinstance(case.shape, Writes | Scatter):
                yield case, case.shape.measure
                continue
            machine = machine_of(device)
            if isinstance(case.shape, Workload):
                if bench is None:
                    alike = runs_like_peer(layout, features)
                    bench = EngineBench(
                        machine, case.config, workloads, None, layout, features, peers and alike
                    )
                yield case, partial(bench.measure, case.shape)
            elif isinstance(case.shape, Streams | Conversations | Restore | DecodeWhileOffloading):
                bench = None  # These load an engine of their own, which needs the memory.
                yield case, partial(case.shape.measure, machine, case.config)
            elif peers and isinstance(case.shape, Attention | Experts | Exchange) and has_peer(case.shape):
                yield case, partial(beside_peers, case.shape, machine)
            else:
                yield case, partial(case.shape.measure, machine)
