"""`shunter serve`"""

import logging
import os
import socket
import time
from dataclasses import replace
from enum import StrEnum
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from shunter._core import EngineInfo, Error, InvalidInput, Role, quick_exit, usable_cores
from shunter.checkpoint.overrides import parse_object
from shunter.cli.engine_flags import MODEL_HELP, with_engine_flags
from shunter.cli.launch_line.command import NOTE
from shunter.cli.report import report
from shunter.cli.server_flags import (
    AllowedOrigins,
    ApiKey,
    ApiServerCount,
    ClusterSecret,
    Host,
    MetricsPrefix,
    Port,
    ShutdownTimeout,
    read_api_keys,
    read_cluster_secret,
    read_origins,
)
from shunter.generation.chat import TOOL_CALL_PARSERS, ChatOptions
from shunter.generation.launch import Launch, find_launch
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.generation.sampling import check_range
from shunter.observability import process
from shunter.observability.throughput import logging_throughput
from shunter.server.headless import run_headless
from shunter.server.process_count import default_process_count

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

log = logging.getLogger(__name__)


class RoleFlag(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


def _node_flag(description: str, *names: str) -> object:
    return typer.Option(
        *names, help=description, rich_help_panel="Nodes, by default from the launcher's environment"
    )


def _chat_flag(description: str) -> object:
    return typer.Option(help=description, rich_help_panel="Chats")


@with_engine_flags
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    *,
    # LaunchCommand reads these two, and they are here for --help.
    _model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The same as MODEL.")] = None,
    _config: Annotated[
        Path | None, typer.Option("--config", help="A YAML file of flags. The command line overrules it.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    allowed_origins: AllowedOrigins = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name in the API. By default MODEL.")
    ] = None,
    shutdown_timeout: ShutdownTimeout = 30,
    max_stream_delay: Annotated[
        float, typer.Option(help="Seconds that a token may wait under load, to share a write with the next.")
    ] = 0.1,
    api_server_count: ApiServerCount = None,
    metrics_prefix: MetricsPrefix = "shunter",
    chat_template: Annotated[
        str | None, _chat_flag("A Jinja file or its text, in place of the checkpoint's.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None, _chat_flag('JSON that a request may overrule, as in {"enable_thinking": false}.')
    ] = None,
    tool_call_parser: Annotated[
        str, _chat_flag(f"How calls are spelt: {', '.join(TOOL_CALL_PARSERS)}.")
    ] = "auto",
    reasoning_parser: Annotated[str, _chat_flag("`none` leaves reasoning in the content.")] = "auto",
    role: Annotated[
        RoleFlag | None,
        typer.Option(help="Do only this, behind `shunter route`. Without it, a server does both."),
    ] = None,
    cluster_secret: ClusterSecret = None,
    prefill_timeout_seconds: Annotated[
        float, typer.Option(help="A decoder fails a request whose KV cache has not come by then.")
    ] = Launch.prefill_timeout_seconds,
    nnodes: Annotated[
        int | None, _node_flag("Processes that share the ranks. 1 ignores the launcher.")
    ] = None,
    node_rank: Annotated[int | None, _node_flag("This one's number. Node 0 takes the requests.")] = None,
    master_addr: Annotated[str | None, _node_flag("An address of node 0 that the others can reach.")] = None,
    master_port: Annotated[int | None, _node_flag("Where they meet: MASTER_PORT + 1, or 29501.")] = None,
    headless: Annotated[
        bool, _node_flag("Checks that this is not node 0. No other serves HTTP.", "--headless")
    ] = False,
    engine: EngineOptions,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    # The imports are here so that the other commands do not wait for aiohttp.
    from shunter.api.registry import api_middlewares
    from shunter.http.app import allow_many_connections, listen
    from shunter.http.loading import refusing_while_loading
    from shunter.http.metrics import check_prefix
    from shunter.http.supervisor import MAX_PROCESSES
    from shunter.server import serve as server

    if note := context.meta.get(NOTE):
        log.info(note)
    check_range("--port", port, 0, 65535)
    check_range("--max-stream-delay", max_stream_delay, 0, 1)
    check_range("--shutdown-timeout", shutdown_timeout, 0, 86400)
    options = server.ServerOptions(
        served_model_name=served_model_name or model,
        api_keys=read_api_keys(api_key),
        allowed_origins=read_origins(allowed_origins),
        cluster_secret=read_cluster_secret(cluster_secret),
        shutdown_timeout=shutdown_timeout,
        max_stream_delay=max_stream_delay,
        metrics_prefix=check_prefix(metrics_prefix),
    )
    if role and not options.cluster_secret and not _is_loopback(host):
        raise InvalidInput(
            f"on {host}, others could read and write this replica's KV cache:"
            " give it and its router a --cluster-secret"
        )
    if role and options.api_keys and not options.cluster_secret:
        raise InvalidInput(
            "an API key does not close a replica's routes for the router: add --cluster-secret"
        )
    chat = ChatOptions(
        chat_template=chat_template,
        default_chat_template_kwargs=parse_object(
            "--default-chat-template-kwargs", default_chat_template_kwargs
        ),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
    )
    allow_many_connections()
    launch = find_launch(
        os.environ,
        nnodes=nnodes,
        node_rank=node_rank,
        master_addr=master_addr,
        master_port=master_port,
        cluster_secret=options.cluster_secret,
    )
    launch = replace(launch, role=Role[role or "both"], prefill_timeout_seconds=prefill_timeout_seconds)
    if headless and launch.node_rank == 0:
        raise InvalidInput(
            "node 0 serves HTTP, so it cannot be --headless: add --node-rank or --data-parallel-start-rank"
        )
    if launch.node_rank != 0:
        loaded = _load(model, engine, launch, chat)
        try:
            run_headless(loaded.engine, shutdown_timeout)
        except Error as error:
            _abandon(error)
    else:
        check_range("--api-server-count", api_server_count, 1, MAX_PROCESSES)
        with (
            listen(host, port) as listener,
            refusing_while_loading(listener, api_middlewares(()), options.allowed_origins) as end_refusals,
        ):
            loaded = _load(model, engine, launch, chat)
            ranks = loaded.info.tensor_parallel_size * loaded.info.data_parallel_size
            processes = api_server_count or default_process_count(
                launch.role, ranks, launch.nnodes, usable_cores()
            )
            try:
                with logging_throughput(loaded.engine.stats):
                    server.serve(loaded, listener, options, processes, end_refusals)
            except server.EngineFailed as error:
                _abandon(error)
    loaded.engine.close()


def _is_loopback(host: str) -> bool:
    try:
        return all(ip_address(address[0]).is_loopback for *_, address in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {host!r}: {error}") from error


def _abandon(error: Error) -> NoReturn:
    report(error)
    process.stop()
    quick_exit(1)  # Freeing the memory of a GPU that has hung would hang too.


def _load(name: str, options: EngineOptions, launch: Launch, chat: ChatOptions) -> Model:
    start = time.monotonic()
    if launch.nnodes > 1:
        place = f"{launch.master_addr} port {launch.master_port}"
        log.info(
            f"Node {launch.node_rank} of {launch.nnodes}, meeting the others at {place}; node 0 serves HTTP"
        )
    model = Model(name, options, launch, chat)
    info = model.info
    if info.peer_memory:
        log.info(_layout(info))
    each = " a rank" if info.peer_memory else ""
    log.info(
        f"Loaded {info.weight_bytes / 2**30:.2f} GiB of weights{each} on {info.device_name} "
        f"in {time.monotonic() - start:.1f} s; {info.dtype}, context of {info.max_model_len:,} tokens, "
        f"KV cache of {info.kv_cache_tokens:,} in {info.kv_cache_dtype}"
    )
    if info.num_speculative_tokens:
        log.info(f"Drafts for each sequence and step: {info.num_speculative_tokens}")
    if info.role != Role.both:
        log.info(f"Role: {info.role.name}, for peers with {', '.join(info.handoff_settings)}")
    if model.chat.call_format:
        log.info(f"Tool calls are read as {model.chat.call_format}")
    if model.tokenizer is None:
        log.warning("There is no tokenizer.json: prompts must be token ids, and answers have no text")
    return model


def _layout(info: EngineInfo) -> str:
    parts = [f"Ranks: {info.tensor_parallel_size} tensor-parallel x {info.data_parallel_size} data-parallel"]
    if info.ranks_per_node > 1:
        parts.append(f"{info.ranks_per_node} at a time share memory through {info.peer_memory}")
    if info.transport:
        parts.append(f"the others are reached over {info.transport}")
    if info.dbo_decode_token_threshold:
        parts.append(f"two micro-batches from {info.dbo_decode_token_threshold} tokens a DP rank")
    if info.device == "cuda" and info.ranks_per_device > 1:
        parts.append(f"there are too few GPUs, so {info.ranks_per_device} ranks share each")
    return "; ".join(parts)
