"""A run's figures. These classes are also the shape of `--json`."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean, quantiles

from shunter.bench.serve.outcome import Outcome, Run
from shunter.bench.serve.workload import Group, Workload

LATENCY_TITLES = {
    "ttft": "Time to first token",
    "itl": "Time between tokens",
    "tpot": "Time per output token",
    "e2el": "End to end",
}


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    samples: int


@dataclass(frozen=True)
class Failures:
    count: int
    example: str


@dataclass(frozen=True, kw_only=True)
class GroupSummary:
    completed: int
    failed: int
    duration_s: float
    input_tokens: int
    cached_tokens: int
    reusable_tokens: int
    hit_rate: float | None  # The share of the reusable tokens that were cached.
    output_tokens: int
    without_usage: int
    request_throughput: float
    input_throughput: float
    output_throughput: float
    latency_ms: dict[str, Spread | None]
    failures: dict[str, Failures]


@dataclass(frozen=True)
class Summary:
    ordinary: GroupSummary
    long: GroupSummary | None
    client_lag_ms: float
    seed: int
    vocab_size: int  # The token ids or words that prompts were drawn from.


def summarize(run: Run, workload: Workload) -> Summary:
    long = of_group(run, Group.LONG)
    return Summary(
        _summarize_group(of_group(run, Group.ORDINARY)),
        _summarize_group(long) if long else None,
        run.client_lag * 1000,
        workload.seed,
        workload.distinct_symbols,
    )


def of_group(run: Run, group: Group) -> list[Outcome]:
    return [outcome for outcome in run.outcomes if outcome.group is group]


def latencies_ms(outcomes: list[Outcome]) -> dict[str, list[float]]:
    completed = [one for one in outcomes if one.failure is None]
    several = [one for one in completed if one.output_tokens > 1]
    seconds = {
        "ttft": [one.arrivals[0] - one.sent for one in completed],
        "itl": [gap for one in completed for gap in one.gaps],
        "tpot": [(one.arrivals[-1] - one.arrivals[0]) / (one.output_tokens - 1) for one in several],
        "e2el": [one.ended - one.sent for one in completed],
    }
    return {name: [value * 1000 for value in values] for name, values in seconds.items()}


def spread_of(values: list[float]) -> Spread | None:
    if not values:
        return None
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return Spread(fmean(values), cuts[49], cuts[89], cuts[98], max(values), len(values))


def _summarize_group(outcomes: list[Outcome]) -> GroupSummary:
    completed = [one for one in outcomes if one.failure is None]
    failures = [one.failure for one in outcomes if one.failure is not None]
    examples = {failure.cause: failure.detail for failure in reversed(failures)}
    duration = max(one.ended for one in outcomes)
    input_tokens = sum(one.input_tokens for one in completed)
    output_tokens = sum(one.output_tokens for one in completed)
    reusable = sum(one.reusable_tokens for one in completed)
    hits = sum(min(one.cached_tokens, one.reusable_tokens) for one in completed)
    return GroupSummary(
        completed=len(completed),
        failed=len(failures),
        duration_s=duration,
        input_tokens=input_tokens,
        cached_tokens=sum(one.cached_tokens for one in completed),
        reusable_tokens=reusable,
        hit_rate=hits / reusable if reusable else None,
        output_tokens=output_tokens,
        without_usage=sum(not one.has_usage for one in completed),
        request_throughput=len(completed) / duration,
        input_throughput=input_tokens / duration,
        output_throughput=output_tokens / duration,
        latency_ms={name: spread_of(values) for name, values in latencies_ms(outcomes).items()},
        failures={
            cause: Failures(count, examples[cause])
            for cause, count in Counter(failure.cause for failure in failures).most_common()
        },
    )
