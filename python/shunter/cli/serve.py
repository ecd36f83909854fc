"""`shunter serve`"""

import logging
import os
import socket
from dataclasses import replace
from enum import StrEnum
from ipaddress import ip_address
from typing import Annotated

import typer

from shunter._core import Error, InvalidInput, Role, usable_cores
from shunter.cli import model_flags as flags
from shunter.cli.engine_flags import MODEL_HELP, with_engine_flags
from shunter.cli.launch_line.command import NOTE
from shunter.cli.loading import abandon, load_model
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
from shunter.generation.launch import Launch, find_launch
from shunter.generation.options import EngineOptions
from shunter.generation.sampling import check_range
from shunter.observability.throughput import logging_throughput
from shunter.server.headless import run_headless
from shunter.server.process_count import default_process_count

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

log = logging.getLogger(__name__)


class RoleFlag(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


@with_engine_flags
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    *,
    _model: flags.ModelOption = None,
    _config: flags.ConfigFile = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    allowed_origins: AllowedOrigins = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="One or more names in the API. By default MODEL.")
    ] = None,
    shutdown_timeout: ShutdownTimeout = 30,
    max_stream_delay: Annotated[
        float, typer.Option(help="Seconds that a token may wait under load, to share a write with the next.")
    ] = 0.1,
    api_server_count: ApiServerCount = None,
    metrics_prefix: MetricsPrefix = "shunter",
    chat_template: flags.ChatTemplate = None,
    default_chat_template_kwargs: flags.TemplateKwargs = None,
    tool_call_parser: flags.ToolCallParser = "auto",
    reasoning_parser: flags.ReasoningParser = "auto",
    role: Annotated[
        RoleFlag | None,
        typer.Option(help="Do only this, behind `shunter route`. Without it, a server does both."),
    ] = None,
    cluster_secret: ClusterSecret = None,
    prefill_timeout_seconds: Annotated[
        float, typer.Option(help="A decoder fails a request whose KV cache has not come by then.")
    ] = Launch.prefill_timeout_seconds,
    nnodes: flags.Nnodes = None,
    node_rank: flags.NodeRank = None,
    master_addr: flags.MasterAddr = None,
    master_port: flags.MasterPort = None,
    headless: Annotated[
        bool, flags.node_flag("Checks that this is not node 0. No other serves HTTP.", "--headless")
    ] = False,
    engine: EngineOptions,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    # The imports are here so that the other commands do not wait for aiohttp.
    from shunter.api.registry import api_middlewares
    from shunter.http.app import allow_many_connections, listen
    from shunter.http.loading import refusing_while_loading
    from shunter.http.metrics import check_prefix
    from shunter.http.processes.supervisor import MAX_PROCESSES
    from shunter.server import serve as server

    if note := context.meta.get(NOTE):
        log.info(note)
    check_range("--port", port, 0, 65535)
    check_range("--max-stream-delay", max_stream_delay, 0, 1)
    check_range("--shutdown-timeout", shutdown_timeout, 0, 86400)
    name, *aliases = list(dict.fromkeys(filter(None, served_model_name or ()))) or [model]
    options = server.ServerOptions(
        served_model_name=name,
        model_aliases=aliases,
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
    chat = flags.read_chat_flags(
        chat_template, default_chat_template_kwargs, tool_call_parser, reasoning_parser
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
        loaded = load_model(model, engine, launch, chat)
        try:
            run_headless(loaded.engine, shutdown_timeout)
        except Error as error:
            abandon(error)
    else:
        check_range("--api-server-count", api_server_count, 1, MAX_PROCESSES)
        with (
            listen(host, port) as listener,
            refusing_while_loading(listener, api_middlewares(()), options.allowed_origins) as end_refusals,
        ):
            loaded = load_model(model, engine, launch, chat)
            ranks = loaded.info.tensor_parallel_size * loaded.info.data_parallel_size
            processes = api_server_count or default_process_count(
                launch.role, ranks, launch.nnodes, usable_cores()
            )
            try:
                with logging_throughput(loaded.engine.stats):
                    server.serve(loaded, listener, options, processes, end_refusals)
            except server.EngineFailed as error:
                abandon(error)
    loaded.engine.close()


def _is_loopback(host: str) -> bool:
    try:
        return all(ip_address(address[0]).is_loopback for *_, address in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {host!r}: {error}") from error
