"""How to sample, and the limits on what may be asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter._core import InvalidInput

MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 256  # The engine's list also has to hold the checkpoint's end tokens.
MAX_BIASES = 1024
RANGES: dict[str, tuple[float, float]] = {
    "n": (1, 128),
    "max_tokens": (1, 2**31 - 1),
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, 20),
}


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InvalidInput(f"{name} must be from {low} to {high}, but is {value}")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names are vLLM's. None in temperature, a filter, a penalty or stop is the checkpoint's default."""

    n: int = 1
    # None means the checkpoint's max_new_tokens, or else until the context is full.
    max_tokens: int | None = 16
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    logprobs: int | None = None  # How many of the likeliest tokens to report beside the chosen one.
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            check_range(name, getattr(self, name), low, high)
        check_range("the number of stop strings", len(self.stop_strings), 0, MAX_STOP_STRINGS)
        for stop in self.stop_strings:
            check_range("the length of a stop string", len(stop), 1, MAX_STOP_CHARACTERS)
        check_range("the number of stop_token_ids", len(self.stop_token_ids or ()), 0, MAX_STOP_TOKENS)
        check_range("the size of logit_bias", len(self.logit_bias or ()), 0, MAX_BIASES)
        for token, bias in (self.logit_bias or {}).items():
            check_range(f"logit_bias[{token}]", bias, -100, 100)

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()
