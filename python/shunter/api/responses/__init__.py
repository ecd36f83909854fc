"""OpenAI's Responses API, without stored state."""

from aiohttp import web

from shunter.api.neutral.adapter import Api, GenerationRoute, QueryRoute
from shunter.api.responses.errors import RESPONSES_ERRORS, needs_state
from shunter.api.responses.request import ResponsesRequest
from shunter.http.errors import ApiError


async def _refuse_stored(request: web.Request) -> web.Response:
    raise needs_state(f"{request.method} {request.path[:100]!r}", status=404)


async def _refuse_compaction(request: web.Request) -> web.Response:
    raise ApiError(404, "this server does not compact conversations; have the model write a summary")


API = Api(
    routes=[
        GenerationRoute("/v1/responses", ResponsesRequest.parse),
        QueryRoute("/v1/responses/input_tokens", ResponsesRequest.parse),
    ],
    errors=RESPONSES_ERRORS,
    local_routes=[
        web.post("/v1/responses/compact", _refuse_compaction),
        web.route("*", "/v1/responses/{id:resp_.*}", _refuse_stored),
        web.route("*", "/v1/conversations{rest:(/.*)?}", _refuse_stored),
    ],
)
