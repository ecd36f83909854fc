"""The routes that list the served models, which the clients of every API share."""

import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from aiohttp import web

from shunter.api.neutral.request import check_model_name
from shunter.text.messages import JsonObject

MODELS_PATH = "/v1/models"


def model_routes(served: Callable[[], Mapping[str, int]]) -> list[web.RouteDef]:
    """`served` returns the context length of each model, by name. It may raise ApiError."""
    created = int(time.time())

    def card(name: str, max_model_len: int) -> JsonObject:
        """It has OpenAI's fields, then vLLM's, then Anthropic's."""
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "shunter",
            "max_model_len": max_model_len,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": max_model_len,
        }

    async def list_models(request: web.Request) -> web.Response:
        cards = [card(*model) for model in served().items()]
        ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]} if cards else {}
        return web.json_response({"object": "list", "data": cards, "has_more": False} | ends)

    async def get_model(request: web.Request) -> web.Response:
        name, lengths = request.match_info["name"], served()
        check_model_name(name, lengths)
        return web.json_response(card(name, lengths[name]))

    return [web.get(MODELS_PATH, list_models), web.get(MODELS_PATH + "/{name:.+}", get_model)]
