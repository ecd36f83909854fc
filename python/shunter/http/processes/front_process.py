"""One of a server's front processes, and the messages between it and its supervisor.

The supervisor runs this module in a fresh interpreter, with a pickled `Start` on standard input. So no secret
is on a command line, and the two share only descriptors that the child inherits.
"""

import asyncio
import ctypes
import os
import pickle
import signal
import socket
import sys
from array import array
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import uvloop
from aiohttp import web

from shunter._core import Error
from shunter.http.connections import CONNECTIONS_A_TURN, Adopter
from shunter.http.lifecycle import STOP_SIGNALS, Lifecycle
from shunter.http.shared import SharedNumbers
from shunter.observability import process
from shunter.observability.options import ObservabilityOptions

HEARTBEAT_SECONDS = 0.25
MAX_MESSAGE_BYTES = 8192
PR_SET_PDEATHSIG = 1

# It takes a Listener, a Lifecycle, and any further descriptors that the process inherits.
Main = Callable[..., Coroutine[Any, Any, object]]


class Message(IntEnum):
    """The first byte of a message."""

    CONNECTIONS = 1  # To a front process, with their descriptors, and a byte for each.
    DRAIN = 2  # To a front process.
    STOP = 3  # To a front process.
    READY = 4  # From a front process, once it takes connections.
    DRAINED = 5  # From a front process, which goes on refusing requests until all have drained.
    FAILED = 6  # Either way, with the cause. It ends the server.


@dataclass(frozen=True, kw_only=True)
class Start:
    main: Main
    index: int
    process_count: int
    supervisor_pid: int
    address: Any  # The listening socket's.
    observability: ObservabilityOptions
    # The rest are descriptors.
    channel: int
    shared: int
    inherited: list[int]


class Pulse:
    """What each front process tells its supervisor several times a second."""

    def __init__(self, shared: SharedNumbers) -> None:
        self.beats = shared.gauge("heartbeats")
        self.closed_connections = shared.gauge("closed_connections")


def send(channel: socket.socket, kind: Message, text: str = "") -> None:
    """If the other side has died, its end of the channel reports that."""
    with suppress(ConnectionError):
        channel.send((bytes([kind]) + text.encode(errors="backslashreplace"))[:MAX_MESSAGE_BYTES])


class _SupervisedLifecycle(Lifecycle):
    """The supervisor keeps the drain's deadline, and ends all processes together."""

    def __init__(self, shared: SharedNumbers, channel: socket.socket) -> None:
        super().__init__(0, shared)
        self._channel = channel

    def drain(self) -> None:
        self.draining = True
        if not self.in_flight:
            self._on_drained()

    def fail(self, cause: Exception) -> None:
        if self.failure is None:
            send(self._channel, Message.FAILED, str(cause))
        super().fail(cause)

    def _on_drained(self) -> None:
        send(self._channel, Message.DRAINED)


class _Supervisor:
    """The front process's end of the channel."""

    def __init__(self, channel: socket.socket, address: Any, lifecycle: Lifecycle) -> None:
        self._channel = channel
        self._address = address
        self._lifecycle = lifecycle
        self._pulse = Pulse(lifecycle.shared)
        self._loop = asyncio.get_running_loop()
        self._received = 0

    def getsockname(self) -> Any:
        return self._address

    @contextmanager
    def receiving(self, server: web.Server) -> Iterator[None]:
        adopter = Adopter(server)
        self._beat(adopter)
        self._loop.add_reader(self._channel.fileno(), self._read, adopter)
        send(self._channel, Message.READY)
        try:
            yield
        finally:
            self._loop.remove_reader(self._channel.fileno())

    def _beat(self, adopter: Adopter) -> None:
        self._pulse.beats.add()
        self._pulse.closed_connections.set(max(self._received - adopter.open_connections, 0))
        self._loop.call_later(HEARTBEAT_SECONDS, self._beat, adopter)

    def _read(self, adopter: Adopter) -> None:
        room = socket.CMSG_SPACE(CONNECTIONS_A_TURN * array("i").itemsize)
        flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
        with suppress(BlockingIOError):
            for _ in range(CONNECTIONS_A_TURN):
                message, attached, *_ = self._channel.recvmsg(MAX_MESSAGE_BYTES, room, flags)
                match message[0] if message else Message.STOP:
                    case Message.CONNECTIONS:
                        self._received += len(message) - 1
                        numbers = array("i", b"".join(data for *_, data in attached))
                        adopter.adopt([socket.socket(fileno=number) for number in numbers])
                    case Message.DRAIN:
                        self._lifecycle.drain()
                    case Message.FAILED:
                        self._lifecycle.fail(Error(message[1:].decode(errors="replace")))
                    case _:
                        self._lifecycle.draining = True
                        self._lifecycle.ended.set()
                        return


async def _serve(start: Start, channel: socket.socket) -> None:
    lifecycle = _SupervisedLifecycle(SharedNumbers(start.shared, start.process_count, start.index), channel)
    try:
        await start.main(_Supervisor(channel, start.address, lifecycle), lifecycle, *start.inherited)
    except Error as error:
        lifecycle.fail(error)


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A terminal or a service manager signals every process, and the supervisor answers for all. It has kept
    # these blocked since the start.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    start: Start = pickle.load(sys.stdin.buffer)
    if os.getppid() != start.supervisor_pid:  # It died before the kernel was asked to watch it.
        return
    for descriptor in (start.channel, start.shared, *start.inherited):
        os.set_inheritable(descriptor, False)
    process.start(start.observability)
    with socket.socket(fileno=start.channel) as channel:
        uvloop.run(_serve(start, channel))
