"""`shunter route`"""

from pathlib import Path
from typing import Annotated

import typer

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
from shunter.generation.sampling import check_range
from shunter.router.options import RouterOptions

DEFAULTS = RouterOptions()


def _url_flag(noun: str) -> object:
    description = f"A {noun}; may repeat. dns+http://NAME:PORT is every address of NAME."
    return typer.Option(metavar="URL", help=description)


def route(
    *,
    prefill: Annotated[list[str] | None, _url_flag("prefiller")] = None,
    decode: Annotated[list[str] | None, _url_flag("decoder")] = None,
    replicas_file: Annotated[
        Path | None, typer.Option(help='JSON with lists of URLs under "prefill" and "decode". It is reread.')
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    allowed_origins: AllowedOrigins = None,
    cluster_secret: ClusterSecret = None,
    api_server_count: ApiServerCount = None,
    metrics_prefix: MetricsPrefix = DEFAULTS.metrics_prefix,
    shutdown_timeout: ShutdownTimeout = DEFAULTS.shutdown_timeout,
    health_timeout: Annotated[
        float, typer.Option(help="Seconds of silence after which a replica's work is taken from it.")
    ] = DEFAULTS.health_timeout,
    max_batch_size: Annotated[
        int | None, typer.Option(help="Sequences on each decoder. By default as many as it can run.")
    ] = None,
    max_waiting_requests: Annotated[
        int, typer.Option(help="Requests that may wait while every decoder is full.")
    ] = DEFAULTS.max_waiting_requests,
    queue_timeout: Annotated[
        float, typer.Option(help="Seconds that they may wait.")
    ] = DEFAULTS.queue_timeout,
    resume_timeout: Annotated[
        float, typer.Option(help="Seconds that a request whose decoder was lost may wait for another.")
    ] = DEFAULTS.resume_timeout,
    max_local_prefill_tokens: Annotated[
        int, typer.Option(help="Tokens after a cached prefix that a decoder computes itself. 0: none.")
    ] = DEFAULTS.max_local_prefill_tokens,
    prefill_utilization: Annotated[
        float, typer.Option(help="The busy share of a prefiller's time at which prefillers_wanted aims.")
    ] = DEFAULTS.prefill_utilization,
) -> None:
    """Serve OpenAI's HTTP API from separate prefillers and decoders."""
    # The imports are here so that the other commands do not wait for aiohttp.
    from shunter.http.app import allow_many_connections, listen
    from shunter.http.metrics import check_prefix
    from shunter.http.processes.supervisor import MAX_PROCESSES
    from shunter.router.serve import default_process_count, serve

    check_range("--port", port, 0, 65535)
    check_range("--api-server-count", api_server_count, 1, MAX_PROCESSES)
    check_range("--shutdown-timeout", shutdown_timeout, 0, 86400)
    check_range("--health-timeout", health_timeout, 0.1, 86400)
    check_range("--max-batch-size", max_batch_size, 1, 2**20)
    check_range("--max-waiting-requests", max_waiting_requests, 0, 2**20)
    check_range("--queue-timeout", queue_timeout, 0, 86400)
    check_range("--resume-timeout", resume_timeout, 0, 86400)
    check_range("--max-local-prefill-tokens", max_local_prefill_tokens, 0, 2**20)
    check_range("--prefill-utilization", prefill_utilization, 0.01, 1)
    options = RouterOptions(
        prefill=prefill or (),
        decode=decode or (),
        replicas_file=replicas_file,
        api_keys=read_api_keys(api_key),
        allowed_origins=read_origins(allowed_origins),
        cluster_secret=read_cluster_secret(cluster_secret),
        metrics_prefix=check_prefix(metrics_prefix),
        shutdown_timeout=shutdown_timeout,
        health_timeout=health_timeout,
        max_batch_size=max_batch_size,
        max_waiting_requests=max_waiting_requests,
        queue_timeout=queue_timeout,
        resume_timeout=resume_timeout,
        max_local_prefill_tokens=max_local_prefill_tokens,
        prefill_utilization=prefill_utilization,
    )
    allow_many_connections()
    with listen(host, port) as listener:
        serve(listener, options, api_server_count or default_process_count())
