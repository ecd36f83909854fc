"""What every request passes through."""

import hashlib
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shunter.http import protocol
from shunter.http.errors import ApiError, as_api_error
from shunter.http.tenants import bearer_token

OPEN_PATHS = ("/health", "/metrics")  # Probes and scrapers carry no key.


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return as_api_error(error, request).response()


def require_api_key(keys: Sequence[str]) -> Middleware:
    def is_guarded(path: str) -> bool:
        return path not in OPEN_PATHS and not path.startswith(f"{protocol.PREFIX}/")

    message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return _require_bearer(keys, is_guarded, message, "invalid_api_key")


def require_cluster_secret(secret: str) -> Middleware:
    message = "the cluster secret is missing or wrong; give router and replicas the same --cluster-secret"
    return _require_bearer([secret], lambda path: path.startswith(protocol.PREFIX), message, "invalid_secret")


def has_bearer_token(keys: Sequence[str]) -> Callable[[web.Request], bool]:
    known = {_digest(key) for key in keys}

    def check(request: web.Request) -> bool:
        given = bearer_token(request.headers.get("Authorization", ""))
        return given is not None and _digest(given) in known

    return check


def _require_bearer(
    keys: Sequence[str], is_guarded: Callable[[str], bool], message: str, code: str
) -> Middleware:
    is_known = has_bearer_token(keys)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_guarded(request.path) and not is_known(request):
            raise ApiError(401, message, code=code)
        return await handler(request)

    return check


def _digest(key: str) -> bytes:
    """The time that a look-up takes can reveal something of a digest, but that says nothing of its key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
