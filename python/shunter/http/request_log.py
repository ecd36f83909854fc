"""The one record of a request, which handlers fill in. It becomes a log line and, with tracing, a span."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler

from shunter.http import protocol
from shunter.http.metrics import EXPERT_METRICS_PATH
from shunter.observability import process
from shunter.observability.formats import FIELDS
from shunter.observability.writer import BATCHED

ID_HEADER = "X-Request-Id"
TRACE_HEADERS = ("traceparent", "tracestate")
# Any other value could not be sent on as a header, or would swell every line.
HEADER_VALUE = re.compile(r"[ -~]{1,512}")
CLIENT_LEFT = 499  # This is nginx's status for a client that left before the end. It is only ever logged.
MAX_QUOTED_CHARACTERS = 1000
# Probes, scrapers and routers ask for these every few seconds. They are logged at DEBUG, and never traced.
POLLED_PATHS = ("/health", "/metrics", EXPERT_METRICS_PATH, protocol.STATUS_PATH, protocol.LINK_PATH)
# The names on the right are those of vLLM's spans, and of OpenTelemetry's conventions for HTTP.
SPAN_ATTRIBUTES = {
    "id": "gen_ai.request.id",
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "seconds": "gen_ai.latency.e2e",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "output_tokens": "gen_ai.usage.completion_tokens",
    "code": "error.type",
}

log = logging.getLogger(__name__)
_current: ContextVar["RequestRecord | None"] = ContextVar("request", default=None)


class RequestRecord:
    """Handlers set the attributes that they know, and those left at None are not logged. Nothing here may
    hold a prompt or an answer."""

    first_token_at: float | None = None  # Like `arrival`, this is a reading of time.monotonic.
    queue_seconds: float | None = None
    # The three counts are those of the response's usage.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None  # Set it only once the answer is complete.
    # A router sets these to the replicas' URLs, and counts the decoders that it tried.
    decoder: str | None = None
    prefiller: str | None = None
    attempts: int | None = None

    def __init__(self, method: str, path: str, headers: Mapping[str, str], client: str | None = None) -> None:
        self.arrival = time.monotonic()
        given = headers.get(ID_HEADER)
        self.id = given if given and HEADER_VALUE.fullmatch(given) else os.urandom(16).hex()
        self._method, self._path, self._client = method, path[:MAX_QUOTED_CHARACTERS], client
        self._headers = headers
        self._failure: tuple[int, str | None, str] | None = None
        self._span = None
        if process.tracer is not None and method == "POST":
            self._span = process.tracer.begin("llm_request", headers)

    def fail(self, status: int, code: str | None, cause: str) -> None:
        """The line gets this status, even if a stream has already sent 200."""
        self._failure = status, code, cause[:MAX_QUOTED_CHARACTERS]

    def forwarded_headers(self) -> dict[str, str]:
        """What a replica needs to log the same id, and to join the same trace."""
        if process.tracer is not None and self._span is not None:
            return {ID_HEADER: self.id, **process.tracer.headers_of(self._span)}
        given = {name: self._headers.get(name, "") for name in TRACE_HEADERS}
        return {
            ID_HEADER: self.id,
            **{name: text for name, text in given.items() if HEADER_VALUE.fullmatch(text)},
        }

    def end(self, status: int) -> None:
        status, code, cause = self._failure or (status, None, None)
        level = logging.INFO if cause is None else logging.WARNING if status < 500 else logging.ERROR
        if self._path in POLLED_PATHS and status != 401:
            level = logging.DEBUG
        options = process.options
        # Turning the access log off is for its volume, so it still shows what went wrong.
        wanted = (options.access_log or cause is not None) and self._path not in options.quiet_paths
        logged = wanted and log.isEnabledFor(level)
        if not logged and self._span is None:
            return
        fields = self._fields(status, code, cause)
        if process.tracer is not None and self._span is not None:
            attributes = {
                SPAN_ATTRIBUTES.get(name, f"shunter.{name}"): value for name, value in fields.items()
            }
            # Spans leave the host, and a cause may name a model or a replica, so only the log has it.
            attributes.pop("shunter.cause", None)
            process.tracer.end(self._span, attributes, (code or "error") if status >= 500 else None)
            fields["trace_id"] = f"{self._span.get_span_context().trace_id:032x}"
        if logged:  # `log.log` would also search the stack for its caller.
            extra = {FIELDS: fields, BATCHED: True}
            log.handle(log.makeRecord(log.name, level, "", 0, "Request", (), None, extra=extra))

    def _fields(self, status: int, code: str | None, cause: str | None) -> dict[str, str | int | float]:
        first_token = self.first_token_at
        fields: dict[str, str | int | float | None] = {
            "id": self.id,
            "method": self._method,
            "path": self._path,
            "status": status,
            "client": self._client,
            "seconds": round(time.monotonic() - self.arrival, 4),
            "queue_seconds": self.queue_seconds and round(self.queue_seconds, 4),
            "first_token_seconds": first_token and round(first_token - self.arrival, 4),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "finish_reason": self.finish_reason,
            "decoder": self.decoder,
            "prefiller": self.prefiller,
            "attempts": self.attempts,
            "code": code,
            "cause": cause,
        }
        return {name: value for name, value in fields.items() if value is not None}


def current_record() -> RequestRecord:
    """The record of the request whose handler is running, or started this task. Outside any, it is a new one
    that is never logged."""
    return _current.get() or RequestRecord("", "", {})


@contextmanager
def recording(method: str, path: str, headers: Mapping[str, str]) -> Iterator[RequestRecord]:
    """The record of a call that is not an HTTP request of its own. Enter the block in the call's own task."""
    record = RequestRecord(method, path, headers)
    token = _current.set(record)
    status = 500
    try:
        yield record
        status = 200
    except (asyncio.CancelledError, ConnectionError):
        status = CLIENT_LEFT if record.finish_reason is None else 200
        raise
    finally:
        _current.reset(token)
        record.end(status)


def log_requests(app: web.Application) -> None:
    """Gives each request of `app` a record, and each response its request's id."""
    app.middlewares.insert(0, _keep_record)
    app.on_response_prepare.append(_echo_id)


@web.middleware
async def _keep_record(request: web.Request, handler: Handler) -> web.StreamResponse:
    record = RequestRecord(request.method, request.path, request.headers, request.remote)
    _current.set(record)  # It stays set, because aiohttp may send the response after this returns.
    status = 500
    try:
        response = await handler(request)
        left = request.transport is None or request.transport.is_closing()
        status = CLIENT_LEFT if left and record.finish_reason is None else response.status
        return response
    except asyncio.CancelledError:
        status = CLIENT_LEFT if record.finish_reason is None else 200
        raise
    finally:
        record.end(status)


async def _echo_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[ID_HEADER] = current_record().id
