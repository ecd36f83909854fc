"""An error as the user sees it."""

import logging
import sys

from shunter.observability import process
from shunter.observability.formats import FATAL

log = logging.getLogger(__name__)


def report(error: BaseException) -> None:
    message = " ".join(str(error).splitlines()) or type(error).__name__
    if process.started:
        log.critical(message, extra={FATAL: True})
        process.flush_log()
    else:
        print(f"error: {message}", file=sys.stderr, flush=True)
