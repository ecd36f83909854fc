"""The response to one client. Its status goes out only with its first data, so that retries stay unseen."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web

from shunter.http.bodies import send
from shunter.http.errors import ApiError, ErrorFormat
from shunter.http.large_body import send_large_json
from shunter.http.protocol import End
from shunter.http.shared import Number
from shunter.http.sse import EventStream

MAX_HELD_BYTES = 2 << 30  # This bounds all long answers that are not streamed. One may have half of it.


class ClientResponse:
    """`held` counts the bytes of long answers in all of the router's processes."""

    def __init__(self, request: web.Request, errors: ErrorFormat, held: Number) -> None:
        self.started = False
        self.is_full = False
        self.on_pressure: Callable[[bool], None] | None = None  # It gets each new value of `is_full`.
        self.stream: EventStream | None = None
        self._request = request
        self._errors = errors
        self._held = held
        self._held_bytes = 0
        self._body = bytearray()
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

    def add_part(self, part: bytes) -> None:
        """Keeps part of an answer that is not streamed. It is sent only once whole, since its decoder may
        still die."""
        if not self._held.try_add(len(part), MAX_HELD_BYTES):
            message = f"the answers that wait to be sent would pass {MAX_HELD_BYTES} bytes; stream this one"
            raise ApiError(429, message, code="answers_full")
        self._held_bytes += len(part)
        self._body += part

    def drop_parts(self) -> None:
        self._held.add(-self._held_bytes)
        self._held_bytes, self._body = 0, bytearray()

    def close(self) -> None:
        """Also drops the references that would leave the request's memory to the garbage collector."""
        if self._opening is not None:
            self._opening.cancel()
        if self.stream is not None:
            self.stream.close()
        self._opening = self.stream = None
        self.drop_parts()

    async def finish(self, end: End) -> web.StreamResponse:
        if end.streamed or self.started:
            return await self._end_stream(end.data)
        self._body += end.data
        return await send_large_json(self._request, self._body)

    async def fail(self, error: ApiError) -> web.StreamResponse:
        self.drop_parts()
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
