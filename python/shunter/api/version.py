"""vLLM's route for the server's version."""

from functools import cache
from importlib import metadata

from aiohttp import web

from shunter.api.neutral.adapter import Api


@cache
def _version() -> str:
    return metadata.version("shunter")


async def _get_version(request: web.Request) -> web.Response:
    return web.json_response({"version": _version()})


API = Api(routes=[], local_routes=[web.get("/version", _get_version)])
