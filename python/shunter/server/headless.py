"""A node that serves no HTTP: it runs its ranks until node 0 shuts down."""

import logging
import math
import signal
import time

from shunter import _core

POLL_SECONDS = 0.1
MARGIN_SECONDS = 5  # Node 0 gets this long after its drain's deadline to announce its shutdown.

log = logging.getLogger(__name__)


def run_headless(engine: _core.Engine, shutdown_timeout: float) -> None:
    """Raises the engine's failure. A launcher signals all nodes at once, so this one waits out the drain."""
    leave_at = math.inf

    def on_signal(*_: object) -> None:
        nonlocal leave_at
        log.info("Shutting down once node 0 has")
        leave_at = time.monotonic() + shutdown_timeout + MARGIN_SECONDS if math.isinf(leave_at) else 0

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    while not engine.wait_until_closed(POLL_SECONDS):
        if time.monotonic() > leave_at:
            raise _core.Error("this node was told to stop while node 0 still served")
