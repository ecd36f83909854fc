"""Gives each request a slot in a decoder's batch, in order of arrival."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager
from typing import NamedTuple

from shunter.http.errors import ApiError
from shunter.http.shared import SharedNumbers
from shunter.router.affinity import better_decoder, decoder_costs
from shunter.router.body_hints import Hint
from shunter.router.options import RouterOptions
from shunter.router.recovery import Needs
from shunter.router.replicas.cache_mirror import Prompt
from shunter.router.replicas.replica import Replica
from shunter.router.replicas.replica_pool import ReplicaPool

# One of this many quarantined requests runs at a time. More at once would clear them sooner, but would blame
# more of them for the next failure.
QUARANTINE_SHARE = 64
# No process is told when another frees a slot, so one whose requests wait looks this often.
LOOK_SECONDS = 0.005
# Requests in different processes may pass each other by this much, so that they need not take single turns.
ORDER_SLACK_SECONDS = 0.05
ARRIVALS = Needs()


class Slot:
    """A request's share of a decoder's batch: one sequence, until its prefill requests show more."""

    def __init__(self, decoder: Replica) -> None:
        self.decoder = decoder
        self.size = 1
        self._sequences: set[int] = set()
        decoder.last_chosen = time.monotonic()

    @property
    def had_prefill_request(self) -> bool:
        return bool(self._sequences)

    def add_sequence(self, sequence: int) -> None:
        self._sequences.add(sequence)
        if len(self._sequences) > self.size:
            self.size += 1
            self.decoder.load.add(1)


_Waiter = asyncio.Future[Slot | ApiError]


class _Entry(NamedTuple):
    tried: Set[str]
    hint: Hint
    since: float


class Admission:
    """The caps, the queue's limit and its order hold over all of the router's processes."""

    def __init__(self, shared: SharedNumbers, pool: ReplicaPool, options: RouterOptions) -> None:
        self.running = shared.gauge("admission_running")
        self.waiting = shared.gauge("admission_waiting")
        self._shared = shared
        self._pool = pool
        self._options = options
        self._queues: dict[Needs, OrderedDict[_Waiter, _Entry]] = {}
        # Each process publishes how many new requests it has waiting, and since when the first has.
        self._arrivals = shared.gauge("admission_arrivals")
        self._first_arrival = shared.gauge("admission_first_arrival")
        self._quarantined: set[Slot] = set()
        self._all_quarantined = shared.gauge("admission_quarantined")
        self._cleared = shared.counter("admission_cleared")
        self._next_look: asyncio.TimerHandle | None = None
        pool.on_capacity = self._admit

    def cap(self, decoder: Replica) -> int:
        return self._options.max_batch_size or max(decoder.status.max_num_seqs, 1)

    @asynccontextmanager
    async def slot(self, needs: Needs, tried: Set[str], hint: Hint) -> AsyncIterator[Slot]:
        """`tried` holds the instances that failed this request. A retry goes ahead of new arrivals."""
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        queue = self._queues.setdefault(needs, OrderedDict())
        queue[waiter] = _Entry(tried, hint, time.monotonic())
        try:
            self._admit()
            if not waiter.done():
                await self._wait(waiter, needs)
            if isinstance(slot := waiter.result(), ApiError):
                raise ApiError(slot.status, str(slot), code=slot.code)  # A whole queue shares the original.
            yield slot
        finally:
            queue.pop(waiter, None)
            if waiter.done() and isinstance(slot := waiter.result(), Slot):
                self.running.add(-1)
                slot.decoder.load.remove(slot.size)
                self.clear(slot)
            self._admit()

    def move(self, slot: Slot, prompt: Prompt, hint: Hint) -> bool:
        """Gives the slot to another decoder, if the prompt's cached prefixes make that one better."""
        present = slot.decoder
        others = [
            one
            for one in self._pool.decoders
            if one is not present
            and one.answer_settings == present.answer_settings
            and one.load.total < self.cap(one)
        ]
        better = better_decoder(present, others, prompt, is_shared=hint.is_shared) if others else None
        if better is None or not better.load.add(slot.size, self.cap(better)):
            return False
        present.load.remove(slot.size)
        slot.decoder, better.last_chosen = better, time.monotonic()
        self._admit()
        return True

    def clear(self, slot: Slot) -> None:
        """Ends a request's quarantine, so that the next one can run."""
        if slot in self._quarantined:
            self._quarantined.remove(slot)
            self._all_quarantined.add(-1)
            self._cleared.add()
            self._admit()

    async def _wait(self, waiter: _Waiter, needs: Needs) -> None:
        options = self._options
        if not needs.is_retry and self.waiting.total() > (limit := options.max_waiting_requests):
            message = f"every decoder is full, and the router's queue is at its limit of {limit} requests"
            raise ApiError(429, message, code="queue_full")
        seconds = options.resume_timeout if needs.is_resuming else options.queue_timeout
        while True:
            cleared = self._cleared.total()
            await asyncio.wait(
                [waiter], timeout=seconds
            )  # Unlike a plain await, this never cancels `waiter`.
            if waiter.done():
                return
            # The quarantined requests ahead of it have deadlines of their own.
            if not (needs.quarantined and (self._all_quarantined.total() or self._cleared.total() > cleared)):
                raise ApiError(503, f"{self._obstacle(needs)} for {seconds:g} s", code="queue_timeout")

    def _obstacle(self, needs: Needs) -> str:
        if not self._pool.decoders:
            return str(self._pool.unusable())
        if self._candidates(needs):
            return "every decoder stayed full"
        return "no decoder had the weights and settings with which the answer began"

    def _admit(self) -> None:
        for needs in sorted(self._queues, key=lambda needs: not needs.is_retry):
            queue = self._queues[needs]
            may_wait = self._pool.decoders or needs.is_resuming or self._pool.is_reconnecting()
            error = None if may_wait else self._pool.unusable()
            while queue and (outcome := error or self._take_slot(needs, queue)):
                queue.popitem(last=False)[0].set_result(outcome)
            if not queue:
                del self._queues[needs]
        arrivals = self._queues.get(ARRIVALS) or OrderedDict()
        self._first_arrival.set(next((entry.since for entry in arrivals.values()), 0))
        self._arrivals.set(len(arrivals))
        self.waiting.set(sum(map(len, self._queues.values())))
        if self._queues and self._shared.process_count > 1 and self._next_look is None:
            self._next_look = asyncio.get_running_loop().call_later(LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._next_look = None
        self._admit()

    def _take_slot(self, needs: Needs, queue: OrderedDict[_Waiter, _Entry]) -> Slot | None:
        """Returns a slot for the queue's first request, if it may have one."""
        tried, hint, since = next(iter(queue.values()))
        if needs.quarantined and self._all_quarantined.total() * QUARANTINE_SHARE >= len(queue):
            return None
        if needs == ARRIVALS and self._must_give_way(since):
            return None
        decoder = self._choose(needs, tried, hint)
        if decoder is None or not decoder.load.add(1, self.cap(decoder)):
            return None
        self.running.add()
        slot = Slot(decoder)
        if needs.quarantined:
            self._quarantined.add(slot)
            self._all_quarantined.add()
        return slot

    def _must_give_way(self, since: float) -> bool:
        """Whether the free slots are all owed to the queues of processes that have waited longer."""
        queues = enumerate(zip(self._arrivals.parts, self._first_arrival.parts, strict=True))
        owed = sum(
            count
            for index, (count, first) in queues
            if index != self._shared.index and first < since - ORDER_SLACK_SECONDS
        )
        return owed > 0 and owed >= sum(max(self.cap(one) - one.load.total, 0) for one in self._pool.decoders)

    def _candidates(self, needs: Needs) -> list[Replica]:
        return [one for one in self._pool.decoders if needs.answer_settings in (None, one.answer_settings)]

    def _choose(self, needs: Needs, tried: Set[str], hint: Hint) -> Replica | None:
        loads = {one: load for one in self._candidates(needs) if (load := one.load.total) < self.cap(one)}
        if not loads:
            return None
        costs = decoder_costs(loads, {one: hint.tokens_on(one) for one in loads}) if hint.known else loads

        def cost(decoder: Replica) -> tuple[bool, bool, float, float]:
            # A decoder that has just restarted has the fewest streams to lose.
            is_restarted = decoder.url in needs.lost_decoders
            return decoder.status.instance in tried, not is_restarted, costs[decoder], decoder.last_chosen

        return min(costs, key=cost)
