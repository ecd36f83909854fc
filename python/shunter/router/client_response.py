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
        self.stream: EventStream | None = None
        self._request = request
        self._errors = errors
        self._early: list[bytes] = []
        self._opening: asyncio.Task[EventStream] | None = None

    def write(self, events: bytes) -> None:
        if self.stream is not None:
            self.stream.write(events)
        elif events:
            self._early.append(events)
            if not self.started:
                self.started = True
                self._opening = asyncio.create_task(self._open())

    def close(self) -> None:
        """Also drops the references that would leave the request's memory to the garbage collector."""
        if self._opening is not None:
            self._opening.cancel()
        if self.stream is not None:
            self.stream.close()
        self._opening = self.stream = None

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

    async def _open(self) -> EventStream:
        on_full, on_drained = partial(self._set_full, full=True), partial(self._set_full, full=False)
        self.stream = await EventStream.open(self._request, on_full, on_drained)
        self.write(b"".join(self._early))
        self._early.clear()
        return self.stream

    def _set_full(self, *, full: bool) -> None:
        self.is_full = full
        if self.on_pressure:
            self.on_pressure(full)
