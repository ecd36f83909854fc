"""Ends the process when a rank fails under a replayed graph, where no call could raise."""

import logging
import threading

from shunter import ep
from shunter._core import quick_exit

logger = logging.getLogger(__name__)
PERIOD = 0.02  # The watchdog checks at this interval in seconds, during which a failed exchange may give NaN.


class Watchdog:
    """An engine that only replays graphs would otherwise get NaN from its experts for ever, and no cause."""

    def __init__(self) -> None:
        self._exchanges: list[ep.Exchange] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shunter-ep-watchdog", daemon=True)

    def watch(self, exchange: ep.Exchange) -> None:
        self._exchanges.append(exchange)
        if len(self._exchanges) == 1:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping.wait(PERIOD):
                for exchange in self._exchanges:
                    exchange.check_ranks()
        except ep.RankFailure as failure:
            logger.critical(
                "%s; exiting, because a CUDA graph cannot report that (see enable_shrink)", failure
            )
            quick_exit(1)
