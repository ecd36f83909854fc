"""Lets long work on a thread stop once nobody waits for its result."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_this_thread = threading.local()


class Abandoned(Exception):
    pass


@contextmanager
def stopped_by(abandoned: threading.Event) -> Iterator[None]:
    _this_thread.abandoned = abandoned
    try:
        yield
    finally:
        _this_thread.abandoned = None


def stop_if_abandoned() -> None:
    """Raises Abandoned if this thread is in a `stopped_by` block whose event is set."""
    if (abandoned := getattr(_this_thread, "abandoned", None)) is not None and abandoned.is_set():
        raise Abandoned
