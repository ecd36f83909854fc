"""A summary for the terminal."""

from collections.abc import Iterator

from shunter.bench.serve.summary import LATENCY_TITLES, GroupSummary, Summary

COLUMNS = ("mean", "p50", "p90", "p99", "max")


def as_text(summary: Summary) -> str:
    lines = [*_describe("Requests", summary.ordinary), ""]
    if summary.long:
        lines += [*_describe("Long prompts", summary.long), ""]
    lines.append(
        f"Prompts were drawn from {summary.vocab_size:,} tokens or words, with --seed {summary.seed}."
    )
    lines.append(f"The generator itself ran up to {summary.client_lag_ms:,.1f} ms late.")
    return "\n".join(lines)


def _describe(title: str, group: GroupSummary) -> Iterator[str]:
    yield f"{title}: {group.completed:,} completed and {group.failed:,} failed in {group.duration_s:,.2f} s"
    for cause, failures in group.failures.items():
        yield f"  {failures.count:,} x {cause}, such as: {failures.example}"
    if not group.completed:
        return
    yield f"  Tokens: {group.input_tokens:,} in ({group.cached_tokens:,} cached), {group.output_tokens:,} out"
    if group.hit_rate is not None:
        yield f"  Of {group.reusable_tokens:,} tokens that repeated a turn, {group.hit_rate:.1%} were cached."
    if group.without_usage:
        yield f"  These are estimates, because {group.without_usage:,} answers had no usage."
    yield (
        f"  Each second: {group.request_throughput:,.2f} requests, {group.input_throughput:,.1f} tokens in, "
        f"{group.output_throughput:,.1f} out"
    )
    yield f"  {'ms':<22}" + "".join(f"{column:>11}" for column in COLUMNS)
    for name, spread in group.latency_ms.items():
        if spread:
            figures = "".join(f"{getattr(spread, column):>11,.2f}" for column in COLUMNS)
            yield f"  {LATENCY_TITLES[name]:<22}{figures}"
