"""One end of a lasting connection between a router and a replica.

It is a WebSocket, each of whose messages is a MessagePack array of the protocol's messages. All that is sent
in one turn of the event loop leaves in one write, such as a whole step's tokens for every stream.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web

from shunter.http.protocol import Message

BATCH_BYTES = 2**20  # A batch is closed once it is this long, so the other end never waits long for data.
MAX_BATCH_BYTES = 2**30
_ARRAY_HEADER = struct.Struct(">BI")
_ARRAY_32 = 0xDD
_encode = msgspec.msgpack.Encoder().encode


class Link:
    def __init__(self, socket: web.WebSocketResponse | ClientWebSocketResponse) -> None:
        self.backlog = 0  # This counts the bytes that the socket has not taken yet.
        self._socket = socket
        self._unsent: deque[bytes] = deque()
        self._has_unsent = asyncio.Event()
        self._written = 0
        # Each waiter comes with the value that `_written` must reach.
        self._flushes: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._closed = False

    def send(self, message: Message) -> None:
        """Never waits. A sender that can outrun the link must watch `backlog`."""
        if self._closed:
            return
        if not self._unsent:
            self._has_unsent.set()
        self._unsent.append(data := _encode(message))
        self.backlog += len(data)

    def flushed(self) -> asyncio.Future[None]:
        """The future is done once the socket has taken all that was sent so far, or has closed."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self.backlog and not self._closed:
            self._flushes.append((self._written + self.backlog, future))
        else:
            future.set_result(None)
        return future

    async def run(self, decoder: msgspec.msgpack.Decoder[Any], on_batch: Callable[[list[Any]], None]) -> None:
        """Carries messages until the connection ends. Raises DecodeError if the other end sends nonsense."""
        writing = asyncio.create_task(self._write())
        try:
            while (received := await self._socket.receive()).type is WSMsgType.BINARY:
                on_batch(decoder.decode(received.data))
        finally:
            writing.cancel()
            self._closed = True
            self._unsent.clear()
            self._advance(self.backlog)

    async def _write(self) -> None:
        with suppress(ConnectionError):  # `run` meets the end of the connection too.
            while await self._has_unsent.wait():
                batch, size = [], 0
                while self._unsent and size < BATCH_BYTES:
                    batch.append(data := self._unsent.popleft())
                    size += len(data)
                if not self._unsent:
                    self._has_unsent.clear()
                await self._socket.send_bytes(b"".join([_ARRAY_HEADER.pack(_ARRAY_32, len(batch)), *batch]))
                self._advance(size)

    def _advance(self, size: int) -> None:
        self.backlog -= size
        self._written += size
        while self._flushes and self._flushes[0][0] <= self._written:
            if not (future := self._flushes.popleft()[1]).done():
                future.set_result(None)
