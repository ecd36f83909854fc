"""The progress of a long command: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

LOG_SECONDS = 10


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """The bar appears at the first report, so that it does not run into a download's or a load's own."""
    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(title)
    logged = time.monotonic()

    def on_progress(done: int, total: int) -> None:
        nonlocal logged
        if sys.stderr.isatty():
            bar.start()
            bar.update(task, completed=done, total=total)
        elif time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            print(f"{title}: {done / total:.0%}", file=sys.stderr, flush=True)

    try:
        yield on_progress
    finally:
        bar.live.stop()
