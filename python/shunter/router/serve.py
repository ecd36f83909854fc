"""Starts the router once it has polled its replicas, and shuts it down after a signal."""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial

import uvloop

from shunter._core import InvalidInput, usable_cores
from shunter.api.registry import api_middlewares
from shunter.http.app import CLOSE_GRACE_SECONDS, serving_http, url_of
from shunter.http.connections import Listener
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.http.processes.supervisor import serve_in_processes
from shunter.observability import process
from shunter.router.admission import Admission
from shunter.router.body_hints import BodyHints
from shunter.router.journal_budget import JournalBudget
from shunter.router.metrics import Metrics
from shunter.router.options import RouterOptions
from shunter.router.proxy import Proxy
from shunter.router.replicas import discovery, health_check, replica_pool
from shunter.router.replicas.discovery import Discovery
from shunter.router.replicas.health_check import HealthChecker
from shunter.router.replicas.load import LoadTable
from shunter.router.replicas.replica import Replica
from shunter.router.replicas.replica_client import ReplicaClient
from shunter.router.replicas.replica_pool import ReplicaPool, mismatch
from shunter.router.replicas.scaling import PrefillMeter
from shunter.router.routes import Routes
from shunter.router.suspects import Suspects
from shunter.router.throughput import log_throughput

# By default a router leaves most cores to what else runs on its host.
CORES_PER_PROCESS = 4
MAX_DEFAULT_PROCESSES = 8

log = logging.getLogger(__name__)


def default_process_count() -> int:
    return min(max(usable_cores() // CORES_PER_PROCESS, 1), MAX_DEFAULT_PROCESSES)


def serve(listener: socket.socket, options: RouterOptions, processes: int) -> None:
    """Returns after SIGTERM or SIGINT and the drain that follows."""
    announce = partial(log.info, "Routing at %s", url_of(listener))
    if processes == 1:
        uvloop.run(run(options, listener, Lifecycle(options.shutdown_timeout), on_ready=announce))
        return
    Discovery(options)  # A mistake in the flags is reported before any process starts.
    serve_in_processes(
        listener,
        processes,
        partial(run, options),
        shutdown_timeout=options.shutdown_timeout,
        on_ready=announce,
    )


async def run(
    options: RouterOptions,
    listener: Listener,
    lifecycle: Lifecycle,
    *,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Runs one of the router's processes."""
    shared = lifecycle.shared
    if shared.index:  # Every process sees the same changes of the replicas, so only the first logs them.
        for module in (replica_pool, health_check, discovery):
            module.log.disabled = True
    sources, pool, meter = Discovery(options), ReplicaPool(), PrefillMeter()
    admission = Admission(shared, pool, options)
    metrics = Metrics(shared, pool, admission, meter, options)
    middlewares = api_middlewares(options.api_keys)
    async with ReplicaClient(pool, options) as client, asyncio.TaskGroup() as tasks:
        checker = HealthChecker(sources, pool, client, meter, LoadTable(shared), options)
        background: list[asyncio.Task[None]] = [tasks.create_task(checker.run())]
        if shared.index == 0 and process.options.log_stats:
            background.append(tasks.create_task(log_throughput(metrics, admission, pool)))
        await checker.initial_check_done.wait()
        fatal_mismatch = _lasting_mismatch(pool) if sources.is_fixed else None
        if fatal_mismatch is None:
            journals = JournalBudget(shared.process_count)
            background.append(tasks.create_task(journals.run(options.poll_seconds)))
            proxy = Proxy(
                pool, admission, client, metrics, Suspects(shared), BodyHints(shared), journals, options
            )
            routes = Routes(pool, proxy, metrics, lifecycle)
            async with serving_http(
                listener, routes.table(), middlewares, lifecycle, options.allowed_origins
            ):
                if on_ready:
                    on_ready()
                await lifecycle.ended.wait()
                message = "the router shut down before the answer was complete"
                routes.requests.interrupt(ApiError(503, message, code="shutting_down"))
            if proxy.lingering_prefills:
                await asyncio.wait(proxy.lingering_prefills, timeout=CLOSE_GRACE_SECONDS)
        for task in background:
            task.cancel()
    if fatal_mismatch is not None:
        raise InvalidInput(fatal_mismatch)  # Inside the TaskGroup, this would be wrapped in a group.


def _lasting_mismatch(pool: ReplicaPool) -> str | None:
    if any(replica.problem for replica in pool.replicas.values()):
        return None
    prefillers, decoders = pool.reachable("prefill"), pool.reachable("decode")
    if {prefiller.settings for prefiller in prefillers} & {decoder.settings for decoder in decoders}:
        return None
    return mismatch(prefillers[0], decoders[0], Replica.with_url)
