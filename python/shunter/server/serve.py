"""The server's life: listen, answer, drain."""

import asyncio
import logging
import signal
import socket
from dataclasses import dataclass

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from shunter._core import Error, InvalidInput
from shunter.generation.model import Model
from shunter.server.errors import ApiError, engine_failure
from shunter.server.lifecycle import Lifecycle
from shunter.server.middleware import openai_errors, require_api_key
from shunter.server.pump import Pump
from shunter.server.routes import MAX_BODY_BYTES, Routes

BACKLOG = 4096
STALLED_READER_SECONDS = 60
GOODBYE_SECONDS = 1  # For the last errors to be written before connections are cut.

log = logging.getLogger(__name__)


class EngineFailed(Error):
    """The engine stopped while serving."""


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str
    api_key: str | None
    shutdown_timeout: float


def listen(host: str, port: int) -> socket.socket:
    """Call this before loading a model, so that a busy port is reported at once."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=BACKLOG
        )
    except OSError as error:
        reason = str(error.strerror or error).partition(" (while attempting")[0]
        raise InvalidInput(f"cannot listen on {host} port {port}: {reason}") from error
    # Connections inherit this: the kernel drops a client that stops taking data, which frees its answer.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    return listener


def serve(model: Model, listener: socket.socket, options: ServerOptions) -> None:
    """Returns after SIGTERM or SIGINT and the drain that follows. Raises EngineFailed."""
    failure = uvloop.run(_serve(model, listener, options))
    if failure is not None:
        raise EngineFailed(str(failure)) from failure


async def _serve(model: Model, listener: socket.socket, options: ServerOptions) -> Exception | None:
    lifecycle = Lifecycle(options.shutdown_timeout)
    routes = Routes(model, options.served_model_name, lifecycle)
    guards = [] if options.api_key is None else [require_api_key(options.api_key)]
    app = web.Application(middlewares=[openai_errors, *guards], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes.table())
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    # With handler_cancellation, a disconnect cancels a handler that is only waiting for the engine.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=GOODBYE_SECONDS)

    def on_signal() -> None:
        log.info("Shutting down; requests in flight: %d", lifecycle.in_flight)
        lifecycle.drain()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await runner.setup()
    pump = Pump(model.engine, routes.dispatcher.deliver, lifecycle.fail)
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        log.info("Serving %s at %s", options.served_model_name, _url(listener))
        await lifecycle.ended.wait()
    finally:
        cut_short = ApiError(503, "the server shut down before the answer was complete", code="shutting_down")
        routes.dispatcher.close(engine_failure(lifecycle.failure) if lifecycle.failure else cut_short)
        pump.stop()
        await runner.cleanup()
    return lifecycle.failure


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers invalid HTTP with a 400, and would also log a traceback that quotes the client."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
