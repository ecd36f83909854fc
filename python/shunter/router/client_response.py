"""The response to one client. Its status goes out only with its first data, so that retries stay unseen."""

import asyncio
from contextlib import suppress

from aiohttp import web

from shunter.http.bodies import send, send_json
from shunter.http.errors import ApiError, ErrorFormat
from shunter.http.protocol import End
from shunter.http.sse import STREAM_HEADERS

MAX_UNSENT_MIB = 16  # A client may fall this far behind its stream, which is about what a server allows.


class ClientDisconnected(Exception):
    """This is not a ConnectionError, which would be blamed on the decoder."""


class ClientResponse:
    """A separate task writes the stream, so that a slow client never leaves the decoder's frames unread."""

    def __init__(self, request: web.Request, errors: ErrorFormat) -> None:
        self.stream = web.StreamResponse(headers=STREAM_HEADERS)
        self._request = request
        self._errors = errors
        self._unsent = bytearray()
        self._ended = False
        self._changed = asyncio.Event()
        self._sending: asyncio.Task[None] | None = None

    @property
    def started(self) -> bool:
        return self._sending is not None

    def write(self, events: bytes) -> None:
        if self._sending is not None and self._sending.done():
            raise ClientDisconnected
        if len(self._unsent) > MAX_UNSENT_MIB * 2**20:
            self._unsent.clear()
            raise ApiError(408, f"the client fell over {MAX_UNSENT_MIB} MiB behind")
        self._queue(events)

    def close(self) -> None:
        if self._sending is not None:
            self._sending.cancel()

    async def finish(self, end: End) -> web.StreamResponse:
        if end.streamed or self.started:
            return await self._end_stream(end.data)
        return await send_json(self._request, end.data)

    async def fail(self, error: ApiError) -> web.StreamResponse:
        if self.started:
            return await self._end_stream(self._errors.event(error))
        return await send(self._request, self._errors.response(error))

    async def _end_stream(self, events: bytes) -> web.StreamResponse:
        self._ended = True
        await self._queue(events)
        return self.stream

    def _queue(self, events: bytes) -> asyncio.Task[None]:
        """Returns the sending task, which ends once the client has the whole stream or has disconnected."""
        self._unsent += events
        self._changed.set()
        self._sending = self._sending or asyncio.create_task(self._send())
        return self._sending

    async def _send(self) -> None:
        with suppress(ConnectionError):
            await self.stream.prepare(self._request)
            while await self._changed.wait() and not self._ended:
                self._changed.clear()
                events, self._unsent = self._unsent, bytearray()
                await self.stream.write(events)
            await self.stream.write_eof(bytes(self._unsent))
