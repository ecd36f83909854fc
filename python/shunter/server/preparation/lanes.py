"""Threads for one class of work, so that quick work never waits behind slow work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shunter.http.errors import ApiError
from shunter.text.cancellation import stopped_by

WAIT_SECONDS = 60

Result = TypeVar("Result")


class Lane:
    """`work` says in errors what its threads are busy with. Every method runs on the event loop."""

    def __init__(self, work: str, threads: int, max_waiting: int) -> None:
        self._work = work
        self._max_waiting = max_waiting
        self._waiting = 0
        # Callers queue here and not in the pool, whose queue would keep the body of a client that has left.
        self._free_threads = asyncio.Semaphore(threads)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="shunter-prepare")

    async def run(self, function: Callable[[], Result]) -> Result:
        """If the caller is cancelled, `function` never starts, or ends at its next `stop_if_abandoned`."""
        await self._acquire()
        abandoned = threading.Event()

        def call() -> Result:
            with stopped_by(abandoned):
                return function()

        running = asyncio.get_running_loop().run_in_executor(self._pool, call)
        running.add_done_callback(self._release)
        try:
            return await asyncio.shield(running)
        finally:
            abandoned.set()
            del running  # It holds any error, whose traceback holds this frame and so the request's body.

    async def _acquire(self) -> None:
        if self._waiting >= self._max_waiting:
            message = f"the queue for {self._work} is at its limit of {self._max_waiting}; try again soon"
            raise ApiError(429, message, code="queue_full")
        self._waiting += 1
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await self._free_threads.acquire()
        except TimeoutError as error:
            message = f"the threads for {self._work} stayed busy for {WAIT_SECONDS} s"
            raise ApiError(503, message, code="queue_timeout") from error
        finally:
            self._waiting -= 1

    def _release(self, finished: asyncio.Future[Result]) -> None:
        self._free_threads.release()
        if not finished.cancelled():
            finished.exception()  # Otherwise asyncio would log the error of work that was abandoned.
