"""Holds the tokens of an answer that is not streamed, packed."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import overload

from msgspec import msgpack

from shunter.api.neutral.adapter import Reply
from shunter.api.neutral.events import Delta, Generation
from shunter.server.answer_budget import Reservation

# These are sizes of packed answers. The event loop encodes a short one itself, in a millisecond or so.
SHORT_ANSWER_BYTES = 32 << 10
LONG_ANSWER_BYTES = 4 << 20

# More threads would only take turns at the GIL from the event loop. Long answers have one of their own.
_ENCODER = ThreadPoolExecutor(1, "shunter-answers")
_LONG_ENCODER = ThreadPoolExecutor(1, "shunter-long-answers")


def encoder_for(size: int) -> ThreadPoolExecutor:
    return _LONG_ENCODER if size > LONG_ANSWER_BYTES else _ENCODER


class BufferedAnswer(Sequence[Delta]):
    """Packed, a token takes about 30 bytes, an eighth of what its objects do. Growing may raise ApiError."""

    def __init__(self, generation: Generation, reservation: Reservation) -> None:
        self._choices = generation.choices
        self._reservation = reservation
        self._blocks: list[bytes] = []
        self._packer = msgpack.Encoder(enc_hook={one: at for at, one in enumerate(self._choices)}.__getitem__)
        self._tokens = self._packed_bytes = 0

    def extend(self, deltas: Sequence[Delta]) -> None:
        self._blocks.append(block := self._packer.encode(deltas))
        self._tokens += len(deltas)
        self._packed_bytes += len(block)
        self._reservation.json_bytes(self._tokens)
        self._reservation.grow_to(self._reservation.prompt_bytes + self._packed_bytes)

    async def encode(self, reply: Reply) -> bytes:
        self._reservation.grow_to(self._packed_bytes + self._reservation.json_bytes(self._tokens))
        if (size := self._reservation.prompt_bytes + self._packed_bytes) <= SHORT_ANSWER_BYTES:
            return reply.whole(self)
        try:
            return await asyncio.get_running_loop().run_in_executor(encoder_for(size), reply.whole, self)
        finally:
            self._blocks.clear()  # This also cuts short an encoding that nobody waits for.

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
