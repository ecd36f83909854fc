"""A log handler that never makes its caller wait, however slowly the log is read."""

import logging
import os
import select
import threading
from collections import deque
from collections.abc import Iterator

MAX_UNWRITTEN_BYTES = 4 * 2**20
# Lines below this level are dropped at half the limit, which leaves room for those that explain a failure.
KEPT_LEVEL = logging.ERROR
BATCH_SECONDS = 0.05
FLUSH_SECONDS = 2
# A record with this attribute may wait for BATCH_SECONDS, so that thousands a second cost few wake-ups.
BATCHED = "batched"


class BackgroundHandler(logging.Handler):
    """A thread writes the lines. Those that find no room are dropped, and their number is logged."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        # Each count has one writer: the handler's lock covers the first two, and the thread has the others.
        self._queued_bytes = 0
        self._dropped = 0
        self._written_bytes = 0
        self._reported_drops = 0
        self._pending = threading.Event()
        self._urgent = threading.Event()
        self._written = threading.Condition()
        threading.Thread(target=self._run, name="log writer", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        room = MAX_UNWRITTEN_BYTES if record.levelno >= KEPT_LEVEL else MAX_UNWRITTEN_BYTES // 2
        if self._queued_bytes - self._written_bytes > room:
            self._dropped += 1
            return
        try:
            line = self._encode(record)
        except Exception:
            self.handleError(record)
            return
        self._queued_bytes += len(line)
        self._lines.append(line)
        if not hasattr(record, BATCHED):
            self._urgent.set()
        if not self._pending.is_set():
            self._pending.set()

    def flush(self) -> None:
        """Waits at most FLUSH_SECONDS, so that a log which nobody reads cannot keep a process alive."""
        queued = self._queued_bytes
        self._urgent.set()
        with self._written:
            self._written.wait_for(lambda: self._written_bytes >= queued, FLUSH_SECONDS)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _run(self) -> None:
        while self._pending.wait():
            self._pending.clear()
            self._urgent.clear()
            for chunk in self._take_chunks():
                self._write(chunk)
                with self._written:
                    self._written_bytes += len(chunk)
                    self._written.notify_all()
            if dropped := self._dropped - self._reported_drops:
                self._reported_drops += dropped
                message = f"Dropped {dropped} lines, because the log was read too slowly"
                self._write(
                    self._encode(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (), None))
                )
            self._urgent.wait(BATCH_SECONDS)

    def _take_chunks(self) -> Iterator[bytes]:
        """A pipe keeps a write of PIPE_BUF bytes whole, so the lines of several processes do not mix."""
        chunk = b""
        while self._lines:
            line = self._lines.popleft()
            if chunk and len(chunk) + len(line) > select.PIPE_BUF:
                yield chunk
                chunk = b""
            chunk += line
        yield chunk

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Whoever shares the descriptor may have made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:  # A closed pipe or a full disk costs the lines, and must not stop the server.
                return
