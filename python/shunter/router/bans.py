"""Remembers the requests that seem to kill decoders, since a client sends a failed request again."""

import time

from shunter.http.errors import REQUEST_FAILED, ApiError
from shunter.http.shared import SharedNumbers
from shunter.router.load import exact_digest

BAN_SECONDS = 600
MAX_BANS = 64  # Each of the router's processes keeps this many, and sees those of the others.


class Bans:
    def __init__(self, shared: SharedNumbers) -> None:
        self._digests = shared.counters("ban_digests", MAX_BANS)
        self._ends = shared.counters("ban_ends", MAX_BANS)  # These are readings of time.monotonic.
        self._last_end = shared.counter("last_ban_end")

    def add(self, tenant: str, body: bytes) -> None:
        place = min(range(MAX_BANS), key=self._ends.own.__getitem__)
        self._digests.own[place] = exact_digest(tenant.encode() + body)
        self._ends.own[place] = end = time.monotonic() + BAN_SECONDS
        self._last_end.set(end)

    def check(self, tenant: str, body: bytes) -> None:
        if max(self._last_end.parts) < (now := time.monotonic()):
            return
        digest = exact_digest(tenant.encode() + body)
        for place in range(MAX_BANS):
            for banned, end in zip(self._digests.at(place).parts, self._ends.at(place).parts, strict=True):
                if banned == digest and now < end:
                    cause = "decoders failed while they ran this very request"
                    raise ApiError(
                        503, f"{cause}, so it is refused for {end - now:.0f} s more", code=REQUEST_FAILED
                    )
