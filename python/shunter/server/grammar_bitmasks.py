"""Computes grammar bitmasks on worker threads, since one can take milliseconds under a hard schema."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from shunter import _core
from shunter.generation.choice import Choice

MAX_THREADS = 8


class BitmaskWorkers:
    """`on_failure` gets a request's id and the cause, on the event loop that constructed the workers."""

    def __init__(self, engine: _core.Engine, on_failure: Callable[[int, Exception], None]) -> None:
        self._engine = engine
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="shunter-masks")

    def submit(self, request: int, choice: Choice, drafts: Sequence[int]) -> None:
        """The engine samples no further token for the request until it has the bitmasks."""
        self._pool.submit(self._compute, request, choice, drafts)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _compute(self, request: int, choice: Choice, drafts: Sequence[int]) -> None:
        try:
            self._engine.guide(request, choice.next_bitmasks(drafts))
        except Exception as error:
            self._loop.call_soon_threadsafe(self._on_failure, request, error)
