"""The periodic line that says how much an engine does."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shunter._core import EngineStats
from shunter.observability import process
from shunter.observability.formats import FIELDS

SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def logging_throughput(read_stats: Callable[[], EngineStats]) -> Iterator[None]:
    """Enter it in the engine's own process, so that a server has one line however many processes it has."""
    finished = threading.Event()

    def run(before: EngineStats, since: float) -> None:
        was_busy = False
        while not finished.wait(SECONDS):
            stats, now = read_stats(), time.monotonic()
            busy = bool(stats.steps != before.steps or stats.running or stats.waiting)
            if busy or was_busy:  # An idle server says so once.
                log.info("Throughput", extra={FIELDS: _rates(before, stats, now - since)})
            before, since, was_busy = stats, now, busy

    thread = threading.Thread(
        target=run, args=(read_stats(), time.monotonic()), name="throughput", daemon=True
    )
    if process.options.log_stats:
        thread.start()
    try:
        yield
    finally:
        finished.set()
        if thread.is_alive():
            thread.join(1)  # The engine may be closed next.


def _rates(before: EngineStats, after: EngineStats, seconds: float) -> dict[str, float]:
    prompt_tokens = after.prompt_tokens - before.prompt_tokens
    rates = {
        "prompt_tokens_per_second": round(prompt_tokens / seconds, 1),
        "output_tokens_per_second": round((after.generation_tokens - before.generation_tokens) / seconds, 1),
        "running": after.running,
        "waiting": after.waiting,
        "kv_cache_usage": round(after.pages_in_use / after.pages_total, 3),
        "preemptions": after.preemptions - before.preemptions,
    }
    if prompt_tokens:
        cached_tokens = after.cached_prompt_tokens - before.cached_prompt_tokens
        rates["prefix_cache_hit_rate"] = round(cached_tokens / prompt_tokens, 3)
    if drafts := after.drafts - before.drafts:
        accepted = sum(after.accepted_by_position) - sum(before.accepted_by_position)
        rates["mean_acceptance_length"] = round(1 + accepted / drafts, 2)
    return rates
