"""Keeps the replica pool up to date, by running discovery and a monitor for each replica."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from shunter.http.protocol import Status
from shunter.router.options import RouterOptions
from shunter.router.replicas.addresses import Address
from shunter.router.replicas.discovery import Discovery
from shunter.router.replicas.load import MAX_REPLICAS, LoadTable
from shunter.router.replicas.replica import Replica
from shunter.router.replicas.replica_client import ReplicaClient
from shunter.router.replicas.replica_monitor import ReplicaMonitor
from shunter.router.replicas.replica_pool import ReplicaPool
from shunter.router.replicas.scaling import PrefillMeter

# Start-up waits only this long for first answers, since a replica may be frozen or unreachable.
FIRST_ANSWER_SECONDS = 2

log = logging.getLogger(__name__)


class HealthChecker:
    def __init__(
        self,
        discovery: Discovery,
        pool: ReplicaPool,
        client: ReplicaClient,
        meter: PrefillMeter,
        loads: LoadTable,
        options: RouterOptions,
    ) -> None:
        # This is set once the replicas listed at start-up have had time to answer.
        self.initial_check_done = asyncio.Event()
        self._discovery = discovery
        self._pool = pool
        self._client = client
        self._meter = meter
        self._loads = loads
        self._overflowed = False
        self._options = options

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                monitors = []
                for address in await self._update_listing(await self._discovery.discover()):
                    replica = self._pool.replicas[address]
                    monitors.append(
                        ReplicaMonitor(replica, self._pool, self._client, self._on_status, self._options)
                    )
                    tasks.create_task(self._watch(address, monitors[-1]))
                if not self.initial_check_done.is_set():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(FIRST_ANSWER_SECONDS):
                            for monitor in monitors:
                                await monitor.has_dialled.wait()
                self.initial_check_done.set()
                await asyncio.sleep(self._options.discovery_seconds)

    async def _update_listing(self, addresses: list[Address]) -> list[Address]:
        """Marks each replica as listed or not, and returns the addresses that are new."""
        replicas = self._pool.replicas
        listed = dict.fromkeys(addresses)
        new = [address for address in listed if address not in replicas]
        loads = await self._loads.claim([f"{address.role} {address.url}" for address in new])
        for address, load in zip(new, loads, strict=True):
            if load:
                replicas[address] = Replica(address, load)
            elif not self._overflowed:
                self._overflowed = True
                log.error("A router takes at most %d replicas, so %s is left out", MAX_REPLICAS, address.url)
        for address, replica in replicas.items():
            replica.listed = address in listed
        self._pool.changed()
        return [address for address in new if address in replicas]

    async def _watch(self, address: Address, monitor: ReplicaMonitor) -> None:
        await monitor.run()
        replica = self._pool.replicas.pop(address)
        self._loads.release(replica.load)
        self._pool.changed()
        log.info("The %s has left", replica.with_url())

    def _on_status(self, replica: Replica, status: Status) -> None:
        before, was_down = replica.status, replica.problem is not None
        replica.update(status)
        if replica.role == "prefill":
            self._meter.record(status)
        if was_down or before.draining != status.draining:
            self._pool.changed()
        else:
            self._pool.on_capacity()
