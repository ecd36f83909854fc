"""A failed request, in terms that belong to no API, and the formats in which APIs report one."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from aiohttp import web

from shunter import _core
from shunter.http import sse
from shunter.http.request_log import current_record
from shunter.observability.redaction import redact
from shunter.text.context_overflow import ContextOverflow

MAX_MESSAGE_CHARACTERS = 500  # Some messages quote the request.
REQUEST_FAILED = "request_failed"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
# libfabric ends an EFA error with both hosts' addresses and EC2 instance ids. Only the log may have those.
EFA_HOSTS = re.compile(r" My EFA addr: [^)]*")
OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


class ApiError(Exception):
    """`param` names the field at fault. `code` names the cause, for programs to act on."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = dict(HEADERS.get(status, {}))
        if status >= 500:
            message = EFA_HOSTS.sub("", message)
        if len(message) > MAX_MESSAGE_CHARACTERS:
            message = message[:MAX_MESSAGE_CHARACTERS] + "..."
        self.message = message  # Safe to show to a client. str(error) is the full text.


@dataclass(frozen=True, kw_only=True)
class ErrorFormat:
    body: Callable[[ApiError], bytes]  # Encodes the JSON body of an error response.
    event: Callable[[ApiError], bytes]  # Encodes the server-sent events that end a stream that has failed.

    def response(self, error: ApiError) -> web.Response:
        return web.Response(
            status=error.status, body=self.body(error), headers=error.headers, content_type="application/json"
        )


def _openai_body(error: ApiError) -> bytes:
    fallback = "invalid_request_error" if error.status < 500 else "server_error"
    kind = OPENAI_ERROR_TYPES.get(error.status, fallback)
    return msgspec.json.encode(
        {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
    )


# This is the default format. It keeps every field of an ApiError, so replicas use it towards a router too.
OPENAI_ERRORS = ErrorFormat(body=_openai_body, event=lambda error: sse.event(_openai_body(error)))


def engine_failure(cause: BaseException) -> ApiError:
    return ApiError(500, str(cause), code="engine_failed")


def request_failure(cause: str) -> ApiError:
    """An error that the request itself caused: the server goes on, and any other server would fail alike."""
    return ApiError(500, cause, code=REQUEST_FAILED)


def context_overflow(cause: ContextOverflow) -> ApiError:
    """LangChain looks for the code in the exception's text, where OpenAI's client puts only the message."""
    return ApiError(
        400, f"{cause} ({CONTEXT_LENGTH_EXCEEDED})", param="messages", code=CONTEXT_LENGTH_EXCEEDED
    )


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    """Also puts the cause into the request's log line."""
    failure = _convert(error, request)
    # The other errors are about the server, or quote only a path, an origin or a model's name.
    may_quote = failure.status == 400 or (failure.status == 500 and failure.code is None)
    current_record().fail(failure.status, failure.code, redact(str(failure)) if may_quote else str(failure))
    return failure


def _convert(error: Exception, request: web.Request) -> ApiError:
    match error:
        case web.HTTPMethodNotAllowed():
            allowed = ", ".join(sorted(error.allowed_methods))
            refusal = ApiError(405, f"{request.path!r} takes {allowed}, not {request.method}")
            refusal.headers["Allow"] = allowed
            return refusal
        case web.HTTPException():
            return ApiError(error.status, f"{request.method} {request.path!r}: {error.reason.lower()}")
    return to_api_error(error, f"{request.method} {request.path!r}")


def to_api_error(error: Exception, doing: str = "A request") -> ApiError:
    """An error of an unexpected kind is logged as the failure of `doing`, and not shown to the client."""
    match error:
        case ApiError():
            return error
        case ContextOverflow():
            return context_overflow(error)
        case _core.InvalidInput():
            return ApiError(400, str(error))
        case _core.Overloaded():
            return ApiError(429, str(error), code="queue_full")
        case _core.Error():
            return engine_failure(error)
    log.error("%s failed", doing, exc_info=error)
    return ApiError(500, "internal error; the server's log has the cause")
