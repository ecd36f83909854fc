"""What became of a request. Times are seconds from the start of the run."""

from dataclasses import dataclass, field
from itertools import pairwise

from shunter.bench.serve.workload import Group


class Failure(Exception):
    """Failures are counted by `cause`, and `detail` is that of one request."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(f"{cause}: {detail}")
        self.cause = cause
        self.detail = detail


@dataclass(frozen=True, kw_only=True)
class Outcome:
    group: Group
    sent: float
    ended: float
    arrivals: list[float] = field(default_factory=list)  # When each chunk with tokens came.
    input_tokens: int = 0
    cached_tokens: int = 0
    reusable_tokens: int = 0  # The start of the prompt that was the last turn's prompt and answer.
    output_tokens: int = 0
    has_usage: bool = False
    failure: Failure | None = None

    @property
    def gaps(self) -> list[float]:
        """Gives a gap for each token but the first. Tokens that share a chunk are no time apart."""
        together = self.output_tokens - len(self.arrivals)
        return [later - earlier for earlier, later in pairwise(self.arrivals)] + [0.0] * together


@dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]
    client_lag: float  # The longest that the generator itself was kept from reading.
