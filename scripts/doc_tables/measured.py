"""The tables of measured times."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from doc_tables.markdown import (
    EARLIER,
    caption,
    commands,
    figure,
    hardware,
    paragraphs,
    peer_pair,
    peer_time,
    percent,
    table,
)
from shunter.results import RECORDED, Row

MODELS = {"qwen3-30b-fp8": "Qwen3-30B-A3B", "qwen3.5-35b-fp8": "Qwen3.5-35B-A3B"}
STEPS = {
    "decode-1": "Decode, batch 1",
    "decode-1-mtp": "The same with one draft token, per output token",
    "decode-16-at-65536": "Decode, batch 16, at 65,536 tokens",
    "decode-24": "Decode, batch 24",
    "decode-32": "Decode, batch 32",
    "decode-64": "Decode, batch 64",
    "decode-64-dp8": "Decode, batch 64",
    "prefill-6000": "Prefill of 6,000 tokens",
    "prefill-16000": "Prefill of 16,000 tokens",
    "prefill-30000": "Prefill of 30,000 tokens",
    "prefill-60000": "Prefill of 60,000 tokens",
    "decode-1-filtered": "Decode, batch 1, with top-k and top-p",
    "decode-64-filtered": "Decode, batch 64, with top-k and top-p",
    "decode-64-skewed": "Decode, batch 64, with skewed routing",
    "prefill-6000-skewed": "Prefill of 6,000 tokens, with skewed routing",
}
DECODES = ("decode-1", "decode-64")
USUAL = (*DECODES, "prefill-6000")
HTTP = "qwen3.5-35b-fp8/1000-in-2000-out"
EXPERTS = {
    "qwen3-235b-fp8/8x1": "Qwen3-235B in FP8, 8 × 1",
    "qwen3-235b-fp8/32x16": "Qwen3-235B in FP8, 32 × 16",
    "qwen3-235b-fp8/32x384": "Qwen3-235B in FP8, 32 × 384",
    "deepseek-v3-fp8/8x16": "DeepSeek-V3 in FP8, 8 × 16",
    "qwen3-235b-mxfp8/32x16": "Qwen3-235B in MXFP8, 32 × 16",
    "qwen3-235b-nvfp4/32x16": "Qwen3-235B in NVFP4, 32 × 16",
    "qwen3-235b-fp8/32x16-skewed": "Qwen3-235B in FP8, 32 × 16, skewed",
    "qwen3-235b-fp8/32x384-skewed": "Qwen3-235B in FP8, 32 × 384, skewed",
    "qwen3-235b-nvfp4/32x16-skewed": "Qwen3-235B in NVFP4, 32 × 16, skewed",
}
ATTENTION = {
    "gqa/decode-64x4096": "GQA, decode of 64 sequences of 4,096",
    "gqa/prefill-6000": "GQA, prefill of 6,000 tokens",
    "mla/decode-64x4096": "MLA, decode of 64 sequences of 4,096",
    "mla/prefill-4096": "MLA, prefill of 4,096 tokens",
}


def headline() -> str:
    rows = {step: [RECORDED[f"engine/{model}/{step}"] for model in MODELS] for step in USUAL}
    cells = [
        [
            STEPS[step] + ", context 1,024" * step.startswith("decode"),
            *(row["tokens_per_second"] for row in both),
        ]
        for step, both in rows.items()
    ]
    decode_sizes = ("qwen3-235b-fp8/8x1", "qwen3-235b-fp8/32x16", "deepseek-v3-fp8/8x16")
    pairs = [peer_pair(RECORDED[f"experts/{case}"], "DeepGEMM") for case in decode_sizes]
    ratios = [pair[0] / pair[1] for pair in pairs if pair]
    pytorch_us, exchange_us, _ = peer_pair(RECORDED["ep/8x128"], "PyTorch") or (None, None, None)
    return paragraphs(
        table(["", *MODELS.values()], cells),
        "H200s [differ in speed](docs/operators/performance.md#method). Over HTTP, Qwen3.5-35B-A3B gives "
        f"256 streams {figure(RECORDED[f'http/{HTTP}']['tokens_per_second'])} output tokens per second in "
        f"total. At decode sizes the expert kernels are {min(ratios):.2f} to {max(ratios):.2f} times as fast "
        "as DeepGEMM, in the last run that timed both.",
        "Eight ranks that share an H200 dispatch and combine 128 DeepSeek-V3 tokens each in "
        f"{figure(exchange_us)} µs, against {figure(pytorch_us)} for a PyTorch permutation, in the last "
        "run that timed both.",
    )


def _steps(models: dict[str, tuple[str, Sequence[str]]]) -> list[tuple[str, str, Row]]:
    """Lists the steps of each model, and labels only its first."""
    return [
        ("" if index else label, STEPS[step], RECORDED[f"engine/{prefix}/{step}"])
        for label, (prefix, steps) in models.items()
        for index, step in enumerate(steps)
    ]


def engine() -> str:
    drafting = ("decode-1", "decode-1-mtp", "decode-64", "prefill-6000")
    steps = _steps(
        {MODELS[model]: (model, cases) for model, cases in zip(MODELS, (USUAL, drafting), strict=True)}
    )
    cells = [
        [model, step, row["us"], row["tokens_per_second"], row["floor_us"], peer_time(row, "transformers")]
        for model, step, row in steps
    ]
    plain, drafted = (RECORDED[f"engine/qwen3.5-35b-fp8/{step}"] for step in drafting[:2])
    return paragraphs(
        table(["Model", "Case", "µs", "Tokens per second", "Floor, µs", "transformers, µs"], cells),
        caption([row for *_, row in steps]),
        f"A step with a draft takes {figure(drafted['step_us'])} µs, so drafting pays from an acceptance "
        f"rate of {percent(drafted['step_us'] / plain['us'] - 1)}.",
    )


def http() -> str:
    own, published = RECORDED[f"http/{HTTP}"], RECORDED[f"published/vllm/{HTTP}"]
    cells = [
        ["Shunter", own["tokens_per_second"], own["us"], own["floor_us"]],
        ["vLLM, as published", published["tokens_per_second"], 1e6 / published["tokens_per_second"], None],
    ]
    return paragraphs(
        table(["Server", "Output tokens per second", "µs per token", "Floor, µs"], cells),
        f"{caption([own])} The published figure is from {published['source']}, on an H200.",
    )


def sweeps() -> str:
    models: dict[str, dict[str, Row]] = {}
    for case, row in RECORDED.items():
        if found := re.fullmatch(r"engine/([^/]+)/decode-(\d+)-at-(\d+)", case):
            models.setdefault(found[1], {})[f"{found[2]} × {int(found[3]):,}"] = row

    def extreme(points: dict[str, Row], choose: Callable[..., str]) -> str:
        where = choose(points, key=lambda point: points[point]["share_of_floor"])
        return f"{percent(points[where]['share_of_floor'])}, at {where}"

    cells = [[f"`{model}`", extreme(points, min), extreme(points, max)] for model, points in models.items()]
    rows = [row for points in models.values() for row in points.values()]
    return paragraphs(table(["Preset", "Lowest", "Highest"], cells), caption(rows))


def _step_table(models: dict[str, tuple[str, Sequence[str]]]) -> str:
    steps = _steps(models)
    rows = [row | {"command": row.get("command", f"shunter bench suite {row['case']}")} for *_, row in steps]
    cells = [[model, step, row["us"], row["floor_us"]] for model, step, row in steps]
    return paragraphs(commands(rows), table(["Model", "Case", "Step, µs", "Floor, µs"], cells), caption(rows))


LARGER_MODELS = {
    "DeepSeek-V3 in FP8, 12 of 61 layers": ("deepseek-v3-fp8/12-layers", DECODES),
    "DeepSeek-V3 in FP8, 6 of 61 layers": ("deepseek-v3-fp8/6-layers", ("prefill-60000",)),
    "DeepSeek-V3.2 in FP8, 6 of 61 layers": (
        "deepseek-v3.2-fp8/6-layers",
        ("decode-16-at-65536", "prefill-60000"),
    ),
    "DeepSeek-V4 Flash, 16 of 43 layers": ("deepseek-v4-flash/16-layers", (*DECODES, "prefill-30000")),
    "Kimi-K2 in FP8, 6 of 61 layers": ("kimi-k2-fp8/6-layers", ("prefill-16000",)),
    "Kimi-K2.5 in INT4, 6 of 61 layers": ("kimi-k2.5-int4/6-layers", ("decode-24",)),
    "Qwen3-235B-A22B in NVFP4": ("qwen3-235b-nvfp4", ("decode-1", "decode-32", "prefill-6000")),
}
VARIANTS = {
    "Qwen3-30B-A3B in FP8": (
        "qwen3-30b-fp8",
        ("decode-1-filtered", "decode-64-filtered", "decode-64-skewed", "prefill-6000-skewed"),
    ),
    "Qwen3-30B-A3B in NVFP4": ("qwen3-30b-nvfp4", ("decode-1", "decode-64")),
}
SEVERAL_RANKS = {
    "Qwen3-30B-A3B, DP 8": ("qwen3-30b-fp8", ("decode-64-dp8",)),
    "Qwen3-235B-A22B, 45 of 94 layers, TP 4": ("qwen3-235b-fp8/45-layers/4x1", DECODES),
    "Qwen3-235B-A22B, 28 of 94 layers, DP 8": ("qwen3-235b-fp8/28-layers/1x8", DECODES),
}


def load() -> str:
    layouts = {"One rank": "", "8 DP ranks that share the GPU and its PCIe link": "-dp8"}
    rows = {label: RECORDED[f"load/qwen3-30b-bf16-12{suffix}"] for label, suffix in layouts.items()}
    cells = [
        [label, row["bytes"] / 1e9, row["us"] / 1e6, row["ready_us"] / 1e6] for label, row in rows.items()
    ]
    headings = ["Layout", "Files, GB", "Until the weights are on the GPU, s", "Until ready, s"]
    return paragraphs(table(headings, cells), caption(list(rows.values())))


def front() -> str:
    ways = {"From a server": "streams-4096", "Through a router": "routed-streams-4096"}
    rows = {label: RECORDED[f"front/{case}"] for label, case in ways.items()}
    fields = ("tokens_per_second", "cores", "front_processes", "tokens_per_read")
    cells = [[label, *(row[field] for field in fields)] for label, row in rows.items()]
    headings = ["4,096 streams", "Tokens per second", "Cores", "Front processes", "Tokens in a client's read"]
    return paragraphs(table(headings, cells), caption(list(rows.values())))


def portable_attention() -> str:
    cases = {
        "gqa/prefill-6000": "gqa/fallback-6000",
        "mla/prefill-4096": "mla/fallback-4096",
        "mla/decode-64x4096": "mla/decode-64x4096",
    }
    pairs = {
        ATTENTION[case]: [RECORDED[f"portable-attention/{name}"] for name in (case, fallback)]
        for case, fallback in cases.items()
    }
    cells = [[label, own["path"], own["us"], fallback["us"]] for label, (own, fallback) in pairs.items()]
    return paragraphs(
        table(["Attention", "Default path", "Its time, µs", "Portable kernels alone, µs"], cells),
        caption([row for pair in pairs.values() for row in pair]),
    )


def cpu() -> str:
    row = RECORDED["cpu/granite-1b-bf16/decode-1"]
    cells = [[hardware([row]), row["tokens_per_second"], percent(row["share_of_floor"])]]
    return table(["Hardware", "Tokens per second", "Share of the floor's speed"], cells)


def overlap(case: str) -> str:
    row = RECORDED[case]
    cells = [
        [
            step["batch"] if (is_plain := step["mode"] == "no overlap") else "",
            step["mode"].capitalize(),
            step["us"],
            step["delayed_us"],
            "" if is_plain else percent(step["share_hidden"]),
        ]
        for step in row["steps"]
    ]
    return paragraphs(
        table(["Requests per DP rank", "Overlap", "Step, µs", "Delayed, µs", "Hidden"], cells),
        f"{caption([row])} Each write is delayed by {figure(row['delay_us'])} µs.",
    )


def _beside_peers(heading: str, prefix: str, labels: dict[str, str], peers: Sequence[str]) -> str:
    rows = [RECORDED[f"{prefix}/{case}"] for case in labels]
    cells = [
        [label, row["us"], row.get("floor_us"), *(peer_time(row, peer) for peer in peers)]
        for label, row in zip(labels.values(), rows, strict=True)
    ]
    wins = [
        f"**{peer} is faster** for {label}, by {percent(pair[1] / pair[0] - 1)}."
        for label, row in zip(labels.values(), rows, strict=True)
        for peer in peers
        if (pair := peer_pair(row, peer)) and pair[0] < min(pair[1], row["us"])
    ]
    headings = [heading, "Shunter, µs", "Floor, µs", *(f"{peer}, µs" for peer in peers)]
    return paragraphs(table(headings, cells), " ".join([caption(rows), *wins]))


EXCHANGE = {"8x128": "128", "8x4096": "4,096", "8x128-shm": "128, with two ranks a node over shm"}


def exchange_calls() -> str:
    calls = ("dispatch_send", "dispatch_receive", "combine_send", "combine_receive")
    rows = {ranks: RECORDED[f"ep/halves-{ranks}"] for ranks in (16, 32, 64)}
    cells = [
        [ranks, *(row[f"{call}_us"] for call in calls), row["us"], RECORDED[f"ep/proxy-{ranks}"]["us"]]
        for ranks, row in rows.items()
    ]
    headings = ["Ranks", *(call.replace("_", " ").capitalize() for call in calls), "All kernels", "Proxy"]
    return paragraphs(table(headings, cells), caption(list(rows.values())))


def exchange_traffic() -> str:
    cases = [(ranks, 128, "Decode", f"ep/traffic-{ranks}") for ranks in (16, 32, 64)]
    cases += [(16, 4096, mode.capitalize(), f"ep/{mode}-traffic/16x4096") for mode in ("decode", "prefill")]
    keys = ("writes", "written_mb", "wire_buffers_mb", "error")
    cells = [[*shape, *(RECORDED[case][key] for key in keys)] for *shape, case in cases]
    return table(["Ranks", "Tokens", "Mode", "Writes", "Written, MB", "Wire buffers, MB", "Error"], cells)


def all_reduce() -> str:
    pairs = {n: [RECORDED[f"all-reduce/4x{n}x4096{norm}"] for norm in ("", "-norm")] for n in (16, 6000)}
    cells = [
        [tokens, plain["us"], fused["us"], plain.get("floor_us")] for tokens, (plain, fused) in pairs.items()
    ]
    headings = ["Tokens", "Sum, µs", "With residual and norm, µs", "The sum's floor, µs"]
    wide = RECORDED["all-reduce/8x64x4096-norm"]
    return paragraphs(
        table(headings, cells),
        f"With eight ranks, 64 tokens take {figure(wide['us'])} µs with the residual and the norm.",
        caption([wide, *(row for pair in pairs.values() for row in pair)]),
    )


def transfer() -> str:
    cases = {
        "tcp/write-256KiB": ("", "The bare loop"),
        "shm/paged-16KiB": (", 256 pages", "The bare loop"),
        "local/scatter-63": (", 64 bytes each", "63 writes through the engine"),
    }
    rows = [RECORDED[f"transfer/{case}"] for case in cases]
    cells = [
        [f"`{case}`{note}", row["us"], peer_time(row, ""), _peer_ratio(row), peer]
        for (case, (note, peer)), row in zip(cases.items(), rows, strict=True)
    ]
    headings = ["Case", "Engine, µs", "Peer, µs", "Peer over engine", "The peer"]
    return paragraphs(table(headings, cells), caption(rows))


def _peer_ratio(row: Row) -> str:
    pair = peer_pair(row, "")
    return f"{pair[0] / pair[1]:.2f}" if pair else ""


def transfer_sizes() -> str:
    sizes = {"64": 64} | {f"{kib} KiB": kib << 10 for kib in (1, 16, 64, 256)} | {"1 MiB": 1 << 20}
    rows, cells = [], []
    for label, nbytes in sizes.items():
        cells.append([label])
        for provider in ("tcp", "shm"):
            own, ucx = (
                RECORDED[f"transfer/{provider}/write-{nbytes}B"],
                RECORDED[f"ucx/{provider}/put-{nbytes}B"],
            )
            pair = peer_pair(own, "")
            bare = figure(nbytes / pair[0] / 1e3) + EARLIER * (not pair[2]) if pair else ""
            cells[-1] += [own["gb_s"], bare, ucx["gb_s"]]
            rows += [own, ucx]
    headings = ["Bytes", "tcp: engine", "bare loop", "UCX", "shm: engine", "bare loop", "UCX"]
    return paragraphs(table(headings, cells), caption(rows))


def handoff() -> str:
    cases = [
        ("Qwen3-30B-A3B", "qwen3-30b-fp8/6000/peer-memory"),
        ("", "qwen3-30b-fp8/6000/tcp"),
        ("", "qwen3-30b-fp8/6000/shm"),
        ("Qwen3.5-35B-A3B", "qwen3.5-35b-fp8/6000/shm"),
        ("DeepSeek-V3, `--layers 6`", "deepseek-v3-fp8/6-layers/6000/shm"),
    ]
    rows = [(label, RECORDED[f"handoff/{case}"]) for label, case in cases]
    cells = [
        [
            label,
            row["transport"],
            row["bytes"] / 1e6,
            row["prefill_ms"],
            percent(row["share_hidden"]),
            row["exposed_ms"],
        ]
        for label, row in rows
    ]
    headings = ["Model, in FP8", "Transport", "MB", "Prefill, ms", "Arrived during it", "Left exposed, ms"]
    return paragraphs(table(headings, cells), caption([row for _, row in rows]))


def rates() -> str:
    row = RECORDED["rates/h200"]
    headings = ["Recorded on an H200", "Memory, GB/s", "FP8 GEMM, TFLOP/s", "BF16 GEMM, TFLOP/s"]
    return table(headings, [["Peak rate", row["bandwidth_gb_s"], row["fp8_tflops"], row["bf16_tflops"]]])


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "engine": engine,
    "http": http,
    "sweeps": sweeps,
    "variants": partial(_step_table, VARIANTS),
    "larger-models": partial(_step_table, LARGER_MODELS),
    "load": load,
    "front": front,
    "portable-attention": portable_attention,
    "cpu": cpu,
    "several-ranks": partial(_step_table, SEVERAL_RANKS),
    "overlap-gpu": partial(overlap, "overlap/deepseek-v3-fp8"),
    "overlap-cpu": partial(overlap, "overlap/narrow-deepseek-v3-fp8"),
    "experts": partial(_beside_peers, "Experts × tokens each", "experts", EXPERTS, ("DeepGEMM", "PyTorch")),
    "attention": partial(_beside_peers, "Attention", "attention", ATTENTION, ("cuDNN",)),
    "rates": rates,
    "exchange": partial(_beside_peers, "Tokens per rank", "ep", EXCHANGE, ("PyTorch",)),
    "exchange-calls": exchange_calls,
    "exchange-traffic": exchange_traffic,
    "all-reduce": all_reduce,
    "transfer": transfer,
    "transfer-sizes": transfer_sizes,
    "handoff": handoff,
}
