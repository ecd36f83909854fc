"""Ends other tasks' waits with an error, at no cost to a wait that is left alone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Interruptible:
    def __init__(self) -> None:
        self._blocks: dict[asyncio.Timeout, Exception | None] = {}

    @asynccontextmanager
    async def block(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout(None)
        self._blocks[timeout] = None
        try:
            async with timeout:
                yield
        except TimeoutError as error:
            raise self._blocks[timeout] or error from None
        finally:
            del self._blocks[timeout]

    def interrupt(self, error: Exception) -> None:
        """Every block that is running raises `error`."""
        for timeout, earlier in self._blocks.items():
            if earlier is None:
                self._blocks[timeout] = error
                timeout.reschedule(0)
