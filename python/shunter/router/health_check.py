"""Keeps the replica pool up to date, by running discovery and polling each replica's status."""

import asyncio
import itertools
import logging
from typing import NoReturn

from shunter.http.protocol import Status
from shunter.router.addresses import Address
from shunter.router.discovery import Discovery
from shunter.router.failures import ReplicaError
from shunter.router.options import RouterOptions
from shunter.router.replica import Replica
from shunter.router.replica_client import ReplicaClient
from shunter.router.replica_pool import ReplicaPool
from shunter.router.scaling import PrefillMeter

# Start-up waits only this long for first polls: a replica that is loading its model accepts connections, but
# answers much later.
FIRST_ANSWER_SECONDS = 2

log = logging.getLogger(__name__)


class HealthChecker:
    def __init__(
        self,
        discovery: Discovery,
        pool: ReplicaPool,
        client: ReplicaClient,
        meter: PrefillMeter,
        options: RouterOptions,
    ) -> None:
        # This is set once the replicas listed at start-up have had time to answer.
        self.initial_check_done = asyncio.Event()
        self._discovery = discovery
        self._pool = pool
        self._client = client
        self._meter = meter
        self._numbers = itertools.count(1)
        self._discovery_seconds = options.discovery_seconds
        self._health_timeout = options.health_timeout
        self._poll_seconds = min(options.poll_seconds, options.health_timeout / 4)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                first_polls = []
                for address in self._update_listing(await self._discovery.discover()):
                    first_polls.append(asyncio.get_running_loop().create_future())
                    tasks.create_task(self._poll_replica(address, first_polls[-1]))
                if first_polls and not self.initial_check_done.is_set():
                    await asyncio.wait(first_polls, timeout=FIRST_ANSWER_SECONDS)
                self.initial_check_done.set()
                await asyncio.sleep(self._discovery_seconds)

    def _update_listing(self, addresses: list[Address]) -> list[Address]:
        """Marks each replica as listed or not, and returns the addresses that are new."""
        replicas = self._pool.replicas
        listed = dict.fromkeys(addresses)
        new = [address for address in listed if address not in replicas]
        replicas |= {address: Replica(address, next(self._numbers)) for address in new}
        for address, replica in replicas.items():
            replica.listed = address in listed
        self._pool.changed()
        return new

    async def _poll_replica(self, address: Address, first_poll: asyncio.Future[None]) -> None:
        replica = self._pool.replicas[address]
        # Silence is summed from timeouts, not read from the clock, so a router that was suspended blames no
        # replica.
        silence = 0.0
        while replica.listed or replica.load.own:
            pause = self._poll_seconds
            try:
                replica.load.begin_poll()
                async with asyncio.timeout(self._health_timeout / 2):
                    status = await self._client.status(replica)
                self._on_status(replica, status)
                silence = 0
            except TimeoutError:
                silence += self._health_timeout / 2
                pause = 0
                if silence >= self._health_timeout:
                    self._pool.mark_down(replica, f"it has been silent for {self._health_timeout:g} s")
            except ReplicaError as failure:
                silence += pause
                self._pool.mark_down(replica, failure.cause)
            if silence >= self._health_timeout:
                replica.calls.interrupt(ReplicaError(replica, str(replica.problem)))
            if not first_poll.done():
                first_poll.set_result(None)
            await asyncio.sleep(pause)
        del self._pool.replicas[address]
        self._pool.changed()
        log.info("The %s has left", replica.with_url())

    def _on_status(self, replica: Replica, status: Status) -> None:
        before, was_down = replica.status, replica.problem is not None
        restarted = before.instance not in ("", status.instance)
        if restarted:
            # Calls to the old process may still be open: a host that lost power closes no connections.
            replica.calls.interrupt(ReplicaError(replica, "it has restarted"))
        replica.update(status)
        if replica.role == "prefill":
            self._meter.record(status)
        if was_down or restarted or before.draining != status.draining:
            self._pool.changed()
        else:
            self._pool.on_capacity()
