"""The base of the prefiller's and the decoder's routes: the status that a router polls, and its links."""

from abc import ABC, abstractmethod
from typing import Literal, cast

import msgspec
from aiohttp import web

from shunter import _core
from shunter.generation.model import Model
from shunter.http import protocol
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.server.disaggregation.cache_reports import has_report
from shunter.server.disaggregation.router_link import Call, RouterLink, check_version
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
        self._text_settings = model.text_settings
        self._reports_cache = has_report(model.engine)

    def table(self) -> list[web.RouteDef]:
        return [web.get(protocol.STATUS_PATH, self._report), web.get(protocol.LINK_PATH, self._link)]

    @abstractmethod
    async def run_call(self, call: Call, message: protocol.Generate | protocol.Fill) -> None:
        """Sends the call's answer, or raises its error."""

    @abstractmethod
    def on_handoff_events(self, events: list[_core.HandoffEvent]) -> None: ...

    @abstractmethod
    def close(self, error: ApiError) -> None:
        """Fails the work in progress with `error`."""

    def status(self) -> protocol.Status:
        info, stats, shared = self._info, self._engine.stats(), self._lifecycle.shared
        return protocol.Status(
            protocol=protocol.VERSION,
            role=cast(Literal["prefill", "decode"], info.role.name),
            instance=shared.instance,
            front=shared.index,
            fronts=shared.process_count,
            draining=self._lifecycle.draining or self._lifecycle.failure is not None,
            model=self._name,
            aliases=list(self._routes.aliases),
            max_model_len=info.max_model_len,
            settings=info.handoff_settings,
            text_settings=self._text_settings,
            kv_cache_tokens=info.kv_cache_tokens * info.data_parallel_size,
            max_num_seqs=info.max_num_seqs * info.data_parallel_size,
            sequences=stats.running + stats.waiting,
            reports_cache=self._reports_cache,
        )

    async def _report(self, request: web.Request) -> web.Response:
        check_version(request)
        return web.Response(body=msgspec.msgpack.encode(self.status()), headers=BINARY)

    async def _link(self, request: web.Request) -> web.StreamResponse:
        check_version(request)
        return await RouterLink(request, self._engine, self._lifecycle, self.status, self.run_call).serve()
