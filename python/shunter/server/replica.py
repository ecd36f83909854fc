"""The base of the prefiller's and the decoder's routes: the status that a router polls."""

import uuid
from abc import ABC, abstractmethod
from typing import Literal, cast

import msgspec
from aiohttp import web

from shunter import _core
from shunter.generation.model import Model
from shunter.http import protocol
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.server.routes import Routes

BINARY = {"Content-Type": "application/octet-stream"}


class ReplicaRoutes(ABC):
    """Every method runs on the event loop."""

    def __init__(self, model: Model, name: str, lifecycle: Lifecycle, routes: Routes) -> None:
        self._engine = model.engine
        self._info = model.info
        self._name = name
        self._lifecycle = lifecycle
        self._routes = routes
        self._instance = uuid.uuid4().hex

    def table(self) -> list[web.RouteDef]:
        return [web.get(protocol.STATUS_PATH, self._report)]

    @abstractmethod
    def on_handoff_events(self, events: list[_core.HandoffEvent]) -> None: ...

    @abstractmethod
    def close(self, error: ApiError) -> None:
        """Fails the work in progress with `error`."""

    def status(self) -> protocol.Status:
        info, stats = self._info, self._engine.stats()
        return protocol.Status(
            role=cast(Literal["prefill", "decode"], info.role.name),
            instance=self._instance,
            draining=self._lifecycle.draining or self._lifecycle.failure is not None,
            model=self._name,
            max_model_len=info.max_model_len,
            settings=info.handoff_settings,
            kv_cache_tokens=info.kv_cache_tokens * info.data_parallel_size,
            max_num_seqs=info.max_num_seqs * info.data_parallel_size,
            sequences=stats.running + stats.waiting,
        )

    async def _report(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.msgpack.encode(self.status()), headers=BINARY)
