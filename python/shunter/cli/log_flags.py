"""Gives a command that listens its flags for logs and traces."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer

from shunter.cli.engine_flags import with_parameters
from shunter.observability import process
from shunter.observability.options import ObservabilityOptions


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def _flag(description: str, *names: str, **settings: Any) -> object:
    return typer.Option(*names, help=description, rich_help_panel="Logs and traces", **settings)


def _options(
    *,
    log_level: Annotated[
        Level, _flag("debug, info, warning, error or critical.", case_sensitive=False, metavar="LEVEL")
    ] = Level.INFO,
    log_format: Annotated[Format, _flag("json writes an object a line.")] = Format.TEXT,
    disable_access_log: Annotated[
        bool, _flag("Log only the requests that fail.", "--disable-access-log")
    ] = False,
    disable_access_log_for_endpoints: Annotated[
        str, _flag("Paths whose requests are never logged, with commas between them.", show_default=False)
    ] = "",
    disable_log_stats: Annotated[bool, _flag("Log no throughput.", "--disable-log-stats")] = False,
    otlp_traces_endpoint: Annotated[
        str | None, _flag("Send OpenTelemetry traces to this collector, as in grpc://localhost:4317.")
    ] = None,
) -> ObservabilityOptions:
    return ObservabilityOptions(
        log_level=log_level.name,
        log_format=log_format.value,
        access_log=not disable_access_log,
        quiet_paths=frozenset(path.strip() for path in disable_access_log_for_endpoints.split(",")),
        log_stats=not disable_log_stats,
        otlp_traces_endpoint=otlp_traces_endpoint,
    )


def with_log_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Logs and traces start before the command does."""
    flags = inspect.signature(_options).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = _options(**{name: arguments.pop(name) for name in flags})
        role = arguments.get("role") or command.__name__
        process.start(replace(options, service_name=f"shunter-{role}"))
        command(**arguments)

    return with_parameters(run, [*inspect.signature(command).parameters.values(), *flags.values()])
