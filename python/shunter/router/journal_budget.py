"""Limits the memory of the journals that the router keeps for resuming."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from shunter.http.link import MAX_BATCH_BYTES
from shunter.router.recovery import Recovery

MAX_TOTAL_BYTES = 2 << 30
MAX_JOURNAL_BYTES = MAX_BATCH_BYTES // 4  # A journal and its request's body must fit in one message.

log = logging.getLogger(__name__)


class JournalBudget:
    """Past the budget the longest journals are dropped. Their requests go on, but cannot resume."""

    def __init__(self, process_count: int) -> None:
        self._limit = MAX_TOTAL_BYTES // process_count
        self._kept: set[Recovery] = set()

    @contextmanager
    def keeping(self, recovery: Recovery) -> Iterator[None]:
        self._kept.add(recovery)
        try:
            yield
        finally:
            self._kept.remove(recovery)

    async def run(self, seconds: float) -> NoReturn:
        """Looks every so many `seconds`, so that a token costs no accounting."""
        while True:
            await asyncio.sleep(seconds)
            self._trim()

    def _trim(self) -> None:
        total = sum(len(recovery.journal) for recovery in self._kept)
        if total <= min(self._limit, MAX_JOURNAL_BYTES):
            return
        for recovery in sorted(self._kept, key=lambda one: (one.journal_is_whole, -len(one.journal))):
            size = len(recovery.journal)
            if recovery.journal_is_whole:
                if total <= self._limit and size <= MAX_JOURNAL_BYTES:
                    return
                log.warning("Dropping a journal of %d bytes, so its request can no longer resume", size)
            recovery.journal_is_whole = False
            recovery.journal.clear()
            total -= size
