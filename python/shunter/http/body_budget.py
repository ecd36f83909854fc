"""Reads requests' bodies within limits on each, and on the memory that all of them hold together."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from shunter.http.errors import ApiError
from shunter.http.shared import Number, SharedNumbers

# JSON may spell a character in 6 bytes, and a token of Russian has up to five of them.
BYTES_PER_TOKEN = 32
LEAST_BODY_LIMIT = 8 << 20
LEAST_BUDGET = 512 << 20
# Bodies above this size get only a share of the budget, so the rest is always there for ordinary ones.
LARGE_BODY_BYTES = 1 << 20
LARGE_SHARE = 3 / 4
# Uploads that have taken longer than this get only a share of that, so they cannot shut out quick ones.
SLOW_SECONDS = 2
SLOW_SHARE = 1 / 2
STALL_SECONDS = 15  # An upload ends if no byte comes for this long.
BODY_SECONDS = 60


class _Claim:
    """One body's part of a budget."""

    def __init__(self, held: Number, holders: str) -> None:
        self._held = held
        self._holders = holders
        self._bytes = 0

    def grow(self, size: int, limit: float) -> None:
        if size > self._bytes:
            if not self._held.try_add(size - self._bytes, limit):
                message = f"{self._holders} fill their budget of {int(limit)} bytes; try again soon"
                raise ApiError(429, message, code="body_budget_full")
            self._bytes = size

    def release(self) -> None:
        self._held.add(-self._bytes)
        self._bytes = 0


class BodyBudget:
    """All front processes of a server share one budget. A body counts only for the bytes that have come, so
    announcing a large one takes nothing from others. Every method runs on the event loop."""

    def __init__(self, shared: SharedNumbers, max_model_len: int) -> None:
        self._held = shared.gauge("body_bytes")
        self._held_by_slow = shared.gauge("slow_upload_bytes")
        self.resize(max_model_len)

    def resize(self, max_model_len: int, more_bytes: int = 0) -> None:
        self.max_body_bytes = max_body_bytes(max_model_len)
        self.total_bytes = max(LEAST_BUDGET, 4 * self.max_body_bytes) + more_bytes

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Counts a body that has come by another way, until the block ends."""
        claim = self._claim()
        claim.grow(size, self._limit_for(size))
        try:
            yield
        finally:
            claim.release()

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytes]:
        """The body counts until the block ends, so the caller must drop it then."""
        claim = self._claim()
        try:
            announced = request.content_length or 0
            claim.grow(announced, self._limit_for(announced))  # What cannot fit is refused before it is sent.
            claim.release()
            yield await self._receive(request.content, announced, claim)
        finally:
            claim.release()

    async def _receive(self, content: StreamReader, announced: int, claim: _Claim) -> bytes:
        clock = asyncio.get_running_loop().time
        began = last_byte = clock()
        slow_claim = _Claim(self._held_by_slow, "slow uploads")
        body = bytearray()
        try:
            while not content.at_eof():
                slow_at = began + SLOW_SECONDS
                due = min(
                    began + BODY_SECONDS,
                    last_byte + STALL_SECONDS,
                    slow_at if clock() < slow_at else math.inf,
                )
                chunk = await _next_chunk(content, due)
                now, size = clock(), len(body) + len(chunk)
                limit = self._limit_for(max(size, announced))
                claim.grow(size, limit)
                body += chunk
                last_byte = now if chunk else last_byte
                if content.at_eof():
                    break
                if now >= began + BODY_SECONDS:
                    raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s")
                if now >= last_byte + STALL_SECONDS:
                    raise ApiError(408, f"no more of the body arrived for {STALL_SECONDS} s")
                if now >= slow_at:
                    slow_claim.grow(size, SLOW_SHARE * limit)
                await asyncio.sleep(0)  # A compressed body can have another chunk ready for a long time.
            return bytes(body)
        finally:
            slow_claim.release()
            body.clear()  # An error's traceback keeps this frame alive.

    def _claim(self) -> _Claim:
        return _Claim(self._held, "the bodies of requests that are arriving or waiting")

    def _limit_for(self, size: int) -> float:
        if size > self.max_body_bytes:
            raise ApiError(413, f"the body is larger than the limit of {self.max_body_bytes} bytes")
        return self.total_bytes * (LARGE_SHARE if size > LARGE_BODY_BYTES else 1)


def max_body_bytes(max_model_len: int) -> int:
    return max(LEAST_BODY_LIMIT, BYTES_PER_TOKEN * max_model_len)


async def _next_chunk(content: StreamReader, due: float) -> bytes:
    """Returns b"" if nothing has come by the loop's time `due`."""
    try:
        if content.is_eof():  # A short body comes with its headers, and needs no timer.
            return await content.readany()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(due):
                return await content.readany()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise ApiError(400, "the body does not match its length or encoding headers") from error
    return b""
