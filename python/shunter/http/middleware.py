"""Error responses and authentication, which every request passes through."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shunter.http import protocol
from shunter.http.errors import OPENAI_ERRORS, ApiError, ErrorFormat, as_api_error
from shunter.http.metrics import EXPERT_METRICS_PATH
from shunter.http.tenants import CredentialHeader, bearer_token

# Probes and scrapers carry no API key. The last route has a rule of its own.
OPEN_PATHS = ("/health", "/metrics", "/version", EXPERT_METRICS_PATH)

Value = TypeVar("Value")


def render_errors(formats: Mapping[str, ErrorFormat]) -> Middleware:
    """Turns any exception into a response. A path under none of those in `formats` gets OpenAI's format."""

    @web.middleware
    async def render(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except Exception as error:
            return (_under(formats, request.path) or OPENAI_ERRORS).response(as_api_error(error, request))

    return render


def require_api_key(keys: Sequence[str], key_headers: Mapping[str, CredentialHeader]) -> Middleware:
    """A key is a bearer token. Under the paths in `key_headers`, it may be that header's value instead."""
    is_known = _key_check(keys)

    def is_allowed(request: web.Request) -> bool:
        path = request.path
        if path in OPEN_PATHS or path.startswith(f"{protocol.PREFIX}/") or is_known(_bearer_of(request)):
            return True
        header = _under(key_headers, path)
        return header is not None and is_known(request.headers.get(header))

    message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    message += ", or to Anthropic's routes as 'x-api-key: KEY'"
    return _require(is_allowed, message, "invalid_api_key")


def require_cluster_secret(secret: str) -> Middleware:
    has_secret = has_bearer_token([secret])

    def is_allowed(request: web.Request) -> bool:
        return not request.path.startswith(protocol.PREFIX) or has_secret(request)

    message = "the cluster secret is missing or wrong; give router and replicas the same --cluster-secret"
    return _require(is_allowed, message, "invalid_secret")


def has_bearer_token(keys: Sequence[str]) -> Callable[[web.Request], bool]:
    is_known = _key_check(keys)
    return lambda request: is_known(_bearer_of(request))


def _require(is_allowed: Callable[[web.Request], bool], message: str, code: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_allowed(request):
            raise ApiError(401, message, code=code)
        return await handler(request)

    return check


def _under(by_path: Mapping[str, Value], path: str) -> Value | None:
    """The entry of `path`, or of the resource that it belongs to, such as /v1/models for /v1/models/NAME."""
    return by_path.get(path) or by_path.get("/".join(path.split("/", 3)[:3]))


def _bearer_of(request: web.Request) -> str | None:
    return bearer_token(request.headers.get("Authorization", ""))


def _key_check(keys: Sequence[str]) -> Callable[[str | None], bool]:
    known = {_digest(key) for key in keys}
    return lambda given: given is not None and _digest(given) in known


def _digest(key: str) -> bytes:
    """The time that a look-up takes can reveal something of a digest, but that says nothing of its key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
