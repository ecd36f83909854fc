"""The bar shown while weights load."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn


@contextmanager
def loading_bar() -> Iterator[Callable[[int, int], None]]:
    """Yields the engine's `on_progress`. A log gets no bar, but the callback still lets Ctrl-C end a load."""
    columns = ("Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("weights", total=None)
    if sys.stderr.isatty():
        bar.start()
    try:
        yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        bar.live.stop()
