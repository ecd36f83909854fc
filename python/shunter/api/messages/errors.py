"""Errors in Anthropic's shape."""

from msgspec.json import encode

from shunter.api.agents.blocks import named_event
from shunter.http.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, ErrorFormat
from shunter.text.context_overflow import ContextOverflow
from shunter.text.messages import JsonObject

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _fields(error: ApiError) -> JsonObject:
    kind = TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if error.code == CONTEXT_LENGTH_EXCEEDED:  # Agents shorten their history when they see these words.
        sizes = ContextOverflow.sizes_in(message)
        # One token of the context is kept for the answer.
        detail = message if sizes is None else f"{sizes[0]} tokens > {sizes[1] - 1} maximum"
        message = f"prompt is too long: {detail}"
    return {"type": "error", "error": {"type": kind, "message": message}}


ANTHROPIC_ERRORS = ErrorFormat(
    body=lambda error: encode(_fields(error)), event=lambda error: named_event(_fields(error))
)
