"""What an API must provide.

`parse`, `to_request`, `answer` and `whole` run on worker threads. `events` runs on the event loop for every
batch of tokens, so it must be quick. Each may raise ApiError or InvalidInput.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web

from shunter.api.neutral.events import Delta, Generation
from shunter.api.neutral.request import GenerationRequest
from shunter.generation.model import Model
from shunter.http.errors import OPENAI_ERRORS, ErrorFormat
from shunter.http.tenants import CredentialHeader
from shunter.text.messages import JsonObject


class Reply(Protocol):
    """Encodes the output of one request. It gets one call of `whole`, or else is streamed."""

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        """The JSON body of a reply that is not streamed, from all of its tokens."""

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """The server-sent events for the next tokens, which may be none.

        A stream's opening events belong in the first call: until then, a router can still retry the request.
        """

    def last_events(self) -> bytes:
        """The server-sent events that close a stream that did not fail."""


class GenerationBody(Protocol):
    """The parsed body of a request that generates tokens."""

    @property
    def model(self) -> str | None:
        """The name that the client asked for. None or "" accepts the served model."""

    def to_request(self) -> GenerationRequest: ...

    def reply(self, generation: Generation) -> Reply: ...


class QueryBody(Protocol):
    """The parsed body of a request that needs the tokenizer or the chat template, but not the engine."""

    @property
    def model(self) -> str | None: ...

    def answer(self, model: Model) -> JsonObject: ...


@dataclass(frozen=True)
class GenerationRoute:
    path: str
    parse: Callable[[bytes], GenerationBody]


@dataclass(frozen=True)
class QueryRoute:
    path: str
    parse: Callable[[bytes], QueryBody]


@dataclass(frozen=True, kw_only=True)
class Api:
    """All `routes` take POST. A router forwards their bodies unparsed, so only servers call `parse`."""

    routes: Sequence[GenerationRoute | QueryRoute]
    errors: ErrorFormat = OPENAI_ERRORS
    key_header: CredentialHeader | None = None  # Carries a bare API key. A bearer token always works too.
    local_routes: Sequence[web.RouteDef] = ()  # These need no model, so a router answers them itself.
