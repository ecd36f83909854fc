"""Answers every request with a 503 while a server starts, so that no probe or client waits for the load."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shunter.http.app import CLOSE_GRACE_SECONDS, http_runner
from shunter.http.connections import accepting
from shunter.http.errors import ApiError

RETRY_SECONDS = 5
LAST_REQUEST_SECONDS = 10  # A client that connected during the load has this long to send its request.


@contextmanager
def refusing_while_loading(
    listener: socket.socket, middlewares: Sequence[Middleware], allowed_origins: Sequence[str]
) -> Iterator[Callable[[], None]]:
    """The answers come from a thread, since the load has the main one. They end with the block, or sooner at
    a call of the function that this yields. `listener` is then free for the server."""
    loaded: Future[None] = Future()
    released = threading.Event()

    async def answer() -> None:
        routes = [web.route("*", "/{path:.*}", _refuse)]
        async with http_runner(routes, [_close, *middlewares], allowed_origins) as server:
            with accepting(listener, server):
                await asyncio.wrap_future(loaded)
            released.set()
            for _ in range(LAST_REQUEST_SECONDS):
                await asyncio.sleep(CLOSE_GRACE_SECONDS)
                if not server.connections:
                    break

    def run() -> None:
        try:
            asyncio.run(answer())
        finally:
            released.set()

    def release() -> None:
        if not loaded.done():
            loaded.set_result(None)
        released.wait()

    threading.Thread(target=run, name="shunter-loading", daemon=True).start()
    try:
        yield release
    finally:
        release()


async def _refuse(request: web.Request) -> web.StreamResponse:
    error = ApiError(503, "the server is loading its model", code="loading")
    error.headers["Retry-After"] = str(RETRY_SECONDS)
    raise error


@web.middleware
async def _close(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The client's next request must come on a new connection, which the loaded server may take."""
    response = await handler(request)
    response.force_close()
    return response
