"""The errors of the Responses API."""

import msgspec

from shunter.api.agents.blocks import named_event
from shunter.http.errors import OPENAI_ERRORS, ApiError, ErrorFormat

# A router does not read the events that it forwards, so an error takes a number above any of theirs.
LAST_SEQUENCE_NUMBER = 2**31 - 1


def needs_state(what: str, *, status: int = 400, param: str | None = None) -> ApiError:
    message = f"{what} needs stored state, but this server is stateless: send the whole conversation as input"
    return ApiError(status, message, param=param, code="unsupported_parameter" if param else None)


def _event(error: ApiError) -> bytes:
    """The event's own fields are flat, but OpenAI's client raises an exception only for a nested `error`."""
    flat = {"type": "error", "code": error.code, "message": error.message, "param": error.param}
    nested = msgspec.json.decode(OPENAI_ERRORS.body(error))
    return named_event(flat | {"sequence_number": LAST_SEQUENCE_NUMBER} | nested)


RESPONSES_ERRORS = ErrorFormat(body=OPENAI_ERRORS.body, event=_event)
