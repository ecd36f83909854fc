"""Times the steps in which a batch of requests decodes together."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from shunter import _core
from shunter.bench import driver
from shunter.bench.report import CheckFailed

WARM_TOKENS = 4


@dataclass(frozen=True)
class DecodeTiming:
    seconds: float  # The median step's time.
    start: _core.EngineStats
    end: _core.EngineStats
    mean_generated: float  # The tokens that a request had made, halfway through the timed steps.
    answers: list[list[_core.Output]]  # These start at each request's first token.

    def per_step(self, total: str) -> float:
        """How much one of EngineStats' totals grew in a step."""
        growth: int = getattr(self.end, total) - getattr(self.start, total)
        return growth / (self.end.steps - self.start.steps)

    def accepted_per_step(self) -> float:
        accepted = sum(self.end.accepted_by_position) - sum(self.start.accepted_by_position)
        return accepted / (self.end.steps - self.start.steps)


def time_decode(engine: _core.Engine, requests: Sequence[_core.Request], steps: int) -> DecodeTiming:
    """The requests must outlast the `steps`. They are cancelled afterwards."""
    answers: dict[int, list[_core.Output]] = {number: [] for number in engine.submit(requests)}

    def receive() -> None:
        for output in driver.next_outputs(engine):
            if output.request in answers:
                answers[output.request].append(output)
                if output.finish:
                    raise CheckFailed("a request ended before the timed steps did")

    try:
        while min(map(len, answers.values())) < WARM_TOKENS:
            receive()
        first_total = sum(map(len, answers.values()))
        start = end = engine.stats()
        last = time.perf_counter()
        times: list[float] = []
        while len(times) < steps:
            receive()
            # With drafts, the tokens do not tell how many steps made them.
            before, end, now = end, engine.stats(), time.perf_counter()
            if finished := end.steps - before.steps:
                times += [(now - last) / finished] * finished
                last = now
    finally:
        for number in answers:
            engine.cancel(number)

    if end.running != len(requests) or end.preemptions:
        raise CheckFailed(
            f"{end.running} of {len(requests)} requests ran, with {end.preemptions} preemptions"
        )
    mean_generated = (first_total + sum(map(len, answers.values()))) / (2 * len(requests))
    return DecodeTiming(statistics.median(times), start, end, mean_generated, list(answers.values()))
