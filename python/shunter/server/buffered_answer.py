"""Holds the tokens of answers that are not streamed: packed, and within budgets in bytes."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import overload

from msgspec import msgpack

from shunter.api.neutral.adapter import Reply
from shunter.api.neutral.events import Delta, Generation
from shunter.http.errors import ApiError
from shunter.http.shared import Number

MAX_ANSWER_BYTES = 1 << 30
MAX_TOTAL_BYTES = 4 << 30
# New answers may fill only this share of the total, so that those under way have room to grow.
ADMITTED_SHARE = 0.75
# What a token, and each of its log-probabilities, are taken to add to an answer's JSON.
TOKEN_BYTES = 8
LOGPROB_BYTES = 72
PROMPT_SCORE_BYTES = 400  # The engine's record of one scored prompt token takes this much beside its JSON.
# These are sizes of packed answers. The event loop encodes a short one itself, in a millisecond or so.
SHORT_ANSWER_BYTES = 32 << 10
LONG_ANSWER_BYTES = 4 << 20


class AnswerBudget:
    """What a server's buffered answers share. `held` counts their bytes."""

    def __init__(self, held: Number) -> None:
        self.held = held
        # More threads would only take turns at the GIL from the event loop. Long answers have their own.
        self._encoders = [ThreadPoolExecutor(1, "shunter-answers") for _ in range(2)]

    def encoder_for(self, packed_bytes: int) -> ThreadPoolExecutor:
        return self._encoders[packed_bytes > LONG_ANSWER_BYTES]


class BufferedAnswer(Sequence[Delta]):
    """Packed, a token takes about 30 bytes, an eighth of what its objects do. Growing may raise ApiError."""

    def __init__(self, generation: Generation, budget: AnswerBudget) -> None:
        self._choices = generation.choices
        self._budget = budget
        self._blocks: list[bytes] = []
        self._packer = msgpack.Encoder(enc_hook={one: at for at, one in enumerate(self._choices)}.__getitem__)
        self._tokens = self._packed_bytes = self._reserved_bytes = 0

        sampling = generation.request.sampling
        self._token_bytes = TOKEN_BYTES
        if sampling.logprobs is not None:
            self._token_bytes += (1 + sampling.logprobs) * LOGPROB_BYTES
        scored = sum(len(one.prompt) for one in self._choices if one.echo and sampling.logprobs is not None)
        self._prompt_bytes = scored * (self._token_bytes + PROMPT_SCORE_BYTES)
        most = self._json_bytes(len(self._choices) * (sampling.max_tokens or 0))
        # Most answers end long before max_tokens, so only a size that is certain is reserved now.
        certain = most if sampling.ignore_eos else self._prompt_bytes
        self._reserve(max(certain, 1), int(MAX_TOTAL_BYTES * ADMITTED_SHARE))

    def extend(self, deltas: Sequence[Delta]) -> None:
        self._blocks.append(block := self._packer.encode(deltas))
        self._tokens += len(deltas)
        self._packed_bytes += len(block)
        self._json_bytes(self._tokens)
        self._reserve(self._prompt_bytes + self._packed_bytes, MAX_TOTAL_BYTES)

    async def encode(self, reply: Reply) -> bytes:
        """The body counts against the budget until `close`."""
        self._reserve(self._packed_bytes + self._json_bytes(self._tokens), MAX_TOTAL_BYTES)
        if (size := self._prompt_bytes + self._packed_bytes) <= SHORT_ANSWER_BYTES:
            return reply.whole(self)
        loop = asyncio.get_running_loop()
        body = await loop.run_in_executor(self._budget.encoder_for(size), reply.whole, self)
        self._blocks.clear()
        return body

    def close(self) -> None:
        """Also cuts short an encoding that nobody waits for."""
        self._blocks.clear()
        self._budget.held.add(-self._reserved_bytes)
        self._reserved_bytes = 0

    def __len__(self) -> int:
        return self._tokens

    def __iter__(self) -> Iterator[Delta]:
        unpacker = msgpack.Decoder(list[Delta], dec_hook=lambda _, index: self._choices[index])
        for block in self._blocks:
            yield from unpacker.decode(block)

    @overload
    def __getitem__(self, index: int) -> Delta: ...

    @overload
    def __getitem__(self, index: slice) -> list[Delta]: ...

    def __getitem__(self, index: int | slice) -> Delta | list[Delta]:
        """Unpacks everything, so iterate instead where the answer may be long."""
        return list(self)[index]

    def __reversed__(self) -> Iterator[Delta]:
        return reversed(list(self))

    def _json_bytes(self, tokens: int) -> int:
        """Estimates the body's size with so many tokens, and refuses one that is too large."""
        if (size := self._prompt_bytes + tokens * self._token_bytes) > MAX_ANSWER_BYTES:
            message = (
                f"{tokens} tokens would take about {size} bytes, past the limit of {MAX_ANSWER_BYTES} for an "
                "answer that is not streamed; stream it, or lower n, max_tokens or the number of logprobs"
            )
            raise ApiError(400, message, code="answer_too_large")
        return size

    def _reserve(self, size: int, limit: int) -> None:
        if size <= self._reserved_bytes:
            return
        if not self._budget.held.try_add(size - self._reserved_bytes, limit):
            message = (
                f"the answers that are not streamed would pass their limit of {limit} bytes in all; "
                "try again, or stream this one"
            )
            raise ApiError(429, message, code="answers_full")
        self._reserved_bytes = size
