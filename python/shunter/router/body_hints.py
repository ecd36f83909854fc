"""Guesses, from the bytes of a request's body, which decoder had the conversation's last turn.

Only a decoder can turn a body into tokens, so the replicas' reports cannot choose the first one. A good guess
spares a second tokenization, and finds the front process that has the history's tokens cached.
"""

import zlib
from bisect import bisect_right
from typing import NamedTuple

from shunter.http.shared import SharedNumbers
from shunter.router.replicas.replica import Replica

BYTES_PER_TOKEN = 4
LEAST_STEP = 256
MOST_BYTES = 1 << 20  # Conversations differ well before this, and hashing more would hold up the event loop.
# A hint is one word: a checksum, the number of its mark, a decoder's number, and one of its front processes.
FRONT_BITS, DECODER_BITS, MARK_BITS = 8, 12, 12
TARGET_BITS = FRONT_BITS + DECODER_BITS
SHARED = 0  # This decoder's number stands for a beginning that several bodies have gone on from.


def _marks() -> list[int]:
    """The lengths at which a body is hashed. They are closer together than most turns are long."""
    marks = [LEAST_STEP]
    while marks[-1] < MOST_BYTES:
        marks.append(marks[-1] + max(LEAST_STEP, marks[-1] // 64))
    return marks


MARKS = _marks()


class Hint(NamedTuple):
    keys: list[int]  # There is one for each mark in the body.
    known: int = 0  # An earlier body had this many of them.
    decoder: int = SHARED
    front: int = 0

    @property
    def is_shared(self) -> bool:
        return self.known > 0 and self.decoder == SHARED

    def tokens_on(self, decoder: Replica) -> float:
        return MARKS[self.known - 1] / BYTES_PER_TOKEN if decoder.number == self.decoder else 0


NO_HINT = Hint([])


class BodyHints:
    """The router's processes share one table of a fixed size, in which a new hint replaces any other."""

    def __init__(self, shared: SharedNumbers) -> None:
        self._table = shared.hints

    def look_up(self, tenant: str, body: bytes) -> Hint:
        keys, view, start, checksum = [], memoryview(body), 0, zlib.crc32(tenant.encode())
        for number, mark in enumerate(MARKS[: bisect_right(MARKS, len(body))], 1):
            checksum, start = zlib.crc32(view[start:mark], checksum), mark
            keys.append(checksum << MARK_BITS | number)
        for known in range(len(keys), 0, -1):
            key, target = divmod(self._table[self._place(keys[known - 1])], 1 << TARGET_BITS)
            if key == keys[known - 1]:
                return Hint(keys, known, *divmod(target, 1 << FRONT_BITS))
        return Hint(keys)

    def record(self, hint: Hint, decoder: Replica, front: int) -> None:
        """A conversation goes on from each of its turns once. So a second body that goes on from the same
        mark is another conversation, which only begins alike."""
        target = decoder.number << FRONT_BITS | front % (1 << FRONT_BITS)
        if new := hint.keys[hint.known :]:
            self._write(hint.keys[: hint.known][-1:], SHARED)
            self._write(new, target)
        elif not hint.is_shared:
            self._write(hint.keys[-1:], target)

    def _write(self, keys: list[int], target: int) -> None:
        for key in keys:
            self._table[self._place(key)] = key << TARGET_BITS | target

    def _place(self, key: int) -> int:
        return (key >> MARK_BITS) % len(self._table)
