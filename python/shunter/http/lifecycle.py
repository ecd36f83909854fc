"""Whether the server takes work, and when it may exit."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from shunter.http.errors import ApiError
from shunter.http.shared import SharedNumbers

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Lifecycle:
    """The states are serving, draining and ended. An engine failure goes straight to ended."""

    def __init__(self, shutdown_timeout: float, shared: SharedNumbers | None = None) -> None:
        self.shared = shared or SharedNumbers.create()  # It spans the server's front processes.
        self.in_flight = 0  # This counts this process's requests.
        self._all_in_flight = self.shared.gauge("in_flight")
        self.draining = False
        self.failure: Exception | None = None
        self.ended = asyncio.Event()
        self._shutdown_timeout = shutdown_timeout

    def check_serving(self) -> None:
        if self.failure is not None:
            raise ApiError(503, str(self.failure), code="engine_failed")
        if self.draining:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Counts a request as in flight, so that a drain waits for the block. Raises ApiError unless
        serving."""
        self.check_serving()
        self.in_flight += 1
        self._all_in_flight.set(self.in_flight)
        try:
            yield
        finally:
            self.in_flight -= 1
            self._all_in_flight.set(self.in_flight)
            if self.draining and not self.in_flight:
                self._on_drained()

    def drain(self) -> None:
        """Sets `ended` once the requests in flight are done, at the deadline, or on a second call."""
        if self.draining or not self.in_flight:
            self.ended.set()
        self.draining = True
        asyncio.get_running_loop().call_later(self._shutdown_timeout, self.ended.set)

    def fail(self, cause: Exception) -> None:
        self.failure = self.failure or cause
        self.ended.set()

    def _on_drained(self) -> None:
        self.ended.set()
