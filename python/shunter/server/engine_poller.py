"""A thread that polls the engine and hands its outputs to the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from shunter import _core

POLL_SECONDS = 0.1  # One poll blocks this long at most, which bounds the time that `stop` takes.

log = logging.getLogger(__name__)

Item = TypeVar("Item")


class EnginePoller(Generic[Item]):
    """Both callbacks run on the event loop that constructed the poller."""

    def __init__(
        self,
        poll: Callable[[float], list[Item]],
        on_outputs: Callable[[list[Item]], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._poll = poll
        self._on_outputs = on_outputs
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._stopping = False
        # Only one batch is in flight at a time, so a busy loop gets fewer, larger ones.
        self._delivered = threading.Semaphore()
        self._thread = threading.Thread(target=self._run, name="shunter-poller")
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._delivered.release()
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._delivered.acquire() and not self._stopping:
                if outputs := self._poll(POLL_SECONDS):
                    self._loop.call_soon_threadsafe(self._deliver, outputs)
                else:
                    self._delivered.release()
        except Exception as error:
            self._loop.call_soon_threadsafe(self._on_failure, error)

    def _deliver(self, outputs: list[Item]) -> None:
        try:
            self._on_outputs(outputs)
        except Exception as error:  # The rest of the batch is lost, and its requests would wait for ever.
            log.exception("Delivering tokens failed")
            self._on_failure(_core.Error(f"the engine's tokens could not be delivered: {error!r}"))
        self._delivered.release()
