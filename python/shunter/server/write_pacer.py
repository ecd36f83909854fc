"""Decides when each request's new tokens are written. A write to a socket costs as much as several tokens."""

import time
from collections import OrderedDict
from typing import Protocol

# The event loop is under load if a write for each token would take more than this share of its time.
LOADED_SHARE = 0.6
WRITE_SECONDS = 20e-6  # This is for one token and a write of its own. Writes that are slower count in full.
BURST_SECONDS = 0.05  # So much work beyond the share is not yet load.
# Under load, the next round of writes waits this long for each stream of the last, beyond the first few.
WAIT_PER_STREAM_SECONDS = 150e-6
UNPACED_STREAMS = 16


class Writer(Protocol):
    def flush(self) -> bool:
        """Does a bounded amount of work, and returns whether more is left."""


class WritePacer:
    """Writers that are due take turns, so one with much to write delays no other.

    A model that runs on the CPU could use any time that writes take, so `cpu_model` always counts as load.
    """

    def __init__(self, max_wait_seconds: float, *, cpu_model: bool = False) -> None:
        self._max_wait_seconds = max_wait_seconds
        self._cpu_model = cpu_model
        self._excess_seconds = 0.0  # This is a leaky bucket of work, which drains at LOADED_SHARE.
        self._counted_at = 0.0
        self._waiting: dict[Writer, None] = {}  # This is a set that keeps its order.
        self._due: OrderedDict[Writer, float] = OrderedDict()  # The values say since when.
        self._next_round = 0.0

    def add(self, writer: Writer) -> None:
        """Flushes `writer` in the next round."""
        self._waiting[writer] = None

    def hurry(self, writer: Writer) -> None:
        """Flushes `writer` without waiting for a round."""
        self._due.setdefault(writer, time.monotonic())

    def count(self, writes: int) -> None:
        """Notes that new tokens would take so many writes if none of them waited."""
        self._add_work(writes * WRITE_SECONDS, time.monotonic())

    def lag(self) -> float:
        """How long the next writer has waited for its turn."""
        return time.monotonic() - next(iter(self._due.values())) if self._due else 0

    def write(self, seconds: float) -> float | None:
        """Flushes writers for about `seconds` at most. Returns the delay until it must be called again."""
        now, due = time.monotonic(), self._due
        if self._waiting and now >= self._next_round:
            loaded = self._cpu_model or self._excess_seconds > BURST_SECONDS
            wait = (len(self._waiting) - UNPACED_STREAMS) * WAIT_PER_STREAM_SECONDS if loaded else 0
            self._next_round = now + min(wait, self._max_wait_seconds)
            for writer in self._waiting:
                due.setdefault(writer, now)
            self._waiting.clear()
        start, deadline, flushes = now, now + seconds, 0
        while due and now < deadline:
            writer, _ = due.popitem(last=False)
            if writer.flush():
                due[writer] = now
            now = time.monotonic()
            flushes += 1
        self._add_work(max(now - start - flushes * WRITE_SECONDS, 0), start)
        if due:
            return 0
        return max(self._next_round - now, 0) if self._waiting else None

    def _add_work(self, seconds: float, now: float) -> None:
        left = max(self._excess_seconds - (now - self._counted_at) * LOADED_SHARE, 0)
        self._excess_seconds, self._counted_at = min(left + seconds, 2 * BURST_SECONDS), now
