"""The C++ side, under a name that _native.pyi can give types to."""

from shunter._core.ep import (
    AllReduce,
    Exchange,
    Group,
    Mode,
    Payload,
    RankFailure,
    gather_between_threads,
    perfetto_trace,
)

__all__ = [
    "AllReduce",
    "Exchange",
    "Group",
    "Mode",
    "Payload",
    "RankFailure",
    "gather_between_threads",
    "perfetto_trace",
]
