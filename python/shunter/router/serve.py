"""The router's life: meet the replicas, answer, drain, end."""

import asyncio
import logging
import socket

import uvloop

from shunter._core import InvalidInput
from shunter.router.admission import Admission
from shunter.router.client import Client
from shunter.router.discovery import Discovery
from shunter.router.fleet import Fleet, mismatch
from shunter.router.metrics import Metrics
from shunter.router.monitor import Monitor
from shunter.router.options import RouterOptions
from shunter.router.relay import Relay
from shunter.router.replica import Replica
from shunter.router.routes import Routes
from shunter.router.scaling import PrefillMeter
from shunter.server.errors import ApiError
from shunter.server.lifecycle import Lifecycle
from shunter.server.middleware import require_api_key
from shunter.server.site import GOODBYE_SECONDS, answering, url_of

log = logging.getLogger(__name__)


def serve(listener: socket.socket, options: RouterOptions) -> None:
    """Returns after SIGTERM or SIGINT and the drain that follows."""
    uvloop.run(run(listener, options, Lifecycle(options.shutdown_timeout)))


async def run(listener: socket.socket, options: RouterOptions, lifecycle: Lifecycle) -> None:
    discovery, fleet, meter = Discovery(options), Fleet(), PrefillMeter()
    admission = Admission(fleet, options)
    metrics = Metrics(fleet, admission, meter, options.prefill_utilization)
    guards = [require_api_key(options.api_keys)] if options.api_keys else []
    async with Client(fleet, options) as client, asyncio.TaskGroup() as tasks:
        monitor = Monitor(discovery, fleet, client, meter, options)
        monitoring = tasks.create_task(monitor.run())
        await monitor.introduced.wait()
        hopeless = _lasting_mismatch(fleet) if discovery.is_fixed else None
        if hopeless is None:
            relay = Relay(fleet, admission, client, metrics)
            routes = Routes(fleet, relay, metrics, lifecycle)
            async with answering(listener, routes.table(), guards, lifecycle):
                log.info("Routing at %s", url_of(listener))
                await lifecycle.ended.wait()
                message = "the router shut down before the answer was complete"
                routes.requests.interrupt(ApiError(503, message, code="shutting_down"))
            if relay.last_fills:
                await asyncio.wait(relay.last_fills, timeout=GOODBYE_SECONDS)
        monitoring.cancel()
    if hopeless is not None:
        raise InvalidInput(hopeless)  # Here, because a TaskGroup would wrap it.


def _lasting_mismatch(fleet: Fleet) -> str | None:
    if any(replica.problem for replica in fleet.replicas.values()):
        return None
    prefillers, decoders = fleet.answering("prefill"), fleet.answering("decode")
    if {prefiller.settings for prefiller in prefillers} & {decoder.settings for decoder in decoders}:
        return None
    return mismatch(prefillers[0], decoders[0], Replica.located)
