"""Where a process's connections come from: a listening socket, or the supervisor that has one."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

from aiohttp import web

# The event loop's own server accepts one connection a turn, so a burst would wait behind every stream. This
# many also fit in one message to a front process, which holds at most 253 descriptors.
CONNECTIONS_A_TURN = 250
RETRY_SECONDS = 1

log = logging.getLogger(__name__)

OnConnections = Callable[[list[socket.socket]], None]


class Supervised(Protocol):
    """A front process's view of its supervisor's listening socket."""

    def getsockname(self) -> Any: ...

    def receiving(self, server: web.Server) -> AbstractContextManager[None]:
        """Gives `server` this process's connections until the block ends."""


Listener = socket.socket | Supervised


class Acceptor:
    """While it is paused, new connections wait in the kernel's backlog."""

    def __init__(self, listener: socket.socket, on_connections: OnConnections) -> None:
        self._listener = listener
        self._on_connections = on_connections
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        self._accepting = False
        listener.setblocking(False)

    def resume(self) -> None:
        if not self._accepting:
            self._loop.add_reader(self._listener.fileno(), self._accept)
        self._accepting = True

    def pause(self) -> None:
        if self._accepting:
            self._loop.remove_reader(self._listener.fileno())
        self._accepting = False
        if self._retry is not None:
            self._retry.cancel()

    def _accept(self) -> None:
        connections = []
        try:
            for _ in range(CONNECTIONS_A_TURN):
                with suppress(ConnectionAbortedError):
                    connections.append(self._listener.accept()[0])
        except BlockingIOError:
            pass
        except OSError as error:  # The process is out of descriptors or memory, and the socket stays ready.
            log.error("Cannot accept connections for now: %s", error)
            self.pause()
            self._retry = self._loop.call_later(RETRY_SECONDS, self.resume)
        self._on_connections(connections)


class Adopter:
    """Hands accepted connections to an HTTP server."""

    def __init__(self, server: web.Server) -> None:
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def open_connections(self) -> int:
        return len(self._server.connections) + len(self._tasks)

    def adopt(self, connections: list[socket.socket]) -> None:
        for connection in connections:
            task = self._loop.create_task(self._attach(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _attach(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._server, connection)
        except OSError:  # The client has already left.
            connection.close()


@contextmanager
def accepting(listener: socket.socket, server: web.Server) -> Iterator[None]:
    acceptor = Acceptor(listener, Adopter(server).adopt)
    acceptor.resume()
    try:
        yield
    finally:
        acceptor.pause()
