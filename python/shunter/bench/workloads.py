"""What a model is timed on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1


UNFILTERED = Sampling()
QWEN_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95)  # From Qwen's generation_config.json.


@dataclass(frozen=True)
class Decode:
    batch: int
    context: int
    sampling: Sampling = UNFILTERED
    skew: float = 0  # Requests repeat by Zipf's law with this exponent, and equal ones choose equal experts.

    @property
    def is_plain(self) -> bool:
        return self.sampling == UNFILTERED and not self.skew


@dataclass(frozen=True)
class Prefill:
    tokens: int
    skew: float = 0  # Tokens repeat by Zipf's law with this exponent, and equal ones choose similar experts.

    @property
    def is_plain(self) -> bool:
        return not self.skew


Workload = Decode | Prefill
