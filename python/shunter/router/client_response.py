"""The response to one client. Its status goes out only with its first data, so that retries stay unseen."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web

from shunter.http.bodies import send
from shunter.http.errors import ApiError, ErrorFormat
from shunter.http.large_body import send_large_json
from shunter.http.protocol import End
from shunter.http.sse import EventStream


class ClientResponse:
    def __init__(self, request: web.Request, errors: ErrorFormat) -> None:
        self.started = False
        self.is_full = False
        self.on_pressure: Callable[[bool], None] | None = None  # It gets each new value of `is_full`.
        # This never waits. Once the stream is open, it is the stream's own method.
        self.write: Callable[[bytes], None] = self._write_early
        self._request = request
        self._errors = errors
        self._early: list[bytes] = []
        self._opening: asyncio.Task[EventStream] | None = None
        self._stream: EventStream | None = None

    def close(self) -> None:
        """Also drops the references that would leave the request's memory to the garbage collector."""
        if self._opening is not None:
            self._opening.cancel()
        if self._stream is not None:
            self._stream.close()
        del self.write, self._opening, self._stream

    async def finish(self, end: End) -> web.StreamResponse:
        if end.streamed or self.started:
            return await self._end_stream(end.data)
        return await send_large_json(self._request, end.data)

    async def fail(self, error: ApiError) -> web.StreamResponse:
        if self.started:
            return await self._end_stream(self._errors.event(error))
        return await send(self._request, self._errors.response(error))

    async def _end_stream(self, events: bytes) -> web.StreamResponse:
        stream = await (self._opening or self._open())
        await stream.end(events)
        return stream.response

    def _write_early(self, events: bytes) -> None:
        self._early.append(events)
        if not self.started:
            self.started = True
            self._opening = asyncio.create_task(self._open())

    async def _open(self) -> EventStream:
        on_full, on_drained = partial(self._set_full, full=True), partial(self._set_full, full=False)
        self._stream = await EventStream.open(self._request, on_full, on_drained)
        self.write = self._stream.write
        self.write(b"".join(self._early))
        self._early.clear()
        return self._stream

    def _set_full(self, *, full: bool) -> None:
        self.is_full = full
        if self.on_pressure:
            self.on_pressure(full)
