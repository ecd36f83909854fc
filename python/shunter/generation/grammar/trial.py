"""Writes each grammar and tries to compile it in another process.

A long chain of `$ref`s overflows llguidance's stack, and some sets of patterns take it hours. Neither can be
caught on a thread. Writing a large grammar in Python would also compete with the event loop for the GIL.
"""

import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits

from shunter._core import Error, InvalidInput

CPU_SECONDS = 2
WALL_SECONDS = 120  # Only a process that has been stopped, or gets no core, takes this long.
STACK_BYTES = 1 << 20  # This is half of the smallest stack that the server's own threads get.
MEMORY_BYTES = 2 << 30
MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_CAUSE_CHARACTERS = 1000

Writer = Callable[[], str]  # Returns a grammar's source, or raises InvalidInput. It must be picklable.


class OutOfTime(InvalidInput):
    """The trial used up its CPU time, or crashed."""


def unenforceable(cause: str) -> InvalidInput:
    return InvalidInput(f"the schema cannot be enforced: {' '.join(cause[:MAX_CAUSE_CHARACTERS].split())}")


class TrialCompiler:
    """Any thread may call `run`. Each has a process to itself, so no trial waits for another."""

    def __init__(self) -> None:
        self._idle: list[_Process] = []
        self._lock = threading.Lock()

    def run(self, write: Writer, cpu_seconds: float) -> str:
        """Returns the source, which is safe to compile."""
        with self._lock:
            process = self._idle.pop() if self._idle else None
        if process is None or process.child.poll() is not None:
            process = _Process()
        reply = process.ask(pickle.dumps((write, cpu_seconds)))
        with self._lock:
            self._idle.append(process)
        if not reply:
            raise OutOfTime(f"the schema is too deep, or takes over {cpu_seconds:g} s to compile")
        valid, text = pickle.loads(reply)
        if not valid:
            raise InvalidInput(text)
        return str(text)


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own shields the child from Ctrl-C, after which requests still drain.
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as trial; trial.serve()"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        self._link = Connection(ours.detach())
        weakref.finalize(self, _end, self.child, self._link)

    def ask(self, request: bytes) -> bytes:
        with suppress(EOFError, OSError):
            self._link.send_bytes(request)
            if self._link.poll(WALL_SECONDS):
                return self._link.recv_bytes()
        raise Error(f"the process that tries grammars has died, or gave no answer in {WALL_SECONDS} s")


def _end(child: subprocess.Popen[bytes], link: Connection) -> None:
    link.close()
    child.kill()
    child.wait()


def serve() -> None:
    """The child's main function. It forks for each trial, so one that is killed costs no new start."""
    for name in ("shunter.text.grammar.recipe", "shunter.text.json_schema.validator"):
        import_module(name)  # Otherwise every trial would spend its time on this.
    link = Connection(sys.stdin.fileno())
    with suppress(EOFError, OSError):
        while True:
            link.send_bytes(_in_fork(link.recv_bytes()))


def _in_fork(request: bytes) -> bytes:
    """Returns b"" if the fork was killed."""
    reading, writing = os.pipe()
    if (fork := os.fork()) == 0:
        status = 1
        try:
            write, cpu_seconds = pickle.loads(request)
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust reports a crash there.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(ValueError):  # The limit is lower already.
                resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # SIGPROF ends the process.
            threading.stack_size(STACK_BYTES)
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(ThreadPoolExecutor(1).submit(_try, write).result(), pipe)
            status = 0
        finally:
            os._exit(status)
    os.close(writing)
    with os.fdopen(reading, "rb") as answer:
        reply = answer.read()
    return reply if os.waitpid(fork, 0)[1] == 0 else b""


def _try(write: Writer) -> tuple[bool, str]:
    """Returns True and the source, or False and what is wrong with it."""
    try:
        source = write()
    except InvalidInput as error:
        return False, str(error)[:MAX_CAUSE_CHARACTERS]
    if (length := len(source)) > MAX_GRAMMAR_CHARACTERS:
        return False, f"the schemas come to {length} characters, but the limit is {MAX_GRAMMAR_CHARACTERS}"
    cause = LLMatcher.validate_grammar(source, limits=LLParserLimits(verbose_errors=False))
    return (False, str(unenforceable(cause))) if cause else (True, source)
