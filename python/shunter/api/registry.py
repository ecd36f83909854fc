"""The one list of APIs, and the routes and middleware that a server or a router makes of it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Middleware

from shunter.api import chat, completions, messages, responses, tokenize, version
from shunter.api.models import MODELS_PATH
from shunter.api.neutral.adapter import Api, GenerationRoute, QueryRoute
from shunter.http.errors import ErrorFormat
from shunter.http.middleware import render_errors, require_api_key

APIS: list[Api] = [
    completions.API,
    chat.API,
    responses.API,
    messages.API,
    tokenize.API,
    version.API,
]

GenerationHandler = Callable[[GenerationRoute, ErrorFormat, web.Request], Awaitable[web.StreamResponse]]
QueryHandler = Callable[[QueryRoute, web.Request], Awaitable[web.StreamResponse]]


def api_routes(generate: GenerationHandler, query: QueryHandler, *, prefix: str = "") -> list[web.RouteDef]:
    """Binds every API's routes to the two handlers. `generate` gets the API's error format because a
    stream can fail after its status has gone out, where no middleware can answer."""
    local = [] if prefix else [route for api in APIS for route in api.local_routes]
    return local + [
        web.post(
            prefix + route.path,
            partial(generate, route, api.errors)
            if isinstance(route, GenerationRoute)
            else partial(query, route),
        )
        for api in APIS
        for route in api.routes
    ]


def api_middlewares(api_keys: Sequence[str]) -> list[Middleware]:
    """Gives each route its API's error format and, if there are `api_keys`, its way of sending a key."""
    by_path = {route.path: api for api in APIS for route in api.routes}
    middlewares = [render_errors({path: api.errors for path, api in by_path.items()})]
    if api_keys:
        key_headers = {path: api.key_header for path, api in by_path.items() if api.key_header}
        key_headers[MODELS_PATH] = "X-Api-Key"  # Anthropic's clients list the models there too.
        middlewares.append(require_api_key(api_keys, key_headers))
    return middlewares
