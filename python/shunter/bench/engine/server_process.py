"""A server in a process of its own, for the benchmarks that go through HTTP."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from shunter.bench.driver import TIMEOUT_SECONDS
from shunter.bench.report import CheckFailed


class ServerProcess(NamedTuple):
    url: str
    pid: int

    def cpu_seconds(self) -> dict[int, float]:
        """The CPU time so far of this process and of each of its children, by pid."""
        seconds = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # The process has ended.
                fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                pid, parent, ticks = int(folder.name), int(fields[1]), int(fields[11]) + int(fields[12])
                if self.pid in (pid, parent):
                    seconds[pid] = ticks / os.sysconf("SC_CLK_TCK")
        return seconds


def serving(folder: Path, flags: Mapping[str, object]) -> AbstractContextManager[ServerProcess]:
    """Serves the folder's model with random weights."""
    return listening(["serve", str(folder), "--load-format=dummy"], flags)


@contextmanager
def listening(arguments: list[str], flags: Mapping[str, object]) -> Iterator[ServerProcess]:
    """Runs `shunter ARGUMENTS` on a free port of the loopback interface, and yields once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "shunter", *arguments]
    command += [f"--{name}={value}" for name, value in {**flags, "port": port}.items()]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=environment) as server,
    ):
        try:
            if not _becomes_healthy(server, url := f"http://127.0.0.1:{port}"):
                lines = Path(log.name).read_text(errors="replace").splitlines()
                raise CheckFailed(f"the server did not start: {lines[-1] if lines else 'it said nothing'}")
            yield ServerProcess(url, server.pid)
        finally:
            server.kill()


def _becomes_healthy(server: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            _get(f"{url}/health")
            return True
        time.sleep(0.1)
    return False


def _get(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=TIMEOUT_SECONDS) as answer:
        body: bytes = answer.read()
    return body.decode()


def metric(url: str, name: str) -> float:
    lines = _get(f"{url}/metrics").splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"shunter:{name}{{"))
