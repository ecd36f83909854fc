"""Starts and stops the logs and traces of a process that serves."""

import atexit
import logging
import sys
from typing import TYPE_CHECKING

from shunter._core import InvalidInput
from shunter.observability.formats import JsonFormatter, TextFormatter
from shunter.observability.native import forward_native_log, route_native_log
from shunter.observability.options import ObservabilityOptions
from shunter.observability.writer import BackgroundHandler

if TYPE_CHECKING:
    from shunter.observability.traces import Tracer

# Like logging's own configuration, these belong to the process. A child passes `options` to `start`.
options = ObservabilityOptions()
tracer: "Tracer | None" = None
started = False


def start(given: ObservabilityOptions) -> None:
    """Sends Shunter's log, and other libraries' warnings, to stderr."""
    global options, tracer, started
    options, started = given, True
    handler = BackgroundHandler(sys.stderr.fileno())
    handler.setFormatter(JsonFormatter() if options.log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    own = logging.getLogger("shunter")
    own.handlers.clear()
    own.setLevel(options.log_level)
    route_native_log()
    atexit.register(stop)
    if options.otlp_traces_endpoint:
        try:
            from shunter.observability.traces import Tracer

            tracer = Tracer(options.otlp_traces_endpoint, options.service_name)
        except ImportError as error:
            raise InvalidInput(
                f"--otlp-traces-endpoint needs `pip install 'shunter[otel]'`: {error}"
            ) from error


def stop() -> None:
    """Sends what is still queued. It runs at exit, but not at `quick_exit`."""
    if tracer is not None:
        tracer.close()
    flush_log()


def flush_log() -> None:
    forward_native_log()
    for handler in logging.getLogger().handlers:
        handler.flush()
