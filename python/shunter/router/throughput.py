"""The periodic line that says how much a router does."""

import asyncio
import logging
import time

from shunter.observability import throughput
from shunter.observability.formats import FIELDS
from shunter.router.admission import Admission
from shunter.router.metrics import Metrics
from shunter.router.replicas.replica_pool import ReplicaPool

log = logging.getLogger(__name__)


async def log_throughput(metrics: Metrics, admission: Admission, pool: ReplicaPool) -> None:
    """Runs until it is cancelled. Its numbers cover all of the router's processes, so only one runs it."""

    def read_ended() -> dict[str, int]:
        return {outcome: int(counter.total()) for outcome, counter in metrics.requests.items()}

    before, since, was_busy = read_ended(), time.monotonic(), False
    while True:
        await asyncio.sleep(throughput.SECONDS)
        ended, now = read_ended(), time.monotonic()
        running, waiting = int(admission.running.total()), int(admission.waiting.total())
        busy = bool(ended != before or running or waiting)
        if busy or was_busy:  # An idle router says so once.
            fields = {
                "requests_per_second": round((ended["success"] - before["success"]) / (now - since), 1),
                "refused": ended["refused"] - before["refused"],
                "failed": ended["error"] - before["error"],
                "running": running,
                "waiting": waiting,
                "prefillers": len(pool.reachable("prefill")),
                "decoders": len(pool.reachable("decode")),
            }
            log.info("Throughput", extra={FIELDS: fields})
        before, since, was_busy = ended, now, busy
