"""What is shown while a model loads: a bar on a terminal, and otherwise a log line now and then."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

LOG_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def loading_bar() -> Iterator[Callable[[int, int], None]]:
    """Yields the engine's `on_progress`, which also lets Ctrl-C end a load."""
    columns = ("Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("weights", total=None)
    finished, start = threading.Event(), time.monotonic()

    def log_progress() -> None:
        """A thread keeps the time, since the engine reports nothing while it waits for other nodes."""
        while not finished.wait(LOG_SECONDS):
            stage = _stage(bar.tasks[0].completed, bar.tasks[0].total)
            log.info("Loading for %.0f s: %s", time.monotonic() - start, stage)

    if sys.stderr.isatty():
        bar.start()
    else:
        threading.Thread(target=log_progress, name="load progress", daemon=True).start()
    try:
        yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        finished.set()
        bar.live.stop()


def _stage(done: float, total: float | None) -> str:
    if not total or not done:
        return "no weights yet; waiting for any other nodes, and setting up the devices"
    if done < total:
        return f"{done / 2**30:.1f} of {total / 2**30:.1f} GiB of weights ({done / total:.0%})"
    return "the weights are in; preparing the kernels, and waiting for any other ranks"
