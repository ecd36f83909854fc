"""Decodes a request's body, and sends a response's."""

import codecs
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from shunter.http.errors import ApiError

Body = TypeVar("Body")


def decode_json(body: bytes, schema: type[Body], *, strict: bool = True) -> Body:
    """Unless `strict`, an integer may also be written as 5.0 or "5"."""
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=schema, strict=strict)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the request is malformed: {error}") from error
    except RecursionError as error:
        raise ApiError(400, "the request is nested too deeply") from error


async def send_json(request: web.Request, body: bytes | bytearray) -> web.Response:
    return await send(request, web.Response(body=body, content_type="application/json"))


async def send(request: web.Request, response: web.Response) -> web.Response:
    """aiohttp would send the response after the handler returns, when a drain no longer waits for it."""
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    return response
