"""`shunter run-batch`"""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from shunter._core import Error, InvalidInput
from shunter.cli import model_flags as flags
from shunter.cli.engine_flags import MODEL_HELP, with_engine_flags
from shunter.cli.launch_line.command import NOTE
from shunter.cli.loading import abandon, load_model
from shunter.cli.progress import LOG_SECONDS
from shunter.cli.server_flags import ClusterSecret, read_cluster_secret
from shunter.generation.launch import find_launch
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.server.headless import run_headless

LEAST_INFLIGHT = 1024

log = logging.getLogger(__name__)


@with_engine_flags
def run_batch(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    *,
    input_file: Annotated[str, typer.Option("--input-file", "-i", help="A request on each line.")],
    output_file: Annotated[str, typer.Option("--output-file", "-o", help="Gets a result on each line.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the answers in the output, and run only the other lines.")
    ] = False,
    max_inflight: Annotated[
        int | None,
        typer.Option(min=1, help="Requests in memory at once. By default enough to fill each step."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The names that requests may ask for. By default MODEL.")
    ] = None,
    _model: flags.ModelOption = None,
    _config: flags.ConfigFile = None,
    # vLLM stages only URLs and pipes there.
    _output_tmp_dir: Annotated[str | None, typer.Option("--output-tmp-dir", hidden=True)] = None,
    enable_metrics: Annotated[bool, typer.Option("--enable-metrics", hidden=True)] = False,
    chat_template: flags.ChatTemplate = None,
    default_chat_template_kwargs: flags.TemplateKwargs = None,
    tool_call_parser: flags.ToolCallParser = "auto",
    reasoning_parser: flags.ReasoningParser = "auto",
    cluster_secret: ClusterSecret = None,
    nnodes: flags.Nnodes = None,
    node_rank: flags.NodeRank = None,
    master_addr: flags.MasterAddr = None,
    master_port: flags.MasterPort = None,
    engine: EngineOptions,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    if note := context.meta.get(NOTE):
        log.info(note)
    if enable_metrics:
        raise InvalidInput(
            "run-batch serves no metrics, so drop --enable-metrics; its log has the throughput"
        )
    chat = flags.read_chat_flags(
        chat_template, default_chat_template_kwargs, tool_call_parser, reasoning_parser
    )
    launch = find_launch(
        os.environ,
        nnodes=nnodes,
        node_rank=node_rank,
        master_addr=master_addr,
        master_port=master_port,
        cluster_secret=read_cluster_secret(cluster_secret),
    )
    if launch.node_rank != 0:
        loaded = load_model(model, engine, launch, chat)
        try:
            run_headless(loaded.engine, 0)
        except Error as error:
            abandon(error)
        loaded.engine.close()
        return
    source, target = _local_path(input_file), _local_path(output_file)
    if target.is_file() and target.samefile(source):
        raise InvalidInput(f"{target} is the input, so it cannot be the output")
    names = served_model_name or [model]
    _answer(
        source, target, lambda: load_model(model, engine, launch, chat), names, max_inflight, resume=resume
    )


def _local_path(given: str) -> Path:
    if given.startswith(("http://", "https://")):
        raise InvalidInput("run-batch takes files and pipes, not URLs: pipe them through curl")
    return Path(given)


def _answer(
    source: Path,
    target: Path,
    load: Callable[[], Model],
    names: list[str],
    max_inflight: int | None,
    *,
    resume: bool,
) -> None:
    """Both files are opened before the model loads, and the output is cleared only after."""
    # The imports are here so that the other commands do not wait for aiohttp.
    from shunter.batch.input_file import read_lines
    from shunter.batch.output_file import OutputFile
    from shunter.batch.run import BatchRun
    from shunter.http.body_budget import max_body_bytes
    from shunter.observability.throughput import logging_throughput

    with source.open("rb") as requests, closing(OutputFile(target)) as output:
        if resume:
            output.resume()
        model = load()
        if not resume:
            output.clear()
        logged = time.monotonic()

        def on_progress() -> None:
            nonlocal logged
            if time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                size = source.stat().st_size if requests.seekable() else 0
                log.info(
                    output.summary()
                    + (f"; {requests.tell() / size:.0%} of the input is read" if size else "")
                )

        for number in (signal.SIGINT, signal.SIGTERM):  # Either stops the other nodes, and says how to go on.
            signal.signal(number, signal.default_int_handler)
        info = model.info
        longest_line = max_body_bytes(info.max_model_len)
        inflight = max_inflight or max(2 * info.max_num_seqs * info.data_parallel_size, LEAST_INFLIGHT)
        try:
            with (
                logging_throughput(model.engine.stats),
                closing(read_lines(requests, longest_line)) as lines,
            ):
                BatchRun(model, names, output, inflight).run(lines, on_progress)
        except BaseException as error:
            log.warning(f"Stopped with {output.summary()}. Those are in {target}: --resume runs the rest")
            if isinstance(error, Error):
                abandon(error)
            raise
        model.engine.close()
        try:
            output.sort()
        except OSError as error:  # The rows are all there, and each has its custom_id.
            log.warning(f"The rows stay in the order in which they finished, as sorting them failed: {error}")
    log.info(f"Wrote {target}: {output.summary()}")
    if output.first_error and not (output.answered or output.kept):
        raise Error(f"every line failed, {output.first_error}")
