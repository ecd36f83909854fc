"""How many replicas the load needs. It is computed from their own counts, so that routers agree."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shunter.http.protocol import Status

INPUT_SECONDS = 60
# This window is longer, because a prefill's tokens count only when it ends, but its time counts as it runs.
SPEED_SECONDS = 300
BACKLOG_SECONDS = 30  # The autoscaling target is to work off the queued tokens within this time.


class _Progress(NamedTuple):
    time: float
    accepted_tokens: int
    filled_tokens: int
    busy_seconds: float


class PrefillMeter:
    """Adds up what all prefillers did between polls, so that a replica's past outlives it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began: float | None = None
        # The keys are instance ids, with the one polled longest ago first.
        self._totals: dict[str, _Progress] = {}
        self._steps: deque[_Progress] = deque()

    def record(self, status: Status) -> None:
        now = self._clock()
        self._began = now if self._began is None else self._began
        total = _Progress(now, status.accepted_tokens, status.filled_tokens, status.busy_seconds)
        last = self._totals.pop(status.instance, None)
        self._totals[status.instance] = total
        if last and now - last.time < INPUT_SECONDS and total[1:] != last[1:]:
            accepted = total.accepted_tokens - last.accepted_tokens
            filled = total.filled_tokens - last.filled_tokens
            self._steps.append(_Progress(now, accepted, filled, total.busy_seconds - last.busy_seconds))
        while self._steps and self._steps[0].time <= now - SPEED_SECONDS:
            self._steps.popleft()
        while self._totals[oldest := next(iter(self._totals))].time <= now - SPEED_SECONDS:
            del self._totals[oldest]

    def input_rate(self) -> float:
        """The tokens a second that all prefillers together have accepted."""
        if self._began is None:
            return 0
        now = self._clock()
        accepted = sum(step.accepted_tokens for step in self._steps if step.time > now - INPUT_SECONDS)
        return accepted / min(max(now - self._began, 1), INPUT_SECONDS)

    def speed(self) -> float:
        """One prefiller's tokens per busy second: recently, or else since start-up. It is 0 if unknown."""
        for spans in (self._steps, self._totals.values()):
            filled = sum(span.filled_tokens for span in spans)
            busy = sum(span.busy_seconds for span in spans)
            if filled > 0 and busy > 0:
                return filled / busy
        return 0


def prefillers_wanted(meter: PrefillMeter, queued_tokens: Sequence[int], utilization: float) -> float:
    """`queued_tokens` has an entry for each prefiller."""
    if speed := meter.speed():
        busy = (meter.input_rate() + sum(queued_tokens) / BACKLOG_SECONDS) / speed
    else:
        busy = sum(tokens > 0 for tokens in queued_tokens)
    return max(busy / utilization, 1)


def decoders_wanted(sequences: float, caps: Sequence[int]) -> float:
    return max(sequences * len(caps) / sum(caps), 1) if caps else 1
