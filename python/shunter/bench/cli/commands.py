"""The subcommands of `shunter bench`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from shunter import _core
from shunter.bench.cli import suite as named
from shunter.bench.cli.node_flags import MasterAddr, MasterPort, NodeCount, NodeRank
from shunter.bench.engine.handoff import Handoff
from shunter.bench.engine.overlap import Overlap
from shunter.bench.engine.planner import Planner
from shunter.bench.engine.prepare import time_preparation
from shunter.bench.engine.steps import EngineBench, runs_like_peer
from shunter.bench.ops.across_nodes import all_reduce_across_nodes, exchange_across_nodes
from shunter.bench.ops.exchange import Exchange, Figures, Measure
from shunter.bench.ops.kernels import AllReduce, Attention, Experts, Projection
from shunter.bench.ops.simulation import Simulation
from shunter.bench.ops.transfer import Writes
from shunter.bench.peers import beside_peers
from shunter.bench.plot_files import check_plot_file
from shunter.bench.report import Machine, Result, as_json, as_text
from shunter.bench.serve.command import serve
from shunter.bench.skew import MAX_SKEW
from shunter.bench.workloads import UNFILTERED, Decode, Prefill, Sampling, Workload
from shunter.checkpoint.locate import locate
from shunter.generation.launch import Launch, find_launch
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.generation.speculation import DEFAULT_NGRAMS
from shunter.model_info.configs import first_layers, read_config
from shunter.model_info.formats import Format
from shunter.model_info.presets import PRESETS
from shunter.model_info.settings import ONE_RANK, Features, Layout

app = typer.Typer(
    help="Check an op or a model, then time it beside its floor and its peer. Or put load on a server.",
    no_args_is_help=True,
)
app.command()(serve)

MAX_SIZE = 1 << 20


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def size(description: str, least: int = 1) -> object:
    return typer.Option(min=least, max=MAX_SIZE, help=description)


OnDevice = Annotated[Device, typer.Option(help="auto takes the GPU if there is one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a case.")]
Weights = Annotated[Format, typer.Option("--format", help="The format of the weights.")]
Peers = Annotated[bool, typer.Option("--peers", help="Also time other libraries doing the same work.")]
Skew = Annotated[
    float, typer.Option(min=0, max=MAX_SKEW, help="Favour some experts, by Zipf's law with this exponent.")
]


def report(cases: Iterable[tuple[str, Callable[[], named.Outcome]]], json_lines: bool) -> None:
    """A case that fails prints its cause and no time, and the others still run."""
    failed = False
    for name, measure in cases:
        try:
            result = measure()
            if isinstance(result, Result):
                typer.echo((as_json if json_lines else as_text)(name, result))
            else:
                typer.echo(result.as_json(name) if json_lines else result.as_text(name))
        except _core.Error as error:
            typer.echo(f"{name}: {error}", err=True)
            failed = True
    if failed:
        raise typer.Exit(1)


def launch_of(nnodes: int | None, rank: int | None, address: str | None, port: int | None) -> Launch:
    secret = os.environ.get("SHUNTER_CLUSTER_SECRET", "").strip() or None
    return find_launch(
        os.environ,
        nnodes=nnodes,
        node_rank=rank,
        master_addr=address,
        master_port=port,
        cluster_secret=secret,
    )


def report_on_node_0(name: str, measure: Callable[[], Figures], launch: Launch, json_lines: bool) -> None:
    if launch.node_rank == 0:
        report([(name, measure)], json_lines)
    else:
        measure()


@app.callback()
def give_each_stream_a_queue() -> None:
    # Ranks that share a GPU wait for each other's kernels, so their streams must not share a hardware queue.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@app.command()
def suite(
    pattern: Annotated[str, typer.Argument(help="Part of a case's name; * matches anything.")] = "",
    peers: Peers = False,
    json_lines: AsJson = False,
) -> None:
    """Run the named cases that this machine can."""
    cases = named.matching(pattern)
    if not cases:
        names = "".join(f"\n  {case.name}" for case in named.CASES)
        raise _core.InvalidInput(f"no case matches {pattern!r}. The cases are:{names}")
    runnable = [case for case in cases if case.device == "cpu" or not _core.cuda_obstacle()]
    if not runnable:
        raise _core.InvalidInput(f"every case that matches {pattern!r} needs a GPU: {_core.cuda_obstacle()}")
    if len(runnable) < len(cases):
        typer.echo(f"Leaving out {len(cases) - len(runnable)} GPU cases: {_core.cuda_obstacle()}", err=True)
    report(
        ((case.name, measure) for case, measure in named.plan(runnable, peers)),
        json_lines,
    )


@app.command()
def engine(
    model: Annotated[str, typer.Argument(help=f"A folder, a hub name, or one of {', '.join(PRESETS)}.")],
    batch: Annotated[list[int] | None, size("Requests that decode together; may repeat. Default: 1.")] = None,
    context: Annotated[
        list[int] | None, size("Tokens that each holds while it decodes; may repeat. Default: 1024.")
    ] = None,
    most_tokens: Annotated[
        int | None, typer.Option(min=1, help="Leave out batches that would hold more tokens in all.")
    ] = None,
    prefill: Annotated[list[int] | None, size("Also time a prompt of this many tokens; may repeat.")] = None,
    layers: Annotated[int | None, size("Keep only this many layers, with random weights.")] = None,
    dummy: Annotated[bool, typer.Option("--dummy", help="Use random weights, as a preset does.")] = False,
    tensor_parallel_size: Annotated[int, size("Ranks that split the heads.")] = 1,
    data_parallel_size: Annotated[int, size("Tensor-parallel groups, which share the batch.")] = 1,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, or fp8.")] = "auto",
    num_speculative_tokens: Annotated[
        int, size("Drafts a step. Decode is then timed for each token of a request.", 0)
    ] = 0,
    synthetic_acceptance_rate: Annotated[
        float | None, typer.Option(min=0, max=1, help="Accept each draft with this probability.")
    ] = None,
    ngram: Annotated[bool, typer.Option("--ngram", help="Draft n-grams, and not with an MTP layer.")] = False,
    temperature: Annotated[float, typer.Option(min=0, help="Decode samples at this temperature.")] = 1,
    top_k: Annotated[int, size("Decode samples from this many tokens, or all if 0.", 0)] = 0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Decode samples from this share of the mass.")
    ] = 1,
    skew: Skew = 0,
    peers: Peers = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw throughput against speed per request in this file.")
    ] = None,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
) -> None:
    """Time whole steps of a model, with scheduling and sampling."""
    if plot:
        check_plot_file(plot)
    if synthetic_acceptance_rate is not None and not num_speculative_tokens:
        raise _core.InvalidInput("--synthetic-acceptance-rate needs --num-speculative-tokens")
    if ngram and not num_speculative_tokens:
        raise _core.InvalidInput("--ngram needs --num-speculative-tokens")
    folder = None
    if model in PRESETS:
        config = PRESETS[model]
    else:
        random_weights = dummy or layers is not None
        source = locate(model, weights=not random_weights)
        config = read_config(source)
        folder = None if random_weights else source
    if layers is not None:
        config = first_layers(config, layers)
    contexts = context or [1024]
    sampling = Sampling(temperature, top_k, top_p)
    filtered = "-filtered" * (sampling != UNFILTERED)
    workloads: dict[str, Workload] = {
        f"decode-{count}" + f"-at-{held}" * (len(contexts) > 1) + filtered: Decode(
            count, held, sampling, skew
        )
        for held in contexts
        for count in batch or [1]
        if most_tokens is None or count * held <= most_tokens
    }
    workloads |= {f"prefill-{tokens}": Prefill(tokens, skew) for tokens in prefill or []}
    if not workloads:
        raise _core.InvalidInput(f"every batch would hold more than --most-tokens {most_tokens}")
    layout = Layout(tensor_parallel_size, data_parallel_size)
    features = Features(
        kv_cache_dtype,
        num_speculative_tokens,
        synthetic_acceptance_rate,
        *(DEFAULT_NGRAMS if ngram else (0, 0)),
    )
    if plot and not any(isinstance(work, Decode) for work in workloads.values()):
        raise _core.InvalidInput(f"--plot draws decode steps, but each is above --most-tokens {most_tokens}")
    if peers and not all(work.is_plain for work in workloads.values()):
        raise _core.InvalidInput("--peers runs transformers with no skew and no sampling options")
    if peers and not runs_like_peer(layout, features):
        raise _core.InvalidInput("--peers runs transformers on one rank, with no drafts and no FP8 cache")
    machine = Machine.measure(device)
    bench = EngineBench(machine, config, list(workloads.values()), folder, layout, features, peers)
    prefix = f"engine/{model}" + (f"/{layers}-layers" if layers else "")
    prefix += "" if layout == ONE_RANK else f"/{tensor_parallel_size}x{data_parallel_size}"
    suffix = "-skewed" * bool(skew) + "-fp8-kv" * features.fp8_cache
    suffix += ("-ngram" if ngram else "-mtp") * bool(num_speculative_tokens)
    decodes: dict[Decode, Result] = {}

    def measure(work: Workload) -> Result:
        result = bench.measure(work)
        if isinstance(work, Decode):
            decodes[Decode(work.batch, work.context)] = result
        return result

    cases = ((f"{prefix}/{name}{suffix}", partial(measure, work)) for name, work in workloads.items())
    try:
        report(cases, json_lines)
    finally:  # One failed point must not cost the others their plot.
        if plot and decodes:
            from shunter.bench.engine.steps_plot import draw

            draw(decodes, f"{prefix.removeprefix('engine/')}{suffix} on {machine.name}", plot)


@app.command()
def overlap(
    model: Annotated[str, typer.Argument(help="A preset with shared experts.")] = "deepseek-v3-fp8",
    batch: Annotated[list[int] | None, size("Requests of each DP rank; may repeat.", 2)] = None,
    delay_us: Annotated[int | None, size("Microseconds for which the link holds each write.")] = None,
    replicas: Annotated[int | None, size("Data-parallel ranks, each a node of its own.", 2)] = None,
    layers: Annotated[int | None, size("Layers, all with experts.")] = None,
    experts: Annotated[int | None, size("Experts on all ranks together.")] = None,
    shrink: Annotated[int | None, size("Divide the model's widths and its heads by this.")] = None,
    context: Annotated[int | None, size("Tokens in each prompt.")] = None,
    steps: Annotated[int | None, size("Steps to time.")] = None,
    rounds: Annotated[int | None, size("Times to run each mode. The fastest counts.")] = None,
    dtype: Annotated[str | None, typer.Option(help="bfloat16, or float32 on the CPU.")] = None,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
) -> None:
    """Show how much of a slow link's cost shared experts and micro-batches hide. Defaults suit the device."""
    machine = Machine.measure(device)
    usual = Overlap.usual(model, machine.device)
    case = replace(
        usual,
        batches=tuple(batch or usual.batches),
        delay_us=delay_us or usual.delay_us,
        dp_ranks=replicas or usual.dp_ranks,
        layers=layers or usual.layers,
        experts=experts or usual.experts,
        shrink=shrink or usual.shrink,
        context=context or usual.context,
        steps=steps or usual.steps,
        rounds=rounds or usual.rounds,
        dtype=dtype or usual.dtype,
    )
    report([(f"overlap/{model}", partial(case.measure, machine))], json_lines)


@app.command()
def planner(
    dp_ranks: Annotated[int, typer.Option(min=1, max=1024, help="DP ranks.")] = Planner.dp_ranks,
    requests: Annotated[
        int, typer.Option(min=1, max=4096, help="Requests that each runs.")
    ] = Planner.requests_each,
    arrivals: Annotated[int, size("New requests in each step.")] = Planner.arrivals,
    system_tokens: Annotated[int, size("Tokens of the cached system prompt.", 0)] = Planner.system_tokens,
    guided_share: Annotated[
        float, typer.Option(min=0, max=1, help="The share of requests with a schema.")
    ] = Planner.guided_share,
    vocabulary: Annotated[int, size("Tokens in a mask.")] = Planner.vocabulary,
    steps: Annotated[int, size("Steps to time.")] = Planner.steps,
    json_lines: AsJson = False,
) -> None:
    """Time the engine loop's own work for a step, with ranks that answer at once."""
    case = Planner(dp_ranks, requests, arrivals, system_tokens, guided_share, vocabulary, steps)
    report([(f"planner/{dp_ranks}x{requests}", partial(case.measure, Machine.measure("cpu")))], json_lines)


@app.command()
def handoff(
    model: Annotated[str, typer.Argument(help="A folder, a hub name or a preset. The weights are random.")],
    tokens: Annotated[int, size("Tokens in the prompt.", 2)] = Handoff.tokens,
    layers: Annotated[int | None, size("Keep only this many layers.")] = None,
    transport: Annotated[str, typer.Option(help="Such as peer-memory, tcp or efa.")] = Handoff.transport,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, or fp8.")] = "auto",
    rounds: Annotated[int, size("Prompts to time. The median counts.")] = Handoff.rounds,
    cpu_threads: Annotated[int, size("Threads of each CPU engine, or 0 for all cores.", 0)] = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw the timeline in this file.")] = None,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
) -> None:
    """Show how a prompt's KV cache travels to a decoder during its prefill, and what is left exposed."""
    config = PRESETS.get(model) or read_config(locate(model, weights=False))
    config = config if layers is None else first_layers(config, layers)
    name = f"handoff/{model}" + (f"/{layers}-layers" if layers else "") + f"/{tokens}/{transport}"
    if plot:
        check_plot_file(plot)
    result = Handoff(config, tokens, transport, kv_cache_dtype, rounds, device.value, cpu_threads).measure()
    typer.echo(result.as_json(name) if json_lines else result.as_text(name))
    if plot:
        from shunter.bench.engine.handoff_plot import draw

        draw(result, name, plot)


@app.command()
def prepare(
    model: Annotated[str, typer.Argument(help="A checkpoint with a chat template. No weight is read.")],
    tokens: Annotated[int, size("Tokens in the turn's prompt, with its tools.")] = 16_000,
    device: OnDevice = Device.AUTO,
) -> None:
    """Time what a front process does with an agent's turn before the engine has it, in CPU time."""
    loaded = Model(model, EngineOptions(device=device, load_format="dummy", max_model_len=2 * tokens + 8192))
    for name, microseconds in time_preparation(loaded, tokens).items():
        typer.echo(f"{name:<26}{microseconds:10,.1f} us")


@app.command()
def experts(
    experts: Annotated[int, size("Experts that get tokens.")] = 8,
    tokens: Annotated[int, size("Tokens for each, on average.")] = 1,
    hidden: Annotated[int, size("The model's width.")] = 2048,
    inner: Annotated[int, size("An expert's width.")] = 768,
    weights: Weights = Format.FP8,
    skew: Skew = 0,
    peers: Peers = False,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
) -> None:
    """Time the gate, up and down projections of grouped rows. The default sizes are Qwen3-30B-A3B's."""
    name = f"experts/{hidden}x{inner}-{weights}/{experts}x{tokens}" + "-skewed" * bool(skew)
    case = Experts(experts, tokens, hidden, inner, weights, skew)
    measure = partial(beside_peers, case) if peers else case.measure
    report([(name, partial(measure, Machine.measure(device)))], json_lines)


@app.command()
def attention(
    batch: Annotated[int, size("Sequences.")] = 1,
    context: Annotated[int, size("Tokens in each one's cache, the new ones included.")] = 1024,
    tokens: Annotated[int, size("New tokens in each: 1 is decode, and the whole context is prefill.")] = 1,
    heads: Annotated[int, size("Query heads.")] = 32,
    kv_heads: Annotated[int, size("Key and value heads.")] = 4,
    head_dim: Annotated[int, size("Channels in a head.")] = 128,
    peers: Peers = False,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
) -> None:
    """Time causal attention over a paged cache. The default sizes are Qwen3-30B-A3B's."""
    name = f"attention/{heads}-{kv_heads}x{head_dim}/{batch}x{tokens}-of-{context}"
    case = Attention(batch, context, tokens, heads, kv_heads, head_dim)
    measure = partial(beside_peers, case) if peers else case.measure
    report([(name, partial(measure, Machine.measure(device)))], json_lines)


@app.command()
def projection(
    rows: Annotated[int, size("Tokens.")] = 1,
    inputs: Annotated[int, size("The input's width.")] = 2048,
    outputs: Annotated[int, size("The output's width.")] = 5120,
    weights: Weights = Format.FP8,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
) -> None:
    """Time a dense projection. The default sizes are those of Qwen3-30B-A3B's queries, keys and values."""
    name = f"projection/{inputs}x{outputs}-{weights}/{rows}"
    case = Projection(rows, inputs, outputs, weights)
    report([(name, partial(case.measure, Machine.measure(device)))], json_lines)


@app.command()
def exchange(
    ranks: Annotated[int, size("They are spread over the GPUs, and over the nodes.")] = 8,
    tokens: Annotated[int, size("Tokens of each rank.")] = 128,
    measure: Annotated[
        Measure,
        typer.Option(help="A whole step, one rank's kernels, its proxy, or its writes, bytes and error."),
    ] = Measure.STEP,
    ranks_per_node: Annotated[
        int | None, size("Ranks that map each other's memory. Default: as many as can.")
    ] = None,
    transport: Annotated[
        str | None, typer.Option(help="Between the others. Default: local, or auto on several nodes.")
    ] = None,
    nics: Annotated[
        list[str] | None, typer.Option(help="On several nodes: as for serve; may repeat.")
    ] = None,
    prefill: Annotated[bool, typer.Option("--prefill/--decode", help="The exchange's mode.")] = False,
    hidden: Annotated[int, size("The model's width.")] = 7168,
    experts: Annotated[int, size("Experts on all ranks together.")] = 256,
    top_k: Annotated[int, size("Experts for each token.")] = 8,
    peers: Peers = False,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
    nnodes: NodeCount = None,
    node_rank: NodeRank = None,
    master_addr: MasterAddr = None,
    master_port: MasterPort = None,
) -> None:
    """Time dispatch in FP8 and combine in BF16. The default sizes are DeepSeek-V3's."""
    case = Exchange(
        ranks, tokens, measure, ranks_per_node or ranks, transport or "local", prefill, hidden, experts, top_k
    )
    name = f"ep/{'prefill' if prefill else 'decode'}-{measure}/{ranks}x{tokens}"
    launch = launch_of(nnodes, node_rank, master_addr, master_port)
    if peers and (launch.nnodes > 1 or (device != Device.CPU and _core.gpu_count() > 1)):
        raise _core.InvalidInput(
            "the peer runs on one GPU, so choose one with CUDA_VISIBLE_DEVICES, on one node"
        )
    if launch.nnodes > 1:
        options = EngineOptions(
            device=device,
            data_parallel_size=ranks,
            ranks_per_node=ranks_per_node,
            transport=transport or "auto",
            nics=nics,
        )
        report_on_node_0(name, partial(exchange_across_nodes, case, options, launch), launch, json_lines)
    elif nics:
        raise _core.InvalidInput("--nics is for several nodes. In one process, each rank takes its nearest")
    else:
        run = partial(beside_peers, case) if peers else case.measure
        report([(name, partial(run, Machine.measure(device)))], json_lines)


@app.command()
def all_reduce(
    ranks: Annotated[int, size("They are spread over the GPUs, and over the nodes.")] = 4,
    tokens: Annotated[int, size("Rows to sum.")] = 16,
    hidden: Annotated[int, size("The model's width.")] = 4096,
    norm: Annotated[bool, typer.Option("--norm", help="Also add the residual and normalise.")] = False,
    device: OnDevice = Device.AUTO,
    json_lines: AsJson = False,
    nnodes: NodeCount = None,
    node_rank: NodeRank = None,
    master_addr: MasterAddr = None,
    master_port: MasterPort = None,
) -> None:
    """Time an all-reduce in BF16."""
    name = f"all-reduce/{ranks}x{tokens}x{hidden}{'-norm' * norm}"
    case = AllReduce(ranks, tokens, hidden, norm)
    launch = launch_of(nnodes, node_rank, master_addr, master_port)
    if launch.nnodes > 1:
        options = EngineOptions(device=device, tensor_parallel_size=ranks, ranks_per_node=ranks)
        report_on_node_0(name, partial(all_reduce_across_nodes, case, options, launch), launch, json_lines)
    else:
        report([(name, partial(case.measure, Machine.measure(device)))], json_lines)


@app.command()
def transfer(
    provider: Annotated[str, typer.Option(help="Such as tcp, shm, verbs or efa.")] = "tcp",
    sizes: Annotated[
        list[int] | None,
        typer.Option(
            "--size", min=1, max=1 << 30, help="Bytes in a write or page; may repeat. Default: 64 B to 4 MiB."
        ),
    ] = None,
    pages: Annotated[int, size("Pages in a paged write. 0: plain writes, each with an immediate.", 0)] = 0,
    depth: Annotated[int, size("Writes or pages in flight.")] = 64,
    json_lines: AsJson = False,
) -> None:
    """Time writes between two engines in this process, on tcp and shm beside a bare libfabric loop."""
    kind = f"paged-{pages}x" if pages else "write-"
    report(
        (
            (f"transfer/{provider}/{kind}{nbytes}B", Writes(provider, nbytes, pages, depth).measure)
            for nbytes in sizes or [64, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20]
        ),
        json_lines,
    )


@app.command()
def simulate_exchange(
    ranks: Annotated[int, size("The ranks of all nodes together.")] = 16,
    tokens: Annotated[int, size("Tokens of each rank.")] = 128,
    fabric: Annotated[str, typer.Option(help="efa or connectx-7.")] = "efa",
    nics_per_rank: Annotated[
        int | None, size("They share a GPU's 400 Gb/s. Default: 2 on efa, as on a p5en, and otherwise 1.")
    ] = None,
    ranks_per_node: Annotated[int, size("Ranks that map each other's memory.")] = 8,
    prefill: Annotated[bool, typer.Option("--prefill/--decode", help="The exchange's mode.")] = False,
    hidden: Annotated[int, size("The model's width.")] = 7168,
    experts: Annotated[int, size("Experts on all ranks together.")] = 256,
    top_k: Annotated[int, size("Experts for each token.")] = 8,
    json_lines: AsJson = False,
) -> None:
    """Run the proxies' writes through a timing model of NICs. It needs no GPU and no NIC."""
    nics = nics_per_rank or (2 if fabric == "efa" else 1)
    case = Simulation(ranks, fabric, nics, tokens, ranks_per_node, prefill, hidden, experts, top_k)
    report(
        [(f"ep/{'prefill' if prefill else 'decode'}-simulated/{ranks}x{tokens}", case.measure)], json_lines
    )
