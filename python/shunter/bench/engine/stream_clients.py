"""Reads thousands of chat streams, at a small part of what they cost the server, and checks each.

The clients are processes that parse no JSON. Every token of the model is one word that begins with " w", so
counting those two bytes counts the tokens that arrived.
"""

import json
import re
import resource
import select
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec

from shunter.bench.report import CheckFailed

WORD_START = b" w"
KEPT_BYTES = 1024  # A stream's end, with its finish reason and its usage, is shorter than this.
READ_BYTES = 1 << 16
SILENT_SECONDS = 60
# Without this pause a client would sleep in epoll, and the server's every send would pay for waking it.
PAUSE_SECONDS = 0.002


class Outcome(msgspec.Struct, kw_only=True):
    began: float  # This and the next two are readings of time.monotonic, which all processes share.
    connected: float  # By then, every request had been sent.
    ended: float
    reads: int
    cpu_seconds: float
    faults: list[str]


def read_streams(url: str, streams: int, tokens: int, clients: int) -> Outcome:
    """Opens all streams at once, from `clients` processes. Raises CheckFailed unless each is whole."""
    with ExitStack() as stack:
        processes = []
        for share in (len(range(client, streams, clients)) for client in range(clients)):
            command = [sys.executable, "-m", __name__, url, str(share), str(tokens)]
            processes.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
            stack.callback(processes[-1].kill)
        pipes = [(process.stdin, process.stdout) for process in processes if process.stdin and process.stdout]
        for _, replies in pipes:
            replies.readline()
        for commands, _ in pipes:
            commands.close()  # This is the signal to start.
        try:
            outcomes = [msgspec.json.decode(replies.read(), type=Outcome) for _, replies in pipes]
        except msgspec.DecodeError as error:
            raise CheckFailed("a client process failed") from error
    if faults := [fault for outcome in outcomes for fault in outcome.faults]:
        raise CheckFailed(f"{len(faults):,} of {streams:,} streams were not whole, such as: {faults[0]}")
    return Outcome(
        began=min(outcome.began for outcome in outcomes),
        connected=max(outcome.connected for outcome in outcomes),
        ended=max(outcome.ended for outcome in outcomes),
        reads=sum(outcome.reads for outcome in outcomes),
        cpu_seconds=sum(outcome.cpu_seconds for outcome in outcomes),
        faults=[],
    )


@dataclass(slots=True)
class StreamCheck:
    head: bytes = b""
    tail: bytes = b""
    words: int = 0

    def take(self, data: bytes) -> None:
        joined = self.tail + data
        self.words += joined.count(WORD_START, max(len(self.tail) - len(WORD_START) + 1, 0))
        self.tail = joined[-KEPT_BYTES:]
        if len(self.head) < KEPT_BYTES:
            self.head += data[:KEPT_BYTES]

    def fault(self, tokens: int) -> str | None:
        if not self.head.startswith(b"HTTP/1.1 200"):
            return f"the answer was {self.head[:12]!r} ... {self.tail[-200:]!r}"
        if not re.search(rb"data: \[DONE]\n\n\r\n0\r\n\r\n\Z", self.tail):
            return f"it ended with {self.tail[-200:]!r}"
        if self.words != tokens:
            return f"{self.words} of {tokens} tokens came"
        if not re.search(
            rb'"finish_reason":"length".*"completion_tokens":%d\b' % tokens, self.tail, re.DOTALL
        ):
            return f"its finish reason or its usage is wrong: {self.tail[-400:]!r}"
        return None


def _request(tokens: int) -> bytes:
    body = json.dumps(
        {
            "messages": [{"role": "user", "content": "w1 w2 w3"}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _read(url: str, count: int, tokens: int) -> Outcome:
    address, request = urlsplit(url), _request(tokens)
    began, cpu_before = time.monotonic(), time.process_time()
    streams: dict[int, tuple[socket.socket, StreamCheck]] = {}
    poller = select.epoll()
    for _ in range(count):
        connection = socket.create_connection((address.hostname, address.port or 80), SILENT_SECONDS)
        connection.sendall(request)
        connection.setblocking(False)
        streams[connection.fileno()] = connection, StreamCheck()
        poller.register(connection, select.EPOLLIN)
    connected, reads, faults = time.monotonic(), 0, []
    while streams and (ready := poller.poll(SILENT_SECONDS)):
        reads += len(ready)
        for descriptor, _ in ready:
            connection, check = streams[descriptor]
            try:
                data = connection.recv(READ_BYTES)
            except ConnectionError:
                data = b""
            if data:
                check.take(data)
                continue
            del streams[descriptor]
            connection.close()
            if fault := check.fault(tokens):
                faults.append(fault)
        time.sleep(PAUSE_SECONDS)
    faults += [f"nothing came for {SILENT_SECONDS} s"] * len(streams)
    cpu_seconds = time.process_time() - cpu_before
    ended = time.monotonic()
    return Outcome(
        began=began, connected=connected, ended=ended, reads=reads, cpu_seconds=cpu_seconds, faults=faults
    )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("ready", flush=True)
    sys.stdin.read()
    sys.stdout.buffer.write(msgspec.json.encode(_read(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
