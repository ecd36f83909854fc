"""How to sample, and the limits on what may be asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import msgspec

from shunter._core import InvalidInput
from shunter.text.structured_outputs import StructuredOutputsParams

MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 256  # The engine's list also has to hold the checkpoint's end tokens.
MAX_BIASES = 1024
MAX_ALLOWED_TOKENS = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARACTERS = 256
MAX_BAD_WORD_TOKENS = 2048  # This covers both spellings of all the words.
RANGES: dict[str, tuple[float, float]] = {
    "n": (1, 128),
    "max_tokens": (1, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "thinking_token_budget": (-1, 2**31 - 1),
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
}


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InvalidInput(f"{name} must be from {low} to {high}, but is {value}")


def token_ids(given: Any, complaint: str) -> list[int]:
    """Also takes NumPy's integers and arrays, and tensors."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    elif isinstance(given, list | tuple) and not {int}.issuperset(map(type, given)):
        given = [one.tolist() if hasattr(one, "tolist") else one for one in given]
    try:
        return msgspec.convert(list(given) if isinstance(given, range) else given, list[int])
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{complaint}: {error}") from error


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names are vLLM's. None in temperature, a filter, a penalty or stop is the checkpoint's default."""

    n: int = 1
    # None means the checkpoint's max_new_tokens, or else until the context is full.
    max_tokens: int | None = 16
    min_tokens: int = 0  # No end token, stop token or stop string ends the output within this many tokens.
    thinking_token_budget: int | None = None  # Reasoning ends after so many tokens. -1 is no limit.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None  # Only `LLM` reads it.
    seed: int | None = None  # -1 is no seed.
    logprobs: int | None = None  # How many of the likeliest tokens to report beside the chosen one.
    prompt_logprobs: int | None = None  # The same for each token of the prompt.
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name in ("stop_token_ids", "allowed_token_ids"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, token_ids(given, f"{name} must be a list of token ids"))
        if isinstance(self.seed, Integral):  # NumPy's integers would overflow in the arithmetic on seeds.
            object.__setattr__(self, "seed", None if self.seed == -1 else int(self.seed))
        for name, (low, high) in RANGES.items():
            check_range(name, getattr(self, name), low, high)
        check_range("the number of stop strings", len(self.stop_strings), 0, MAX_STOP_STRINGS)
        for stop in self.stop_strings:
            check_range("the length of a stop string", len(stop), 1, MAX_STOP_CHARACTERS)
        check_range("the number of stop_token_ids", len(self.stop_token_ids or ()), 0, MAX_STOP_TOKENS)
        check_range("the size of logit_bias", len(self.logit_bias or ()), 0, MAX_BIASES)
        for token, bias in (self.logit_bias or {}).items():
            check_range(f"logit_bias[{token}]", bias, -100, 100)
        if self.allowed_token_ids is not None:
            check_range("the number of allowed_token_ids", len(self.allowed_token_ids), 1, MAX_ALLOWED_TOKENS)
        if isinstance(self.bad_words, str):
            raise InvalidInput("bad_words must be a list of words, but is one text")
        if self.bad_words:
            check_range("the number of bad_words", len(self.bad_words), 0, MAX_BAD_WORDS)
            for word in self.bad_words:
                check_range("the length of a word of bad_words", len(word), 1, MAX_BAD_WORD_CHARACTERS)

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()
