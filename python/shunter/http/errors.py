"""Every failure, in OpenAI's error shape."""

import logging
import re

import msgspec
from aiohttp import web

from shunter import _core

MAX_MESSAGE_CHARACTERS = 500  # Some messages quote the request.
REQUEST_FAILED = "request_failed"
# libfabric ends an EFA error with both hosts' addresses and EC2 instance ids. Only the log may have those.
EFA_HOSTS = re.compile(r" My EFA addr: [^)]*")
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(HEADERS.get(status, {}))
        if status >= 500:
            message = EFA_HOSTS.sub("", message)
        if len(message) > MAX_MESSAGE_CHARACTERS:
            message = message[:MAX_MESSAGE_CHARACTERS] + "..."
        kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = msgspec.json.encode(
            {"error": {"message": message, "type": kind, "param": param, "code": code}}
        )

    def response(self) -> web.Response:
        return web.Response(
            status=self.status, body=self.body, headers=self.headers, content_type="application/json"
        )


def engine_failure(cause: BaseException) -> ApiError:
    return ApiError(500, str(cause), code="engine_failed")


def request_failure(cause: str) -> ApiError:
    """The request itself is the cause, so the server goes on, and another would fail alike."""
    return ApiError(500, cause, code=REQUEST_FAILED)


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case _core.InvalidInput():
            return ApiError(400, str(error))
        case _core.Overloaded():
            return ApiError(429, str(error), code="queue_full")
        case _core.Error():
            return engine_failure(error)
        case web.HTTPMethodNotAllowed():
            allowed = ", ".join(sorted(error.allowed_methods))
            refusal = ApiError(405, f"{request.path!r} takes {allowed}, not {request.method}")
            refusal.headers["Allow"] = allowed
            return refusal
        case web.HTTPException():
            return ApiError(error.status, f"{request.method} {request.path!r}: {error.reason.lower()}")
    log.error("%s %r failed", request.method, request.path, exc_info=error)
    return ApiError(500, "internal error; the server's log has the cause")
