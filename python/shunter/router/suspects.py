"""Remembers the strikes of requests that failed, since a client sends a failed request again."""

import time

from shunter.http.errors import REQUEST_FAILED, ApiError
from shunter.http.shared import SharedNumbers
from shunter.router.recovery import MAX_STRIKES
from shunter.router.replicas.load import exact_digest

MEMORY_SECONDS = 600
MAX_SUSPECTS = 64  # Each of the router's processes keeps this many, and sees those of the others.


class Suspects:
    def __init__(self, shared: SharedNumbers) -> None:
        self._digests = shared.counters("suspect_digests", MAX_SUSPECTS)
        self._strikes = shared.counters("suspect_strikes", MAX_SUSPECTS)
        self._ends = shared.counters("suspect_ends", MAX_SUSPECTS)  # These are readings of time.monotonic.
        self._last_end = shared.counter("last_suspect_end")

    def add(self, tenant: str, body: bytes, strikes: int) -> None:
        now, ends = time.monotonic(), self._ends.own
        place = min(range(MAX_SUSPECTS), key=lambda at: (self._strikes.own[at] * (ends[at] > now), ends[at]))
        self._digests.own[place] = exact_digest(tenant.encode() + body)
        self._strikes.own[place] = strikes
        ends[place] = now + MEMORY_SECONDS
        self._last_end.set(ends[place])

    def check(self, tenant: str, body: bytes) -> int:
        """Returns the strikes that a request begins with. Raises ApiError if it has had its last."""
        if max(self._last_end.parts) < (now := time.monotonic()):
            return 0
        digest, most = exact_digest(tenant.encode() + body), 0
        for place in range(MAX_SUSPECTS):
            columns = (numbers.at(place).parts for numbers in (self._digests, self._strikes, self._ends))
            for known, strikes, end in zip(*columns, strict=True):
                if known != digest or now >= end:
                    continue
                if strikes >= MAX_STRIKES:
                    cause = "decoders failed while they ran this very request"
                    raise ApiError(
                        503, f"{cause}, so it is refused for {end - now:.0f} s more", code=REQUEST_FAILED
                    )
                most = max(most, int(strikes))
        return most
