"""The requests of a run and when they arrive. The seed decides both."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import count, product
from random import Random
from typing import TypeVar

Symbol = TypeVar("Symbol", int, str)

# These two stand in for a vocabulary that the server does not tell. Few trained models have a smaller one,
# and a tokenizer makes one or two tokens of a syllable.
COMMON_VOCAB_SIZE = 32_000
SYLLABLES = tuple(map("".join, product("bcdfghjklmnprstvwz", "aeiou", "bcdfgklmnprstvxz")))


class PromptFormat(StrEnum):
    IDS = "ids"
    WORDS = "words"


class Group(StrEnum):
    ORDINARY = "ordinary"
    LONG = "long"
    WARMUP = "warmup"


@dataclass(frozen=True)
class Request:
    group: Group
    number: int
    arrival: float  # Seconds from the start.
    input_len: int  # This leaves out the shared prefix, and the earlier turns.
    output_len: int
    turn: int = 0
    pause: float = 0  # Seconds from the end of the turn before.


@dataclass(frozen=True, kw_only=True)
class Workload:
    num_prompts: int
    input_len: int
    output_len: int
    prompt_format: PromptFormat
    vocab_size: int
    words: Sequence[str] = SYLLABLES
    num_warmups: int = 0
    request_rate: float = math.inf
    max_concurrency: int | None = None
    num_turns: int = 1
    turn_input_len: int = 128
    turn_pause: float = 0
    prefix_len: int = 0
    range_ratio: float = 0
    long_prompt_len: int | None = None
    long_prompt_rate: float = 1
    long_prompt_output_len: int = 1
    seed: int = 0

    def warmups(self) -> list[Request]:
        return [Request(Group.WARMUP, n, 0, self.input_len, self.output_len) for n in range(self.num_warmups)]

    def ordinary(self) -> Iterator[Request]:
        arrivals, lengths = self._random("arrivals"), self._random("lengths")
        arrival = 0.0
        for number in range(self.num_prompts):
            input_len, output_len = self._near(self.input_len, lengths), self._near(self.output_len, lengths)
            yield Request(Group.ORDINARY, number, arrival, input_len, output_len)
            arrival += arrivals.expovariate(self.request_rate)

    def turns(self, first: Request) -> list[Request]:
        """The requests of the conversation that `first` begins."""
        lengths, pauses = self._random(f"lengths {first.number}"), self._random(f"pauses {first.number}")
        later = (
            replace(
                first,
                turn=turn,
                input_len=self._near(self.turn_input_len, lengths),
                output_len=self._near(self.output_len, lengths),
                pause=self.turn_pause * pauses.expovariate(1),
            )
            for turn in range(1, self.num_turns)
        )
        return [first, *later]

    def long(self) -> Iterator[Request]:
        """Yields long prompts without end, if the workload has any."""
        if self.long_prompt_len is None:
            return
        arrivals = self._random("long arrivals")
        arrival = 0.0
        for number in count():
            arrival += arrivals.expovariate(self.long_prompt_rate)
            yield Request(Group.LONG, number, arrival, self.long_prompt_len, self.long_prompt_output_len)

    @property
    def distinct_symbols(self) -> int:
        """How many token ids or words the prompts are drawn from."""
        return len(self.words) if self.prompt_format is PromptFormat.WORDS else self.vocab_size

    def prompt(self, request: Request) -> str | list[int]:
        """What the request adds to its conversation."""
        if self.prompt_format is PromptFormat.WORDS:
            return " ".join(self._draw(self.words, request))
        return self._draw(range(self.vocab_size), request)

    def _draw(self, symbols: Sequence[Symbol], request: Request) -> list[Symbol]:
        if request.turn:
            return self._random(f"turn {request.turn} {request.number}").choices(symbols, k=request.input_len)
        prefix = self._random("prefix").choices(symbols, k=self.prefix_len)
        own = self._random(f"{request.group} {request.number}").choices(symbols, k=request.input_len)
        return prefix + own

    def _near(self, length: int, random: Random) -> int:
        spread = math.floor(length * self.range_ratio)
        return random.randint(length - spread, length + spread)

    def _random(self, purpose: str) -> Random:
        """Each purpose has its own, so that adding long prompts or changing a rate changes nothing else."""
        return Random(f"{self.seed} {purpose}")
