"""Decides when each request's new tokens are written. A write to a socket costs as much as several tokens."""

import time
from collections import OrderedDict
from typing import Protocol

# After a round of writes, the next waits this long for each stream beyond the first few. A few streams
# therefore get every token at once, and many get several in a write.
WAIT_PER_STREAM_SECONDS = 400e-6
UNPACED_STREAMS = 16


class Writer(Protocol):
    def flush(self) -> bool:
        """Does a bounded amount of work, and returns whether more is left."""


class WritePacer:
    """Writers that are due take turns, so one with much to write delays no other."""

    def __init__(self, max_wait_seconds: float) -> None:
        self._max_wait_seconds = max_wait_seconds
        self._waiting: dict[Writer, None] = {}  # This is a set that keeps its order.
        self._due: OrderedDict[Writer, float] = OrderedDict()  # The values say since when.
        self._next_round = 0.0

    def add(self, writer: Writer) -> None:
        """Flushes `writer` in the next round."""
        self._waiting[writer] = None

    def hurry(self, writer: Writer) -> None:
        """Flushes `writer` without waiting for a round."""
        self._due.setdefault(writer, time.monotonic())

    def lag(self) -> float:
        """How long the next writer has waited for its turn."""
        return time.monotonic() - next(iter(self._due.values())) if self._due else 0

    def write(self, seconds: float) -> float | None:
        """Flushes writers for about `seconds` at most. Returns the delay until it must be called again."""
        now, due = time.monotonic(), self._due
        if self._waiting and now >= self._next_round:
            wait = (len(self._waiting) - UNPACED_STREAMS) * WAIT_PER_STREAM_SECONDS
            self._next_round = now + min(wait, self._max_wait_seconds)
            for writer in self._waiting:
                due.setdefault(writer, now)
            self._waiting.clear()
        deadline = now + seconds
        while due and now < deadline:
            writer, _ = due.popitem(last=False)
            if writer.flush():
                due[writer] = now
            now = time.monotonic()
        if due:
            return 0
        return max(self._next_round - now, 0) if self._waiting else None
