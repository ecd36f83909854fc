"""Sends a response whose body may be hundreds of megabytes."""

import asyncio
from contextlib import suppress

from aiohttp import web

from shunter.http.bodies import send_json

SLICE_BYTES = 1 << 20


async def send_large_json(request: web.Request, body: bytes | bytearray) -> web.StreamResponse:
    """Other work runs between the slices, and the transport never copies more than one."""
    if len(body) <= SLICE_BYTES:
        return await send_json(request, body)
    response = web.StreamResponse()
    response.content_type, response.content_length = "application/json", len(body)
    with suppress(ConnectionError):
        await response.prepare(request)
        for start in range(0, len(body), SLICE_BYTES):
            await response.write(body[start : start + SLICE_BYTES])
            await asyncio.sleep(0)
        await response.write_eof()
    return response
