"""Starts the server, and shuts it down after a signal or an engine failure."""

import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address

import uvloop
from aiohttp import web

from shunter._core import Engine, EngineServer, Error, Role
from shunter.api.registry import api_middlewares
from shunter.generation.model import Model
from shunter.http.app import serving_http, url_of
from shunter.http.connections import Listener
from shunter.http.errors import ApiError, engine_failure
from shunter.http.lifecycle import Lifecycle
from shunter.http.metrics import DEFAULT_PREFIX
from shunter.http.middleware import has_bearer_token, require_cluster_secret
from shunter.http.processes.supervisor import FrontEndFailed, serve_in_processes
from shunter.server.disaggregation.decoder import DecoderRoutes
from shunter.server.disaggregation.prefiller import PrefillerRoutes
from shunter.server.engine_poller import EnginePoller
from shunter.server.metrics import Metrics
from shunter.server.routes import Routes

log = logging.getLogger(__name__)


class EngineFailed(Error):
    """The engine, or the front processes, stopped while serving."""


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str  # Responses and metrics have this one.
    model_aliases: Sequence[str] = ()  # Requests may use these too.
    api_keys: Sequence[str]
    allowed_origins: Sequence[str] = ()
    cluster_secret: str | None = None
    shutdown_timeout: float
    max_stream_delay: float = 0.1
    metrics_prefix: str = DEFAULT_PREFIX


def serve(
    model: Model,
    listener: socket.socket,
    options: ServerOptions,
    processes: int,
    on_ready: Callable[[], None],
) -> None:
    """With one process, this one serves HTTP too. `on_ready` is called before any connection is accepted.

    Returns after SIGTERM or SIGINT and the drain that follows. Raises EngineFailed."""

    def announce() -> None:
        on_ready()
        if processes > 1:
            log.info("Front processes: %d", processes)
        log.info("Serving %s at %s", options.served_model_name, url_of(listener))

    if processes == 1:
        lifecycle = Lifecycle(options.shutdown_timeout)
        uvloop.run(_serve(model, listener, options, lifecycle, announce))
        if lifecycle.failure is not None:
            raise EngineFailed(str(lifecycle.failure)) from lifecycle.failure
        return
    try:
        serve_in_processes(
            listener,
            processes,
            partial(_serve_linked, model.recipe, model.text_settings, options),
            shutdown_timeout=options.shutdown_timeout,
            on_ready=announce,
            descriptors=EngineServer(model.engine).connect,
        )
    except FrontEndFailed as error:
        raise EngineFailed(str(error)) from error


def expert_metrics_access(address: str, options: ServerOptions) -> Callable[[web.Request], bool]:
    """Decides who may read the per-expert metrics. On a quiet server they show one prompt's routing, from
    which its text can be inferred."""
    if ip_address(address).is_loopback and len(options.api_keys) <= 1:
        return lambda _: True
    return has_bearer_token([options.cluster_secret] if options.cluster_secret else [])


async def _serve_linked(
    recipe: Callable[..., Model],
    text_settings: str,
    options: ServerOptions,
    listener: Listener,
    lifecycle: Lifecycle,
    *link: int,
) -> None:
    """Runs in each front process."""
    shared = lifecycle.shared
    starts = shared.counter("front_starts")  # A replacement must not draw the seeds of the process that died.
    seed_stream = shared.index + shared.process_count * int(starts.parts[shared.index])
    starts.add()
    logging.disable(logging.WARNING)  # The engine's process has logged what there is to say of the files.
    model = recipe(engine=Engine.connect(*link), seed_stream=seed_stream)
    logging.disable(logging.NOTSET)
    if model.text_settings != text_settings:
        raise Error(
            "the tokenizer, the chat template or generation_config.json has changed since the server "
            "started, so a new front process would answer differently from the others"
        )
    await _serve(model, listener, options, lifecycle, lambda: None)


async def _serve(
    model: Model,
    listener: Listener,
    options: ServerOptions,
    lifecycle: Lifecycle,
    on_ready: Callable[[], None],
) -> None:
    metrics = Metrics(
        model.engine,
        lifecycle.shared,
        model_name=options.served_model_name,
        prefix=options.metrics_prefix,
        may_see_experts=expert_metrics_access(listener.getsockname()[0], options),
    )
    routes = Routes(
        model, options.served_model_name, lifecycle, metrics, options.max_stream_delay, options.model_aliases
    )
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
            on_ready()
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
