"""Lets the pages of chosen origins call the API from a browser (cross-origin resource sharing, CORS)."""

import re
from collections.abc import Collection, Iterable
from urllib.parse import urlsplit

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from shunter._core import InvalidInput
from shunter.http import protocol
from shunter.http.errors import OPENAI_ERRORS, ApiError, as_api_error

ANY_ORIGIN = "*"
DEFAULT_PORTS = {"http": 80, "https": 443}
EXPOSED_HEADERS = "Retry-After, X-Request-Id"
PREFLIGHT_SECONDS = "600"  # A browser may reuse a preflight's answer for this long.
_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, -]+", re.ASCII)


def normalize_origins(origins: Iterable[str]) -> list[str]:
    """Spells each origin as browsers do, since they are compared as text."""
    return [origin if origin == ANY_ORIGIN else _normalize(origin) for origin in origins]


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    def allowed(request: web.Request) -> str | None:
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is None or request.path.startswith(protocol.PREFIX):
            return None
        return next((name for name in origins if name in (origin, ANY_ORIGIN)), None)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != hdrs.METH_OPTIONS or hdrs.ACCESS_CONTROL_REQUEST_METHOD not in request.headers:
            return await handler(request)
        if not allowed(request):
            origin = request.headers.get(hdrs.ORIGIN, "")[:100]
            message = f"the origin {origin!r} may not call this route; see --allowed-origins"
            return OPENAI_ERRORS.response(as_api_error(ApiError(403, message), request))
        headers = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": PREFLIGHT_SECONDS}
        # Clients add headers of their own, and a wildcard would not cover Authorization.
        if _HEADER_NAMES.fullmatch(names := request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")):
            headers["Access-Control-Allow-Headers"] = names
        return web.Response(headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, "Origin")  # Or a cache could give one origin another's answer.
        if origin := allowed(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = EXPOSED_HEADERS

    # This goes before the check of the API key, since a browser sends none with a preflight.
    app.middlewares.insert(0, answer_preflight)
    # A middleware would be too late for a stream, whose headers go out before its handler returns.
    app.on_response_prepare.append(add_headers)


def _normalize(origin: str) -> str:
    try:
        url = urlsplit(origin.strip().lower().removesuffix("/"))
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError:
        host = ""
    if not host or not url.scheme or url.path or re.search(r"[*@?#,\s]", origin.strip()):
        raise InvalidInput(
            f"--allowed-origins takes '*' or origins such as https://example.com:8443, but got {origin!r}"
        )
    host = f"[{host}]" if ":" in host else host
    return f"{url.scheme}://{host}" + ("" if port in (None, DEFAULT_PORTS.get(url.scheme)) else f":{port}")
