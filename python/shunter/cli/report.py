"""An error as the user sees it."""

import logging
import sys

from shunter.cli.launch_line.command import UnusableFlags
from shunter.observability import process
from shunter.observability.formats import FATAL
from shunter.observability.native import forward_native_log

log = logging.getLogger(__name__)


def report(error: BaseException) -> None:
    lines = str(error).splitlines() or [type(error).__name__]
    message = "\n".join(lines) if isinstance(error, UnusableFlags) else " ".join(lines)
    if process.started:
        forward_native_log()  # The error is the last line.
        log.critical(message, extra={FATAL: True})
        process.flush_log()
    else:
        print(f"error: {message}", file=sys.stderr, flush=True)
