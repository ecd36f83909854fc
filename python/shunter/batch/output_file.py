"""Writes a batch's results, so that an interrupt or a crash loses none that was finished."""

import fcntl
import os
import shutil
import stat
import tempfile
import uuid
from array import array
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from shunter._core import InvalidInput
from shunter.batch.input_file import BatchRequest, Line, read_lines
from shunter.http.errors import ApiError

ROW_ID_PREFIX = "batch_req_"
ROW_START = b'{"id":"' + ROW_ID_PREFIX.encode()
LONGEST_CHECKED_LINE = 1 << 24  # This is in characters.


class _Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Row(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    error: Any


def _is_stdout_or_stderr(status: os.stat_result) -> bool:
    for descriptor in (1, 2):
        with suppress(OSError):  # It is closed.
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


class OutputFile:
    """Each row is appended as its request ends. `sort` then puts a regular file into the input's order."""

    def __init__(self, path: Path) -> None:
        """Opens `path`, so that one which cannot be written fails early, but leaves what it holds."""
        self._path = path
        self._file = path.open("ab")
        # Rows are found again by their offsets, so a file that others write to is treated as a pipe.
        status = os.fstat(self._file.fileno())
        self._regular = stat.S_ISREG(status.st_mode) and not _is_stdout_or_stderr(status)
        try:
            if self._regular:
                self._claim()
        except BaseException:
            self.close()
            raise
        self._size = 0
        self._offsets = array("q")  # Where the row of each line of the input starts, or -1.
        self._earlier: dict[str, int] = {}  # The same, by custom_id, for an earlier run's answers.
        self.answered = self.failed = self.kept = 0
        self.first_error = ""

    def clear(self) -> None:
        if self._regular:
            self._file.truncate(0)

    def resume(self) -> None:
        """Keeps an earlier run's answers. Its errors go, as does a last row that was cut short."""
        if not self._regular:
            raise InvalidInput(f"--resume needs a regular file of its own, but {self._path} is not one")
        data = b"\n"
        with self._path.open("rb") as rows:
            for number, data in enumerate(rows, 1):
                try:
                    row = msgspec.json.decode(data, type=_Row)
                except (msgspec.DecodeError, UnicodeError) as error:
                    if not data.endswith(b"\n") and data.startswith(ROW_START[: len(data)]):
                        self._file.truncate(self._size)
                        return
                    if data.strip():
                        raise InvalidInput(f"line {number} of {self._path} is no result: {error}") from error
                else:
                    if row.error is None and row.custom_id is not None:
                        self._earlier[row.custom_id] = self._size
                self._size += len(data)
        if not data.endswith(b"\n"):
            self._append(b"\n")

    def keep_earlier(self, line: Line) -> bool:
        """Returns whether an earlier run has answered `line`."""
        if line.custom_id not in self._earlier:
            return False
        self._place(line, self._earlier.pop(line.custom_id))
        self.kept += 1
        return True

    def write(self, line: Line, body: bytes, error: ApiError | None = None) -> None:
        """`body` is what a server would have sent, an error included."""
        name = uuid.uuid4().hex
        response = _Response(error.status if error else 200, f"req_{name}", msgspec.Raw(body))
        cause = error and {"code": error.code, "message": error.message, "line": line.number}
        self._place(line, self._size)
        self._append(msgspec.json.encode(_Row(ROW_ID_PREFIX + name, line.custom_id, response, cause)) + b"\n")
        self.answered += error is None
        self.failed += error is not None
        if error and not self.first_error:
            self.first_error = f"such as line {line.number}: {error.message}"

    def summary(self) -> str:
        kept = f", {self.kept:,} kept from before" if self.kept else ""
        return f"{self.answered:,} answered, {self.failed:,} failed{kept}"

    def sort(self) -> None:
        """The sorted copy replaces the file only once it is whole. Earlier answers to no line go last."""
        if not self._regular:
            return
        target = self._path.resolve()
        with target.open("rb") as rows, tempfile.TemporaryDirectory(dir=target.parent) as folder:
            copy = Path(folder, target.name)
            with copy.open("wb") as ordered:
                for offsets in (self._offsets, self._earlier.values()):
                    for offset in (offset for offset in offsets if offset >= 0):
                        rows.seek(offset)
                        ordered.write(rows.readline())
                ordered.flush()
                os.fsync(ordered)
            shutil.copymode(target, copy)
            copy.replace(target)

    def close(self) -> None:
        self._file.close()

    def _claim(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"another run is writing {self._path}") from None
        except OSError:
            pass  # Some cluster file systems are mounted without locks.
        with self._path.open("rb") as held, closing(read_lines(held, LONGEST_CHECKED_LINE)) as lines:
            first = next(lines, None)
        if first is not None and isinstance(first.request, BatchRequest):
            raise InvalidInput(f"{self._path} holds requests, so it cannot be the output")

    def _place(self, line: Line, offset: int) -> None:
        self._offsets.extend([-1] * (line.number - len(self._offsets)))
        self._offsets[line.number - 1] = offset

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._size += len(data)
