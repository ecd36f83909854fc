"""Keeps the links to one replica open, and finds out whether it lives."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from aiohttp import ClientWebSocketResponse

from shunter.http.protocol import CacheChanges, Status
from shunter.router.options import RouterOptions
from shunter.router.replicas.failures import ReplicaError
from shunter.router.replicas.replica import Replica
from shunter.router.replicas.replica_client import NOT_A_REPLICA, ReplicaClient, hang_up
from shunter.router.replicas.replica_link import ReplicaLink
from shunter.router.replicas.replica_pool import ReplicaPool

DIALS_PER_FRONT = 8  # The replica picks each connection's front process, so a dial may meet a known one.
UNLISTED = "it is no longer listed"


class ReplicaMonitor:
    """Any data is a sign of life. Polls bring the status, and make data on a link that is idle."""

    def __init__(
        self,
        replica: Replica,
        pool: ReplicaPool,
        client: ReplicaClient,
        on_status: Callable[[Replica, Status], None],
        options: RouterOptions,
    ) -> None:
        self.has_dialled = asyncio.Event()
        self._replica = replica
        self._pool = pool
        self._client = client
        self._on_status = on_status
        self._timeout = options.health_timeout
        self._poll_seconds = min(options.poll_seconds, options.health_timeout / 4)
        self._silent = f"it has been silent for {self._timeout:g} s"
        self._tasks = asyncio.TaskGroup()
        self._carriers: dict[ReplicaLink, asyncio.Task[None]] = {}
        self._dialling: asyncio.Task[None] | None = None
        self._may_redial = False

    async def run(self) -> None:
        """Returns once the replica is no longer listed, and has none of this router's work."""
        replica = self._replica
        async with self._tasks:
            while replica.listed or replica.load.own:
                for link in list(replica.links.values()):
                    # Silence is counted in rounds and not read from the clock, so a router that was busy or
                    # suspended blames no replica.
                    link.silence = 0 if link.heard else link.silence + self._poll_seconds
                    link.heard = False
                    if link.silence >= self._timeout:
                        replica.is_reconnecting = len(replica.links) > 1  # Another front may answer the poll.
                        self._drop(link, self._silent)
                        self._pool.on_capacity()
                self._may_redial = True
                self._poll_and_dial()
                await asyncio.sleep(self._poll_seconds)
            self._pool.mark_down(replica, UNLISTED)
            replica.queries.interrupt(ReplicaError(replica, UNLISTED))
            for task in filter(None, (self._dialling, *self._carriers.values())):
                task.cancel()

    def _poll_and_dial(self) -> None:
        replica = self._replica
        for link in replica.links.values():
            if not link.is_polling:
                if self._gives_status(link):
                    replica.load.begin_poll()
                link.poll()
        if len(replica.links) < replica.status.fronts and (self._dialling is None or self._dialling.done()):
            self._dialling = self._tasks.create_task(self._dial())

    def _gives_status(self, link: ReplicaLink) -> bool:
        return link is next(iter(self._replica.links.values()), None)

    async def _dial(self) -> None:
        replica = self._replica
        # These stay open for now, since a replica gives a connection to the front process with the fewest.
        spare: list[ClientWebSocketResponse] = []
        try:
            async with asyncio.timeout(self._timeout):
                if not replica.links:
                    await self._client.check(replica)
                while len(replica.links) < replica.status.fronts > len(spare) / DIALS_PER_FRONT:
                    spare.append(socket := await self._client.connect(replica))
                    status = await self._client.greeting(replica, socket)
                    if status.instance != replica.status.instance:
                        for link in list(replica.links.values()):
                            self._drop(link, "it has restarted")
                    if status.front not in replica.links:
                        self._add(spare.pop(), status)
        except (ReplicaError, TimeoutError) as error:
            if not replica.links:
                replica.is_reconnecting = False
                cause = error.cause if isinstance(error, ReplicaError) else self._silent
                self._pool.mark_down(replica, cause)
                self._pool.on_capacity()
        finally:
            self.has_dialled.set()
            await asyncio.gather(*map(hang_up, spare))

    def _add(self, socket: ClientWebSocketResponse, status: Status) -> None:
        def on_status(status: Status) -> None:
            if self._gives_status(link):
                self._on_status(self._replica, status)
                # A link that takes over from a lost one goes on from the version that has arrived.
                if status.reports_cache and not link.is_watching:
                    link.watch_cache(self._replica.cache.version)

        def on_changes(changes: CacheChanges) -> None:
            if status.instance == self._replica.status.instance:
                self._replica.cache.apply(changes)

        link = self._replica.links[status.front] = ReplicaLink(socket, status.front, on_status, on_changes)
        self._carriers[link] = self._tasks.create_task(self._carry(link, socket))
        if self._gives_status(link):
            self._replica.load.begin_poll()
        on_status(status)

    async def _carry(self, link: ReplicaLink, socket: ClientWebSocketResponse) -> None:
        try:
            cause = NOT_A_REPLICA
            with suppress(msgspec.DecodeError, UnicodeError):
                await link.run()
                cause = "its connection broke"
            del self._carriers[link]
            self._replica.is_reconnecting = True
            self._drop(link, cause)
            if self._may_redial:  # This holds once a round, since a link may break as soon as it is made.
                self._may_redial = False
                self._poll_and_dial()
        finally:
            await hang_up(socket)

    def _drop(self, link: ReplicaLink, cause: str) -> None:
        """The replica's other links keep their calls, but it gets no new ones until it has answered."""
        replica = self._replica
        del replica.links[link.front]
        if carrier := self._carriers.pop(link, None):
            carrier.cancel()
        self._pool.mark_down(replica, cause)
        for call in link.calls.values():
            call.deliver(ReplicaError(replica, cause))
        if not replica.links:
            replica.queries.interrupt(ReplicaError(replica, cause))
