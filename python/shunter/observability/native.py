"""Routes the C++ code's log into Python's logging."""

import logging
import threading

from shunter import _core

log = logging.getLogger("shunter.engine")
_forwarding = threading.Lock()


def route_native_log() -> None:
    def run() -> None:
        while True:
            _core.wait_for_log()
            forward_native_log()

    _core.queue_log()
    threading.Thread(target=run, name="engine log", daemon=True).start()


def forward_native_log() -> None:
    """On return, every line that C++ has written so far has reached the handlers."""
    with _forwarding:
        for is_warning, message in _core.take_log():
            log.log(
                logging.WARNING if is_warning else logging.INFO, message.decode(errors="backslashreplace")
            )
