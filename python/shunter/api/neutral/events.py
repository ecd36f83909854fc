"""A request's output, in terms that belong to no API.

The output is one Delta for each token. The deltas of different choices interleave, and each choice's last
one has a finish reason. These are the very objects that the output processor makes, since a copy would cost
time at every token.
"""

import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shunter.api.neutral.request import GenerationRequest
from shunter.generation.choice import Choice, Delta
from shunter.text.chat.output_parser import Reasoning
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.events import ArgumentText, CallClosed, CallOpened

__all__ = [
    "ArgumentText",
    "CallClosed",
    "CallOpened",
    "Choice",
    "Delta",
    "Generation",
    "Reasoning",
    "Usage",
    "finish_reason",
]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # The prompt tokens that the prefix cache held.
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A request that has been tokenized and checked.

    Every id and time in its reply is a function of `id` and `created`. The same tokens therefore give the
    same bytes on any server, which lets a router resume a stream on another decoder.
    """

    request: GenerationRequest
    choices: Sequence[Choice]  # Each prompt's `n` choices, in the order of the prompts.
    model_name: str
    tokenizer: Tokenizer | None
    max_model_len: int = sys.maxsize
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        for index, choice in enumerate(self.choices):
            choice.id = f"{self.id}-{index}"

    def usage(self) -> Usage:
        """The counts so far, with each prompt counted once. Cache hits are known from its first token on."""
        one_per_prompt = self.choices[:: self.request.sampling.n]
        return Usage(
            prompt_tokens=sum(len(choice.prompt) for choice in one_per_prompt),
            cached_tokens=sum(choice.cached_tokens for choice in one_per_prompt),
            output_tokens=sum(choice.token_count for choice in self.choices),
        )


def finish_reason(delta: Delta) -> Literal["stop", "length", "tool_calls"] | None:
    """Why the choice ended with this token, or None if it goes on."""
    return "tool_calls" if delta.finish_reason == "stop" and delta.choice.called else delta.finish_reason
