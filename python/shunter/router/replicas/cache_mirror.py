"""A copy of one replica's report of what it has cached. `CacheChanges` in engine.h describes the table."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shunter.http.protocol import BLOCK_TOKENS, CacheChanges, PrefillRequest, Prepared

PAGE, SNAPSHOT = 0, 0xFFFFFFFF  # A fingerprint is the upper half of a hash, XORed with one of these.
REPORT_DELAY_SECONDS = 0.25  # Pages that a replica has just cached are reported well within this time.

Prompt = Prepared | PrefillRequest


class Held(NamedTuple):
    """How much of a prompt's start a replica has, in tokens."""

    paged: int  # A hand-off to a decoder leaves these out.
    resumable: int  # These need not be computed. They are fewer if the model also needs a snapshot.


class CacheMirror:
    """It takes about 12 bytes for each page. It only guides routing, so a false match costs only time."""

    def __init__(self) -> None:
        self.version = 0
        self.pages = 0
        self._buckets: dict[int, bytes] = {}
        self._bucket_count = 1
        self._needs_snapshots = False
        self._expected: Counter[int] = Counter()

    def apply(self, changes: CacheChanges) -> None:
        """Several links bring changes, each from a version that was known here, so the newest one wins."""
        if changes.version > self.version:
            self.version, self.pages = changes.version, changes.pages
            self._bucket_count, self._needs_snapshots = max(changes.bucket_count, 1), changes.needs_snapshots
            self._buckets.update(changes.buckets)

    def held(self, prompt: Prompt) -> Held:
        # The last token always runs. A prefix is evicted from its end, so the cached pages come first.
        prefixes = prompt.prefixes
        most = min(len(prefixes), max(prompt.tokens - 1, 0) // BLOCK_TOKENS)
        pages = resumable = bisect_left(prefixes, True, hi=most, key=lambda page: not self._has(page, PAGE))
        while self._needs_snapshots and resumable and not self._has(prefixes[resumable - 1], SNAPSHOT):
            resumable -= 1
        return Held(pages * BLOCK_TOKENS, resumable * BLOCK_TOKENS)

    @contextmanager
    def expecting(self, prefixes: Sequence[int]) -> Iterator[None]:
        """Counts pages as cached while the block has them computed, so that prompts which come together and
        begin alike go to one replica."""
        self._expected.update(prefixes)
        try:
            yield
        finally:
            if prefixes:
                asyncio.get_running_loop().call_later(REPORT_DELAY_SECONDS, self._stop_expecting, prefixes)

    def _stop_expecting(self, prefixes: Sequence[int]) -> None:
        for prefix in prefixes:
            if (count := self._expected.pop(prefix)) > 1:
                self._expected[prefix] = count - 1

    def _has(self, prefix: int, kind: int) -> bool:
        fingerprint = (prefix >> 32 ^ kind).to_bytes(4, "little")
        return fingerprint in self._buckets.get(prefix % self._bucket_count, b"") or prefix in self._expected
