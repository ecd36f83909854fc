"""Runs several front processes as one server: one port, one drain, and one exit.

The supervisor accepts the connections and passes each to a process. With SO_REUSEPORT the kernel would spread
them only on average, would lose those queued for a process that dies, and would let a second server of the
same user take half of them without an error.
"""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import uvloop

from shunter._core import Error
from shunter.http.connections import CONNECTIONS_A_TURN, Acceptor
from shunter.http.lifecycle import STOP_SIGNALS
from shunter.http.processes.front_process import MAX_MESSAGE_BYTES, Main, Message, Pulse, Start, send
from shunter.http.shared import SharedNumbers
from shunter.observability import process

MAX_PROCESSES = 256
START_SECONDS = 300
# A process whose event loop stands still is first passed over for new connections, and later killed.
STALLED_SECONDS = 3
SILENT_SECONDS = 60
EXIT_SECONDS = 10
TICK_SECONDS = 0.05
# A process that dies this often within the window will go on dying, so the server ends.
MAX_DEATHS = 3
DEATH_WINDOW_SECONDS = 60
# A process loses its turn while it has this many more open connections than another.
MAX_LEAD = 32

# The arguments are the supervisor's sys.path, so that the child imports the same code.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from shunter.http.processes.front_process import main; main()"
)

log = logging.getLogger(__name__)


class FrontEndFailed(Error):
    """A front process reported a failure, or could not be replaced."""


def serve_in_processes(
    listener: socket.socket,
    count: int,
    main: Main,
    *,
    shutdown_timeout: float,
    on_ready: Callable[[], None],
    descriptors: Callable[[], Sequence[int]] = tuple,
) -> None:
    """Runs `await main(listener, lifecycle, *descriptors())` in each of `count` new processes, so `main` must
    be picklable. Each process takes its descriptors over. No connection is accepted before `on_ready`.

    Returns after SIGTERM or SIGINT and the drain that follows. Raises FrontEndFailed."""

    async def supervise() -> None:
        await _Supervisor(listener, count, main, shutdown_timeout, on_ready, descriptors).run()

    uvloop.run(supervise())


@dataclass(eq=False)
class _Child:
    index: int
    process: subprocess.Popen[bytes]
    channel: socket.socket
    started_at: float
    ready: bool = False
    drained: bool = False
    connections: int = 0  # All that it has been given.
    told: Message | None = None  # The last of DRAIN, STOP and FAILED that it was sent.
    beats: float = 0
    silent_ticks: int = 0
    killed_for: str = ""


class _Supervisor:
    def __init__(
        self,
        listener: socket.socket,
        count: int,
        main: Main,
        shutdown_timeout: float,
        on_ready: Callable[[], None],
        descriptors: Callable[[], Sequence[int]],
    ) -> None:
        self._listener = listener
        self._address = listener.getsockname()
        self._main = main
        self._shutdown_timeout = shutdown_timeout
        self._on_ready = on_ready
        self._descriptors = descriptors
        self._loop = asyncio.get_running_loop()
        self._shared = SharedNumbers.create(count)
        # Asking for a number takes a lock, which a stalled process could hold later on.
        self._pulse = Pulse(self._shared)
        self._in_flight = self._shared.gauge("in_flight")
        self._acceptor = Acceptor(listener, self._on_connections)
        self._children: deque[_Child] = deque()  # The first has the next turn.
        self._undelivered: list[socket.socket] = []
        self._deaths = [deque[float](maxlen=MAX_DEATHS) for _ in range(count)]
        self._serving = False
        self._drain_deadline: float | None = None
        self._exit_deadline: float | None = None
        self._failure: str | None = None

    async def run(self) -> None:
        for number in STOP_SIGNALS:
            self._loop.add_signal_handler(number, self._on_signal)
        try:
            for index in range(self._shared.process_count):
                self._start(index)
            while self._children:
                await asyncio.sleep(TICK_SECONDS)
                self._tick()
        finally:
            self._acceptor.pause()
            for child in self._children:
                child.process.kill()
                child.process.wait()
        if self._failure is not None:
            raise FrontEndFailed(self._failure)

    def _start(self, index: int) -> None:
        channel, childs_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ExitStack() as stack:
            stack.enter_context(childs_end)
            inherited = list(self._descriptors())
            for descriptor in inherited:
                stack.callback(os.close, descriptor)
            start = Start(
                main=self._main,
                index=index,
                process_count=self._shared.process_count,
                supervisor_pid=os.getpid(),
                address=self._address,
                observability=process.options,
                channel=childs_end.fileno(),
                shared=self._shared.descriptor,
                inherited=inherited,
            )
            message = stack.enter_context(os.fdopen(os.memfd_create("shunter-start"), "w+b"))
            pickle.dump(start, message)
            message.seek(0)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # The child inherits the mask.
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            started = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *sys.path],
                stdin=message,
                pass_fds=[start.channel, start.shared, *inherited],
            )
        channel.setblocking(False)
        child = _Child(index, started, channel, time.monotonic())
        self._children.append(child)
        self._loop.add_reader(channel.fileno(), self._read, child)

    def _read(self, child: _Child) -> None:
        while True:
            try:
                message = child.channel.recv(MAX_MESSAGE_BYTES)
            except BlockingIOError:
                return
            except ConnectionResetError:  # It died with messages unread. Its own may still follow.
                continue
            match message[0] if message else None:
                case Message.READY:
                    child.ready = True
                    self._on_child_ready(child)
                case Message.DRAINED:
                    child.drained = True
                case Message.FAILED:
                    self._fail(message[1:].decode(errors="replace"))
                case _:
                    child.drained = True
                    self._loop.remove_reader(child.channel.fileno())
                    return

    def _on_child_ready(self, child: _Child) -> None:
        if self._serving:
            log.info("Front process %d serves again, as pid %d", child.index, child.process.pid)
        elif self._exit_deadline is None and all(other.ready for other in self._children):
            self._serving = True
            self._on_ready()
            self._acceptor.resume()

    def _on_signal(self) -> None:
        log.info("Shutting down; requests in flight: %d", self._in_flight.total())
        if self._drain_deadline is None and self._serving:
            self._drain_deadline = time.monotonic() + self._shutdown_timeout
        else:
            self._stop()
        self._tell_children()

    def _fail(self, cause: str) -> None:
        if self._exit_deadline is None:
            self._failure = cause
        self._stop()

    def _stop(self) -> None:
        self._acceptor.pause()
        self._listener.close()
        self._exit_deadline = self._exit_deadline or time.monotonic() + EXIT_SECONDS
        self._tell_children()

    def _tell_children(self) -> None:
        if self._exit_deadline is not None:
            order = Message.STOP if self._failure is None else Message.FAILED
        elif self._drain_deadline is not None:
            order = Message.DRAIN
        else:
            return
        for child in self._children:
            if not child.ready:
                child.process.kill()  # It has no request to finish.
            elif child.told != order:
                try:
                    send(child.channel, order, self._failure or "")
                    child.told = order
                except BlockingIOError:
                    pass  # Its channel is full of connections. The next tick tries again.

    def _tick(self) -> None:
        now = time.monotonic()
        for child in list(self._children):
            if child.process.poll() is not None:
                self._on_exit(child, now)
            elif not child.killed_for and (reason := self._overdue(child, now)):
                child.killed_for = reason
                child.process.kill()
        if self._drain_deadline is not None and (
            now >= self._drain_deadline or all(child.drained for child in self._children)
        ):
            self._stop()
        self._tell_children()
        if self._undelivered and self._exit_deadline is None:
            self._acceptor.resume()
            self._on_connections([])

    def _overdue(self, child: _Child, now: float) -> str:
        if self._exit_deadline is not None and now > self._exit_deadline:
            return f"did not exit within {EXIT_SECONDS} s"
        if not child.ready:
            return f"was not ready within {START_SECONDS} s" if now > child.started_at + START_SECONDS else ""
        # Silence is counted in ticks, so that a server which was suspended as a whole blames no process.
        beats = self._pulse.beats.parts[child.index]
        child.beats, child.silent_ticks = beats, child.silent_ticks + 1 if beats == child.beats else 0
        silent = child.silent_ticks * TICK_SECONDS > SILENT_SECONDS
        return f"was unresponsive for {SILENT_SECONDS} s" if silent else ""

    def _on_exit(self, child: _Child, now: float) -> None:
        self._read(child)
        self._loop.remove_reader(child.channel.fileno())
        child.channel.close()
        self._children.remove(child)
        self._shared.release(child.index)
        status = child.process.returncode
        how = f"exited with status {status}" if status >= 0 else f"ended on signal {-status}"
        event = f"process {child.index} (pid {child.process.pid}) {child.killed_for or how}"
        if self._exit_deadline is not None or self._drain_deadline is not None:
            if child.ready and status:
                log.error("Front %s", event)
            return
        deaths = self._deaths[child.index]
        deaths.append(now)
        if not self._serving:
            self._fail(f"front {event} while the server started")
        elif len(deaths) == MAX_DEATHS and now - deaths[0] < DEATH_WINDOW_SECONDS:
            self._fail(f"front {event}, and has died {MAX_DEATHS} times in {DEATH_WINDOW_SECONDS} s")
        elif not child.ready and child.killed_for:
            self._fail(f"front {event}")
        else:
            log.error("Front %s. Its requests are lost, and another is starting", event)
            self._start(child.index)

    def _on_connections(self, connections: list[socket.socket]) -> None:
        """Deals them out in turn. While no process can take some, no more are accepted."""
        waiting, self._undelivered = self._undelivered + connections, []
        while waiting and (hands := self._deal(waiting[:CONNECTIONS_A_TURN])):
            del waiting[:CONNECTIONS_A_TURN]
            for child, hand in hands.items():
                self._deliver(child, hand)
        self._undelivered += waiting
        if len(self._undelivered) >= CONNECTIONS_A_TURN:
            self._acceptor.pause()

    def _deal(self, connections: list[socket.socket]) -> dict[_Child, list[socket.socket]]:
        closed = self._pulse.closed_connections.parts
        ready = [child for child in self._children if child.ready]
        responsive = [child for child in ready if child.silent_ticks * TICK_SECONDS < STALLED_SECONDS]
        loads = {child: child.connections - closed[child.index] for child in responsive or ready}
        hands: dict[_Child, list[socket.socket]] = {}
        for connection in connections if loads else ():
            most = min(loads.values()) + MAX_LEAD
            while (child := self._children[0]) not in loads or loads[child] > most:
                self._children.rotate(-1)
            self._children.rotate(-1)
            loads[child] += 1
            hands.setdefault(child, []).append(connection)
        return hands

    def _deliver(self, child: _Child, hand: list[socket.socket]) -> None:
        try:
            message = bytes([Message.CONNECTIONS]) + bytes(len(hand))
            socket.send_fds(child.channel, [message], [connection.fileno() for connection in hand])
        except OSError:  # It has died, or its channel is full.
            self._undelivered += hand
            return
        child.connections += len(hand)
        for connection in hand:
            connection.close()
