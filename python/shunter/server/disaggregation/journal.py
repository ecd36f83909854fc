"""The record of a request's tokens that a router keeps, from which any decoder can go on with the request.

Replaying the tokens through new choices and a new reply rebuilds the state of the detokenizer, the stop
strings, the parsers, the grammar and the usage. Sampling noise depends only on the seed and the position.
"""

import asyncio
import secrets
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

from shunter import _core
from shunter.api.neutral.adapter import Reply
from shunter.api.neutral.events import Delta, Generation
from shunter.generation.choice import Choice, FinishReason
from shunter.http.errors import ApiError

# Each token has an _ENTRY. A choice's first is followed by a _START. With HAS_LOGPROBS there follow a
# _LOGPROBS and its top tokens.
_ENTRY = struct.Struct("<HIB")  # The choice's index, the token and the flags.
_START = struct.Struct("<QI")  # The seed and the cached tokens.
_LOGPROBS = struct.Struct("<fB")  # The token's log-probability, and the number of top tokens.
_TOP = struct.Struct("<If")
FINISHES: tuple[FinishReason | None, ...] = (None, "stop", "length")  # The flags' two lowest bits index this.
_FINISH_FLAGS = {finish: flags for flags, finish in enumerate(FINISHES)}
IS_FIRST = 4
HAS_LOGPROBS = 8
ENDS_BATCH = 16  # A reply may number its events, so a replay gives it the same batches.

# A lost decoder's streams come by the thousand, and more threads would take the GIL from the event loop.
_REPLAYER = ThreadPoolExecutor(1, "shunter-replay")


@dataclass(slots=True)
class _Output:
    """The fields of `_core.Output` that a choice reads."""

    token: int
    finish: FinishReason | None
    cached_tokens: int = 0
    logprob: float = 0
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)


class Journal:
    """Gives a seed to each choice that has none."""

    def __init__(self, generation: Generation, reply: Reply) -> None:
        request = generation.request
        self._choices = generation.choices
        self._reply = reply
        self._streamed = request.stream
        self._indices = {choice: index for index, choice in enumerate(generation.choices)}
        needs_logprobs = not request.stream or getattr(reply, "REPEATS_LOGPROBS", True)
        self._flags = HAS_LOGPROBS if request.sampling.logprobs is not None and needs_logprobs else 0
        # A prompt's scores are not recorded. A reply that has not sent them begins again.
        self._is_kept = request.stream or not any(one.request.prompt_logprobs for one in self._choices)
        for choice in self._choices:
            if choice.request.sampling.seed is None:
                choice.request.sampling.seed = secrets.randbits(64)

    def record(self, deltas: Sequence[Delta]) -> bytes:
        if not self._is_kept:
            return b""
        entries, last = [], deltas[-1]
        for delta in deltas:
            choice = delta.choice
            flags = self._flags | _FINISH_FLAGS[delta.engine_finish] | (ENDS_BATCH if delta is last else 0)
            if delta.position:
                entries.append(_ENTRY.pack(self._indices[choice], delta.token, flags))
            else:
                entries.append(_ENTRY.pack(self._indices[choice], delta.token, flags | IS_FIRST))
                entries.append(_START.pack(choice.request.sampling.seed, choice.cached_tokens))
            if self._flags:
                tops = delta.top_logprobs or ()
                entries.append(_LOGPROBS.pack(delta.logprob, len(tops)))
                entries += [_TOP.pack(*top) for top in tops]
        return b"".join(entries)

    async def replay(self, journal: bytes) -> list[Delta]:
        """Readies the choices' requests to go on after `journal`. Returns the deltas that a buffered reply
        still needs."""
        return await asyncio.wrap_future(_REPLAYER.submit(self._replay, journal))

    def _replay(self, journal: bytes) -> list[Delta]:
        tokens: dict[Choice, list[int]] = {}
        deltas: list[Delta] = []
        try:
            for choice, output, ends_batch in self._read(journal):
                tokens.setdefault(choice, []).append(output.token)
                deltas.append(choice.advance(cast(_core.Output, output)))
                if ends_batch and self._streamed:
                    self._reply.events(deltas)
                    deltas = []
        except (struct.error, IndexError) as error:
            raise ApiError(500, f"the journal does not fit the request: {error}") from error
        for choice, made in tokens.items():
            if choice.finish_reason is None:
                request = choice.request
                request.output_tokens = made
                if len(tokens) == len(self._choices):  # The client has the prompts' scores.
                    request.prompt_logprobs = False
                if request.mask:
                    request.mask = choice.next_bitmasks(())
        return deltas

    def _read(self, journal: bytes) -> Iterator[tuple[Choice, _Output, bool]]:
        offset = 0

        def take(layout: struct.Struct) -> tuple[Any, ...]:
            nonlocal offset
            offset += layout.size
            return layout.unpack_from(journal, offset - layout.size)

        while offset < len(journal):
            index, token, flags = take(_ENTRY)
            choice, output = self._choices[index], _Output(token, FINISHES[flags & 3])
            if flags & IS_FIRST:
                choice.request.sampling.seed, output.cached_tokens = take(_START)
            if flags & HAS_LOGPROBS:
                output.logprob, tops = take(_LOGPROBS)
                output.top_logprobs = [take(_TOP) for _ in range(tops)]
            yield choice, output, bool(flags & ENDS_BATCH)
