"""The engine's options that change what a rank holds, or what a step must do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size


@dataclass(frozen=True)
class Features:
    kv_cache_dtype: str = "auto"
    num_speculative_tokens: int = 0
    synthetic_acceptance_rate: float | None = None
    prompt_lookup_min: int = 0  # These two are 0 unless the drafts are n-grams.
    prompt_lookup_max: int = 0

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")


ONE_RANK = Layout()
NO_FEATURES = Features()
