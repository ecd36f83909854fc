"""Starts the server, and shuts it down after a signal or an engine failure."""

import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

import uvloop
from aiohttp import web

from shunter._core import Error, Role
from shunter.api.registry import api_middlewares
from shunter.generation.model import Model
from shunter.http.app import serving_http, url_of
from shunter.http.errors import ApiError, engine_failure
from shunter.http.lifecycle import Lifecycle
from shunter.http.middleware import has_bearer_token, require_cluster_secret
from shunter.server.decoder import DecoderRoutes
from shunter.server.engine_poller import EnginePoller
from shunter.server.prefiller import PrefillerRoutes
from shunter.server.routes import Routes

log = logging.getLogger(__name__)


class EngineFailed(Error):
    """The engine stopped while serving."""


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str
    api_keys: Sequence[str]
    allowed_origins: Sequence[str] = ()
    cluster_secret: str | None = None
    shutdown_timeout: float


def serve(model: Model, listener: socket.socket, options: ServerOptions) -> None:
    """Returns after SIGTERM or SIGINT and the drain that follows. Raises EngineFailed."""
    failure = uvloop.run(_serve(model, listener, options))
    if failure is not None:
        raise EngineFailed(str(failure)) from failure


def expert_metrics_access(address: str, options: ServerOptions) -> Callable[[web.Request], bool]:
    """Decides who may read the per-expert metrics. On a quiet server they show one prompt's routing, from
    which its text can be inferred."""
    if ip_address(address).is_loopback and len(options.api_keys) <= 1:
        return lambda _: True
    return has_bearer_token([options.cluster_secret] if options.cluster_secret else [])


async def _serve(model: Model, listener: socket.socket, options: ServerOptions) -> Exception | None:
    lifecycle = Lifecycle(options.shutdown_timeout)
    may_see_experts = expert_metrics_access(listener.getsockname()[0], options)
    routes = Routes(model, options.served_model_name, lifecycle, may_see_experts)
    middlewares = api_middlewares(options.api_keys)
    if options.cluster_secret is not None:
        middlewares.append(require_cluster_secret(options.cluster_secret))
    kind = {Role.prefill: PrefillerRoutes, Role.decode: DecoderRoutes}.get(model.info.role)
    replica = None if kind is None else kind(model, options.served_model_name, lifecycle, routes)
    async with serving_http(
        listener,
        routes.table() + (replica.table() if replica else []),
        middlewares,
        lifecycle,
        options.allowed_origins,
    ):
        on_handoffs = replica.on_handoff_events if replica else None
        poller = EnginePoller(model.engine, routes.output_processor, on_handoffs, lifecycle.fail)
        try:
            log.info("Serving %s at %s", options.served_model_name, url_of(listener))
            await lifecycle.ended.wait()
        finally:
            unfinished = ApiError(
                503, "the server shut down before the answer was complete", code="shutting_down"
            )
            error = engine_failure(lifecycle.failure) if lifecycle.failure else unfinished
            routes.output_processor.close(error)
            if replica:
                replica.close(error)
            poller.stop()
    return lifecycle.failure
