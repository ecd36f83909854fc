"""The requests that a deployment must serve, and how well."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Self

from shunter._core import InvalidInput
from shunter.generation.sampling import check_range

MAX_TOKENS = 2**24


@dataclass(frozen=True)
class RequestClass:
    input_tokens: int
    output_tokens: int
    weight: float = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            prompt, answer, *rest = text.split(":", 2)
            kind = cls(int(prompt), int(answer), *map(float, rest))
        except ValueError:
            raise InvalidInput(
                f"--traffic must be INPUT:OUTPUT or INPUT:OUTPUT:WEIGHT, as in 2000:500, but is {text!r}"
            ) from None
        check_range("--traffic's input tokens", kind.input_tokens, 1, MAX_TOKENS)
        check_range("--traffic's output tokens", kind.output_tokens, 1, MAX_TOKENS)
        check_range("--traffic's weight", kind.weight, 1e-6, 10**9)
        return kind


@dataclass(frozen=True)
class Traffic:
    kinds: Sequence[RequestClass]
    hit_rate: float = 0  # This share of each prompt, from its start, is cached.

    def __post_init__(self) -> None:
        check_range("--prefix-cache-hit-rate", self.hit_rate, 0, 0.999)

    @cached_property
    def computed_tokens(self) -> float:
        """The part of the average prompt that is not cached. A last token never is."""
        return max(self.input_tokens * (1 - self.hit_rate), 1)

    @cached_property
    def input_tokens(self) -> float:
        return self._mean([kind.input_tokens for kind in self.kinds])

    @cached_property
    def output_tokens(self) -> float:
        return self._mean([kind.output_tokens for kind in self.kinds])

    @cached_property
    def longest(self) -> int:
        return max(kind.input_tokens + kind.output_tokens for kind in self.kinds)

    @cached_property
    def decode_context(self) -> float:
        """The tokens of the average sequence in a batch. Long answers stay longer, so they count for more."""
        held = [kind.output_tokens * (kind.input_tokens + kind.output_tokens / 2) for kind in self.kinds]
        return self._mean(held) / self.output_tokens

    @cached_property
    def prompt_context(self) -> float:
        """The tokens that the average computed token of a prompt attends to."""
        squares = self._mean([kind.input_tokens**2 for kind in self.kinds])
        return (1 + self.hit_rate) / 2 * squares / self.input_tokens

    def cached_behind(self, computed_tokens: float) -> float:
        """The cached tokens of the prompts from which a step takes this many."""
        return self.input_tokens * self.hit_rate * max(computed_tokens / self.computed_tokens, 1)

    def _mean(self, values: Sequence[float]) -> float:
        total = sum(kind.weight * value for kind, value in zip(self.kinds, values, strict=True))
        return total / sum(kind.weight for kind in self.kinds)


class Mode(StrEnum):
    AUTO = "auto"
    COMBINED = "combined"
    DISAGGREGATED = "disaggregated"


@dataclass(frozen=True)
class Goals:
    min_decode_speed: float = 20  # Tokens a second for each user.
    max_prefill_seconds: float | None = None
    request_rate: float | None = None  # None means as many as the GPUs can serve.
    mode: Mode = Mode.AUTO

    def __post_init__(self) -> None:
        check_range("--min-decode-speed", self.min_decode_speed, 0, 100_000)
        check_range("--max-prefill-seconds", self.max_prefill_seconds, 0.001, 86400)
        check_range("--request-rate", self.request_rate, 1e-6, 10**9)
