"""A listening socket, and the HTTP application behind it."""

import asyncio
import logging
import resource
import socket
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Middleware

from shunter._core import InvalidInput
from shunter.http.connections import Listener, accepting
from shunter.http.cors import allow_origins
from shunter.http.garbage import make_full_collections_rare
from shunter.http.lifecycle import STOP_SIGNALS, Lifecycle
from shunter.http.request_log import log_requests

BACKLOG = 4096
STALLED_READER_SECONDS = 60
CLOSE_GRACE_SECONDS = 1  # Handlers get this long to write their last errors before connections are cut.

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Call this before loading a model, so that a busy port is reported at once."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=BACKLOG
        )
    except OSError as error:
        # create_server wraps a failure of bind() in an error whose text repeats the address.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = cause.strerror or cause
        raise InvalidInput(f"cannot listen on {host} port {port}: {reason}") from error
    # Connections inherit this: the kernel drops a client that stops reading, which frees its response.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    return listener


@asynccontextmanager
async def serving_http(
    listener: Listener,
    routes: Iterable[web.RouteDef],
    middlewares: Iterable[Middleware],
    lifecycle: Lifecycle,
    allowed_origins: Collection[str] = (),
) -> AsyncIterator[None]:
    """Answers requests until the block ends. SIGTERM and SIGINT drain `lifecycle`: directly if this process
    has the socket, and otherwise through its supervisor."""

    def on_signal() -> None:
        log.info("Shutting down; requests in flight: %d", lifecycle.in_flight)
        lifecycle.drain()

    async with http_runner(routes, middlewares, allowed_origins) as server:
        make_full_collections_rare()
        if isinstance(listener, socket.socket):
            for number in STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, on_signal)
            with listener, accepting(listener, server):
                yield
        else:
            with listener.receiving(server):
                yield


@asynccontextmanager
async def http_runner(
    routes: Iterable[web.RouteDef], middlewares: Iterable[Middleware], allowed_origins: Collection[str]
) -> AsyncIterator[web.Server]:
    """Yields a server that has no connections yet. The end of the block closes those that it has by then."""
    app = web.Application(middlewares=middlewares)
    app.add_routes(routes)
    if allowed_origins:
        allow_origins(app, allowed_origins)
    log_requests(app)
    logging.getLogger("aiohttp.server").addFilter(_is_server_fault)
    # With handler_cancellation, a disconnect cancels a handler that is only waiting.
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=CLOSE_GRACE_SECONDS
    )
    await runner.setup()
    try:
        assert runner.server is not None
        yield runner.server
    finally:
        await runner.cleanup()


def _is_server_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers invalid HTTP with a 400, and would also log a traceback that quotes the client."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def url_of(listener: Listener) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def allow_many_connections() -> None:
    """Each stream is a descriptor, and the usual soft limit of 1,024 is below a queue's length."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
