"""How much work each replica has: sequences on a decoder, tokens to compute on a prefiller."""

import asyncio
import hashlib
import math
from collections.abc import Sequence

from shunter.http.shared import Number, SharedNumbers

MAX_REPLICAS = 2048
# A process that keeps the table locked for all these tries has stalled.
LOCK_TRIES = 100
LOCK_RETRY_SECONDS = 0.01


class Load:
    """This router's share is exact at all times, over all of its processes. The other routers' is as old as
    the last poll."""

    def __init__(self, place: int, held: Number, added: Number) -> None:
        self.place = place  # This is the replica's index in the LoadTable.
        self.own = 0  # This is the share of this process.
        self._held = held
        self._added = added
        self._foreign = 0.0
        self._ended_before_poll = 0.0

    @property
    def total(self) -> float:
        return self._held.total() + self._foreign

    def add(self, amount: int, limit: float = math.inf) -> bool:
        """Returns False, and adds nothing, if the total would pass `limit`."""
        if not self._held.try_add(amount, limit - self._foreign):
            return False
        self.own += amount
        self._added.add(amount)
        return True

    def remove(self, amount: int) -> None:
        self.own -= amount
        self._held.add(-amount)

    def begin_poll(self) -> None:
        self._ended_before_poll = self._added.total() - self._held.total()

    def end_poll(self, reported: int) -> None:
        # The report may count any of our work that existed during the poll. Taking work that has since
        # ended for another router's would leave its place empty until the next poll.
        self._foreign = max(reported - (self._added.total() - self._ended_before_poll), 0)


class LoadTable:
    """Gives a replica the same place in each of the router's processes, for as long as one knows it."""

    def __init__(self, shared: SharedNumbers) -> None:
        self._shared = shared
        self._keys = shared.gauges("replica_keys", MAX_REPLICAS)
        self._held = shared.gauges("replica_loads", MAX_REPLICAS)
        self._added = shared.counters("replica_loads_added", MAX_REPLICAS)

    async def claim(self, names: Sequence[str]) -> list[Load | None]:
        """A name gets None if the table is full."""
        loads: list[Load | None] = []
        for _ in range(LOCK_TRIES):
            self._shared.run_unless_locked(lambda: loads.extend(map(self._place, names)))
            if len(loads) == len(names):
                return loads
            await asyncio.sleep(LOCK_RETRY_SECONDS)
        # At worst, two replicas share a place. That is better than not using new replicas at all.
        return list(map(self._place, names))

    def release(self, load: Load) -> None:
        self._keys.own[load.place] = 0

    def _place(self, name: str) -> Load | None:
        key, totals = exact_digest(name.encode()), self._keys.totals()
        known = (place for place, total in enumerate(totals) if total and key in self._keys.at(place).parts)
        free = (place for place, total in enumerate(totals) if not total)
        if (place := next(known, next(free, None))) is None:
            return None
        self._keys.own[place] = key
        return Load(place, self._held.at(place), self._added.at(place))


def exact_digest(data: bytes) -> float:
    """A positive hash that a shared number, which is a double, holds exactly."""
    return float(int.from_bytes(hashlib.sha256(data).digest()[:6]) + 1)
