"""What a model is timed on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decode:
    batch: int
    context: int


@dataclass(frozen=True)
class Prefill:
    tokens: int


Workload = Decode | Prefill
