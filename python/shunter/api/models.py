"""The routes that list the served models, which the clients of every API share."""

import time
from collections.abc import Callable, Mapping

from aiohttp import web

from shunter.api.neutral.request import check_model_name
from shunter.text.messages import JsonObject


def model_routes(served: Callable[[], Mapping[str, int]]) -> list[web.RouteDef]:
    """`served` returns the context length of each model, by name. It may raise ApiError."""
    created = int(time.time())

    def card(name: str, max_model_len: int) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "shunter",
            "max_model_len": max_model_len,
        }

    async def list_models(request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [card(*model) for model in served().items()]})

    async def get_model(request: web.Request) -> web.Response:
        name, lengths = request.match_info["name"], served()
        check_model_name(name, lengths)
        return web.json_response(card(name, lengths[name]))

    return [web.get("/v1/models", list_models), web.get("/v1/models/{name:.+}", get_model)]
