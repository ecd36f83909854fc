"""Starts the router once it has polled its replicas, and shuts it down after a signal."""

import asyncio
import logging
import socket

import uvloop

from shunter._core import InvalidInput
from shunter.api.registry import api_middlewares
from shunter.http.app import CLOSE_GRACE_SECONDS, serving_http, url_of
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.router.admission import Admission
from shunter.router.discovery import Discovery
from shunter.router.health_check import HealthChecker
from shunter.router.metrics import Metrics
from shunter.router.options import RouterOptions
from shunter.router.proxy import Proxy
from shunter.router.replica import Replica
from shunter.router.replica_client import ReplicaClient
from shunter.router.replica_pool import ReplicaPool, mismatch
from shunter.router.routes import Routes
from shunter.router.scaling import PrefillMeter

log = logging.getLogger(__name__)


def serve(listener: socket.socket, options: RouterOptions) -> None:
    """Returns after SIGTERM or SIGINT and the drain that follows."""
    uvloop.run(run(listener, options, Lifecycle(options.shutdown_timeout)))


async def run(listener: socket.socket, options: RouterOptions, lifecycle: Lifecycle) -> None:
    discovery, pool, meter = Discovery(options), ReplicaPool(), PrefillMeter()
    admission = Admission(pool, options)
    metrics = Metrics(pool, admission, meter, options.prefill_utilization)
    middlewares = api_middlewares(options.api_keys)
    async with ReplicaClient(pool, options) as client, asyncio.TaskGroup() as tasks:
        checker = HealthChecker(discovery, pool, client, meter, options)
        checking = tasks.create_task(checker.run())
        await checker.initial_check_done.wait()
        fatal_mismatch = _lasting_mismatch(pool) if discovery.is_fixed else None
        if fatal_mismatch is None:
            proxy = Proxy(pool, admission, client, metrics)
            routes = Routes(pool, proxy, metrics, lifecycle)
            async with serving_http(
                listener, routes.table(), middlewares, lifecycle, options.allowed_origins
            ):
                log.info("Routing at %s", url_of(listener))
                await lifecycle.ended.wait()
                message = "the router shut down before the answer was complete"
                routes.requests.interrupt(ApiError(503, message, code="shutting_down"))
            if proxy.lingering_prefills:
                await asyncio.wait(proxy.lingering_prefills, timeout=CLOSE_GRACE_SECONDS)
        checking.cancel()
    if fatal_mismatch is not None:
        raise InvalidInput(fatal_mismatch)  # Inside the TaskGroup, this would be wrapped in a group.


def _lasting_mismatch(pool: ReplicaPool) -> str | None:
    if any(replica.problem for replica in pool.replicas.values()):
        return None
    prefillers, decoders = pool.reachable("prefill"), pool.reachable("decode")
    if {prefiller.settings for prefiller in prefillers} & {decoder.settings for decoder in decoders}:
        return None
    return mismatch(prefillers[0], decoders[0], Replica.with_url)
