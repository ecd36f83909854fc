"""Numbers that all front processes of a server can read, for its metrics and its limits.

They lie in memory that has no name in any file system, so only a process that inherits it can reach it. Each
process writes a row of its own, so a write takes no lock, and a process that dies leaves none held.
"""

import fcntl
import mmap
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import msgspec

from shunter._core import Error

DIRECTORY_BYTES = 1 << 16
# A row has the counters, and then the gauges. Pages that nobody writes take no memory.
COUNTERS = 1 << 13
GAUGES = 1 << 13
ROW = COUNTERS + GAUGES
NUMBER_BYTES = 8
HINTS = 1 << 21


class _Directory(msgspec.Struct):
    instance: str
    places: dict[str, int] = {}  # Where each name's numbers start in a row.
    next_counter: int = 0
    next_gauge: int = COUNTERS


class Number:
    """The sum of one part from each process. Within a process, only one thread may change it."""

    __slots__ = ("_index", "parts")

    def __init__(self, parts: "memoryview[float]", index: int) -> None:
        self.parts = parts  # [process]
        self._index = index

    def add(self, amount: float = 1) -> None:
        self.parts[self._index] += amount

    def set(self, part: float) -> None:
        self.parts[self._index] = part

    def total(self) -> float:
        return sum(self.parts)

    def try_add(self, amount: float, limit: float) -> bool:
        """Adds `amount`, unless the total would pass `limit`. It adds before it looks, so that two processes
        which try at once see each other."""
        self.add(amount)
        if self.total() <= limit:
            return True
        self.add(-amount)
        return False


class Numbers:
    """An array of Numbers."""

    __slots__ = ("_from_first", "_index", "_rows", "own")

    def __init__(self, from_first: "memoryview[float]", count: int, index: int) -> None:
        self._from_first = from_first
        self._index = index
        self._rows = [from_first[start : start + count] for start in range(0, len(from_first), ROW)]
        self.own = self._rows[index]  # This process's parts, to write to.

    def at(self, position: int) -> Number:
        return Number(self._from_first[position::ROW], self._index)

    def totals(self) -> list[float]:
        return list(map(sum, zip(*(row.tolist() for row in self._rows), strict=True)))


class SharedNumbers:
    """Processes that ask for the same name get the same number. Ask at start-up, since that takes a lock."""

    def __init__(self, descriptor: int, process_count: int, index: int) -> None:
        """Maps what `create` made, and takes the descriptor over."""
        self.descriptor = descriptor
        self.process_count = process_count
        self.index = index
        weakref.finalize(self, os.close, descriptor)
        self._memory = mmap.mmap(descriptor, 0)
        rows_end = DIRECTORY_BYTES + process_count * ROW * NUMBER_BYTES
        self._numbers = memoryview(self._memory)[DIRECTORY_BYTES:rows_end].cast("d")
        # Any process writes any of these words, so they suit only what does no harm if it is overwritten.
        self.hints = memoryview(self._memory)[rows_end:].cast("Q")
        with self.locked():
            self.instance = self._read_directory().instance  # This id is new with each start of the server.

    @classmethod
    def create(cls, process_count: int = 1) -> Self:
        descriptor = os.memfd_create("shunter-numbers")
        os.ftruncate(descriptor, DIRECTORY_BYTES + (process_count * ROW + HINTS) * NUMBER_BYTES)
        os.pwrite(descriptor, msgspec.json.encode(_Directory(uuid.uuid4().hex)), 0)
        return cls(descriptor, process_count, 0)

    def counter(self, name: str) -> Number:
        """A process's part outlives it, so the total never falls."""
        return Number(self._numbers[self._place(name, 1, gauge=False) :: ROW], self.index)

    def gauge(self, name: str) -> Number:
        """For what a process holds: its part returns to 0 when it dies."""
        return Number(self._numbers[self._place(name, 1, gauge=True) :: ROW], self.index)

    def counters(self, name: str, count: int) -> Numbers:
        return self._array(self._place(name, count, gauge=False), count)

    def gauges(self, name: str, count: int) -> Numbers:
        return self._array(self._place(name, count, gauge=True), count)

    def release(self, index: int) -> None:
        """Zeroes the gauges of a process that has died."""
        start = DIRECTORY_BYTES + (index * ROW + COUNTERS) * NUMBER_BYTES
        self._memory[start : start + GAUGES * NUMBER_BYTES] = bytes(GAUGES * NUMBER_BYTES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out of such blocks. The kernel unlocks for a process that dies in one."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def run_unless_locked(self, action: Callable[[], None]) -> None:
        """Runs `action` as in `locked`, but skips it rather than wait for a process that may have stalled."""
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        try:
            action()
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _array(self, place: int, count: int) -> Numbers:
        return Numbers(self._numbers[place:], count, self.index)

    def _place(self, name: str, count: int, *, gauge: bool) -> int:
        key = f"{name} {count} {'gauge' if gauge else 'counter'}"
        with self.locked():
            directory = self._read_directory()
            if key not in directory.places:
                directory.places[key] = directory.next_gauge if gauge else directory.next_counter
                directory.next_gauge += count * gauge
                directory.next_counter += count * (not gauge)
                text = msgspec.json.encode(directory)
                full = directory.next_counter > COUNTERS or directory.next_gauge > ROW
                if full or len(text) >= DIRECTORY_BYTES:
                    raise Error(f"the front processes' shared memory has no room for {key}")
                os.pwrite(self.descriptor, text, 0)
            return directory.places[key]

    def _read_directory(self) -> _Directory:
        return msgspec.json.decode(self._memory[: self._memory.find(b"\0", 0)], type=_Directory)
