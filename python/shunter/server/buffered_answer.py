"""Holds the tokens of an answer that is not streamed, packed."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import overload

from msgspec import msgpack

from shunter.api.neutral.adapter import Reply
from shunter.api.neutral.events import Choice, Delta, Generation
from shunter.server.answer_budget import Reservation

TOKENS_PER_ARRAY = 64
ARRAY_MARKER = b"\xdc"  # MessagePack follows it with the number of items, in two bytes.
# These are sizes of packed answers. The event loop encodes a short one itself, in a millisecond or so.
SHORT_ANSWER_BYTES = 32 << 10
LONG_ANSWER_BYTES = 4 << 20

_PACKER = msgpack.Encoder(enc_hook=lambda _choice: None)
# More threads would only take turns at the GIL from the event loop. Long answers have one of their own.
_ENCODER = ThreadPoolExecutor(1, "shunter-answers")
_LONG_ENCODER = ThreadPoolExecutor(1, "shunter-long-answers")


def encoder_for(size: int) -> ThreadPoolExecutor:
    return _LONG_ENCODER if size > LONG_ANSWER_BYTES else _ENCODER


class _PackedDeltas:
    """One choice's deltas, as MessagePack arrays of TOKENS_PER_ARRAY at most."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._arrays: list[bytes] = []
        self._open = bytearray()  # These are the items of the next array.
        self._open_count = 0

    def append(self, delta: Delta) -> int:
        """Returns the bytes that it takes."""
        before = len(self._open)
        _PACKER.encode_into(delta, self._open, before)
        size = len(self._open) - before
        self._open_count += 1
        if self._open_count == TOKENS_PER_ARRAY:
            self._arrays.append(self._open_array())
            self._open, self._open_count = bytearray(), 0
        return size

    def __iter__(self) -> Iterator[Delta]:
        unpacker = msgpack.Decoder(list[Delta], dec_hook=lambda _type, _nil: self._choice)
        for array in (*self._arrays, self._open_array()):
            yield from unpacker.decode(array)

    def _open_array(self) -> bytes:
        return ARRAY_MARKER + self._open_count.to_bytes(2) + self._open


class BufferedAnswer(Sequence[Delta]):
    """Packed, a token takes about 30 bytes, an eighth of what its objects do. Growing may raise ApiError.

    The deltas come out a choice at a time, so a reply need not hold more than one choice unencoded.
    """

    def __init__(self, generation: Generation, reservation: Reservation) -> None:
        self._packed = {choice: _PackedDeltas(choice) for choice in generation.choices}
        self._reservation = reservation
        self._tokens = self._packed_bytes = 0

    def extend(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._packed_bytes += self._packed[delta.choice].append(delta)
        self._tokens += len(deltas)
        self._reservation.json_bytes(self._tokens)
        self._reservation.grow_to(self._reservation.prompt_bytes + self._packed_bytes)

    async def encode(self, reply: Reply) -> bytes:
        self._reservation.grow_to(self._packed_bytes + self._reservation.json_bytes(self._tokens))
        if (size := self._reservation.prompt_bytes + self._packed_bytes) <= SHORT_ANSWER_BYTES:
            return reply.whole(self)
        try:
            return await asyncio.get_running_loop().run_in_executor(encoder_for(size), reply.whole, self)
        finally:
            self._packed.clear()  # This also cuts short an encoding that nobody waits for.

    def __len__(self) -> int:
        return self._tokens

    def __iter__(self) -> Iterator[Delta]:
        return chain.from_iterable(self._packed.values())

    @overload
    def __getitem__(self, index: int) -> Delta: ...

    @overload
    def __getitem__(self, index: slice) -> list[Delta]: ...

    def __getitem__(self, index: int | slice) -> Delta | list[Delta]:
        """Unpacks everything, so iterate instead where the answer may be long."""
        return list(self)[index]

    def __reversed__(self) -> Iterator[Delta]:
        return reversed(list(self))
