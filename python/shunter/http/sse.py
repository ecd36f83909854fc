"""Server-sent events, and the socket that they go to."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from aiohttp import HttpVersion11, hdrs, web

from shunter.http.request_log import current_record

STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
# The transport's own high-water mark. It keeps this much only if the kernel's buffer is full.
FULL_BYTES = 1 << 16


def event(data: bytes) -> bytes:
    """`data` must be one line, as encoded JSON is."""
    return b"data: %b\n\n" % data


class EventStream:
    """A response that any callback on the event loop can write to, without waking its handler.

    `on_full` asks the writer to stop until `on_drained`. The listener's TCP_USER_TIMEOUT bounds that wait:
    the kernel drops a client that takes nothing for so long, and that cancels the handler.
    """

    __slots__ = (
        "_body",
        "_chunked",
        "_draining",
        "_on_drained",
        "_on_full",
        "_transport",
        "_writer",
        "response",
    )

    def __init__(
        self,
        request: web.Request,
        response: web.StreamResponse,
        on_full: Callable[[], None],
        on_drained: Callable[[], None],
    ) -> None:
        self.response = response
        self._transport = request.transport
        self._writer = request.writer
        self._chunked = hdrs.TRANSFER_ENCODING in response.headers  # HTTP/1.0 has no chunks.
        self._on_full = on_full
        self._on_drained = on_drained
        self._draining: asyncio.Task[None] | None = None
        self._body = request.content  # aiohttp leaves the cause of a lost connection here.

    @classmethod
    async def open(
        cls, request: web.Request, on_full: Callable[[], None], on_drained: Callable[[], None]
    ) -> Self:
        """Sends the status and the headers."""
        response = web.StreamResponse(headers=STREAM_HEADERS)
        if request.version < HttpVersion11:  # Only closing ends such a body, but aiohttp would keep it alive.
            response.force_close()
        with suppress(ConnectionError):
            await response.prepare(request)
        return cls(request, response, on_full, on_drained)

    def write(self, data: bytes) -> None:
        """Drops `data` if the client has left."""
        transport = self._transport
        if not data or transport is None or transport.is_closing():  # An empty chunk would end the body.
            return
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        if transport.get_write_buffer_size() > FULL_BYTES and self._draining is None:
            self._draining = asyncio.create_task(self._drain())
            self._on_full()

    async def end(self, data: bytes) -> None:
        with suppress(ConnectionError):
            await self.response.write_eof(data)

    def close(self) -> None:
        """The handler must call this, however it ends."""
        if self._draining is not None:
            self._draining.cancel()
        if isinstance(self._body.exception(), TimeoutError):
            current_record().fail(408, "client_stalled", "the client stopped reading, and was dropped")

    async def _drain(self) -> None:
        with suppress(ConnectionError):
            await self._writer.drain()
            self._draining = None
            self._on_drained()
