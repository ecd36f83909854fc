"""Gives each request a slot in a decoder's batch, in order of arrival."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager

from shunter.http.errors import ApiError
from shunter.router.options import RouterOptions
from shunter.router.replica import Replica
from shunter.router.replica_pool import ReplicaPool


class Slot:
    """A request's share of a decoder's batch: one sequence, until its prefill requests show more."""

    def __init__(self, decoder: Replica) -> None:
        self.decoder = decoder
        self.size = 1
        self._sequences: set[int] = set()
        decoder.load.add(1)
        decoder.last_chosen = time.monotonic()

    def add_sequence(self, sequence: int) -> None:
        self._sequences.add(sequence)
        if len(self._sequences) > self.size:
            self.size += 1
            self.decoder.load.add(1)


_Waiter = asyncio.Future[Slot | ApiError]


class Admission:
    def __init__(self, pool: ReplicaPool, options: RouterOptions) -> None:
        self.running = 0
        self._pool = pool
        self._options = options
        self._retries: OrderedDict[_Waiter, Set[str]] = OrderedDict()
        self._arrivals: OrderedDict[_Waiter, Set[str]] = OrderedDict()
        pool.on_capacity = self._admit

    @property
    def waiting(self) -> int:
        return len(self._retries) + len(self._arrivals)

    def cap(self, decoder: Replica) -> int:
        return self._options.max_batch_size or max(decoder.status.max_num_seqs, 1)

    @asynccontextmanager
    async def slot(self, tried: Set[str]) -> AsyncIterator[Slot]:
        """`tried` holds the instances that failed this request. A retry goes ahead of new arrivals."""
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        queue = self._retries if tried else self._arrivals
        queue[waiter] = tried
        try:
            self._admit()
            if not waiter.done():
                await self._wait(waiter, is_new=not tried)
            if isinstance(slot := waiter.result(), ApiError):
                raise slot
            yield slot
        finally:
            queue.pop(waiter, None)
            if waiter.done() and isinstance(slot := waiter.result(), Slot):
                self.running -= 1
                slot.decoder.load.remove(slot.size)
                self._admit()

    async def _wait(self, waiter: _Waiter, *, is_new: bool) -> None:
        limit, seconds = self._options.max_waiting_requests, self._options.queue_timeout
        if is_new and self.waiting > limit:
            message = f"every decoder is full, and the router's queue is at its limit of {limit} requests"
            raise ApiError(429, message, code="queue_full")
        await asyncio.wait([waiter], timeout=seconds)  # Unlike a plain await, this never cancels `waiter`.
        if not waiter.done():
            raise ApiError(503, f"every decoder stayed full for {seconds:g} s", code="queue_timeout")

    def _admit(self) -> None:
        error = self._pool.unusable() if self.waiting and not self._pool.decoders else None
        while queue := self._retries or self._arrivals:
            waiter, tried = next(iter(queue.items()))
            if error:
                waiter.set_result(error)
            elif decoder := self._choose(tried):
                self.running += 1
                waiter.set_result(Slot(decoder))
            else:
                return
            del queue[waiter]

    def _choose(self, tried: Set[str]) -> Replica | None:
        return min(
            (decoder for decoder in self._pool.decoders if decoder.load.total < self.cap(decoder)),
            key=lambda decoder: (decoder.status.instance in tried, decoder.load.total, decoder.last_chosen),
            default=None,
        )
