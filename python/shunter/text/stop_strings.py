"""Ends a streamed text at a stop string, without ever emitting a part of one."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """The match that ends first wins, then the longest, so the result does not depend on the pieces."""

    def __init__(self, stops: Iterable[str], *, keep_match: bool = False) -> None:
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in self._stops}
        self._longest = max(map(len, self._stops), default=0)
        self._keep_match = keep_match
        self._held = ""
        self.match: str | None = None

    def push(self, piece: str, *, may_match: bool = True) -> str:
        """Returns the text that is known to be final. Sets `match` if a stop string has ended the text.

        Without `may_match`, a stop string that ends in `piece` is ordinary text.
        """
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_match and (at := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start, self.match = min(matches)
            self._held = text[end:]
            return text[: end if self._keep_match else start]
        safe = max(len(text) - self._longest, 0)
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    @property
    def holds_text(self) -> bool:
        return bool(self._held)

    def flush(self) -> str:
        """Returns the text that was held back, or that came after the match."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
