"""What every request passes through."""

import hashlib
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shunter.server.errors import ApiError, as_api_error

OPEN_PATHS = ("/health", "/metrics")  # Probes and scrapers carry no key.


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return as_api_error(error, request).response()


def require_api_key(key: str) -> Middleware:
    expected = _digest(key)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in OPEN_PATHS:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given.strip()), expected):
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
        return await handler(request)

    return check


def _digest(key: str) -> bytes:
    """Digests are of one length, so comparing them does not reveal the key's."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
