"""Reading a request's body and sending an answer's, within limits."""

import asyncio
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shunter.http.errors import ApiError

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def read_body(request: web.Request) -> bytes:
    too_large = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    try:
        return await asyncio.wait_for(request.read(), BODY_SECONDS)
    except web.HTTPRequestEntityTooLarge as error:
        raise ApiError(413, too_large) from error
    except TimeoutError as error:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from error
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise ApiError(400, "the body does not match its length or encoding headers") from error


async def send(request: web.Request, response: web.Response) -> web.Response:
    """aiohttp would send it after the handler returns, but then a drain would not wait for it."""
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    return response
