"""The router's end of a link to one front process of a replica, and the calls that it carries."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import ClientWebSocketResponse

from shunter.http.link import Link
from shunter.http.protocol import (
    FROM_REPLICA,
    CacheChanges,
    Cancel,
    Events,
    Message,
    Poll,
    Report,
    Status,
    WatchCache,
)


class Call:
    """Events go straight to `journal` and `write`, so that a token wakes no task. Other messages wait for
    `receive`."""

    # With thousands of streams, each object that a token touches is a miss in the CPU's cache.
    __slots__ = ("_inbox", "answered", "front", "journal", "number", "send", "write")

    def __init__(self, number: int, link: Link, front: int) -> None:
        self.number = number
        self.front = front
        self.send = link.send
        self.journal = bytearray()
        self.write: Callable[[bytes], None] = lambda _: None
        self.answered = False  # The replica has ended the call, which therefore needs no Cancel.
        self._inbox: asyncio.Queue[Message | Exception] = asyncio.Queue()

    def deliver(self, message: Message | Exception) -> None:
        self._inbox.put_nowait(message)

    async def receive(self) -> Message:
        """Raises any exception that was delivered. The monitor gives this wait its deadline."""
        if isinstance(message := await self._inbox.get(), Exception):
            try:
                raise message
            finally:
                del message  # Otherwise it would form a cycle with this frame.
        return message


class ReplicaLink:
    def __init__(
        self,
        socket: ClientWebSocketResponse,
        front: int,
        on_status: Callable[[Status], None],
        on_changes: Callable[[CacheChanges], None],
    ) -> None:
        self.front = front
        self.heard = True  # Any data sets this, and the monitor clears it.
        self.silence = 0.0
        self.is_polling = False
        self.is_watching = False
        self.calls: dict[int, Call] = {}
        self._link = Link(socket)
        self._on_status = on_status
        self._on_changes = on_changes
        self._numbers = itertools.count(1)

    async def run(self) -> None:
        await self._link.run(FROM_REPLICA, self._on_batch)

    def poll(self) -> None:
        self.is_polling = True
        self._link.send(Poll(0))

    def watch_cache(self, version: int) -> None:
        self.is_watching = True
        self._link.send(WatchCache(0, version))

    @contextmanager
    def call(self) -> Iterator[Call]:
        """Leaving the block cancels the replica's work."""
        call = Call(next(self._numbers), self._link, self.front)
        self.calls[call.number] = call
        try:
            yield call
        finally:
            del self.calls[call.number], call.write  # The second breaks a cycle of references.
            if not call.answered:
                call.send(Cancel(call.number))

    def _on_batch(self, messages: list[Message]) -> None:
        self.heard = True
        calls = self.calls
        for message in messages:
            if (call := calls.get(message.call)) is None:
                if isinstance(message, Report):
                    self.is_polling = False
                    self._on_status(message.status)
                elif isinstance(message, CacheChanges):
                    self._on_changes(message)
            elif type(message) is Events:
                call.journal += message.journal
                call.write(message.data)
            else:
                call.deliver(message)
