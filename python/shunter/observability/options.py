"""What a command logs and traces."""

from dataclasses import dataclass
from typing import Literal

LogFormat = Literal["text", "json"]


@dataclass(frozen=True, kw_only=True)
class ObservabilityOptions:
    log_level: str = "INFO"
    log_format: LogFormat = "text"
    access_log: bool = True
    quiet_paths: frozenset[str] = frozenset()  # Requests for these get no line.
    log_stats: bool = True
    otlp_traces_endpoint: str | None = None
    service_name: str = "shunter"  # OTEL_SERVICE_NAME overrules it.
