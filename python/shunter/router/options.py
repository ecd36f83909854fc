"""The router's options. `shunter route --help` describes those that are flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    replicas_file: Path | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    cluster_secret: str | None = field(default=None, repr=False)
    metrics_prefix: str = "shunter"
    shutdown_timeout: float = 30
    health_timeout: float = 10
    max_batch_size: int | None = None
    max_waiting_requests: int = 4096
    queue_timeout: float = 60
    resume_timeout: float = 60
    max_local_prefill_tokens: int = 512
    prefill_utilization: float = 0.7
    poll_seconds: float = 1
    discovery_seconds: float = 2
