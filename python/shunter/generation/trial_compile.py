"""Compiles each grammar in another process first.

A long chain of `$ref`s overflows llguidance's stack, and some sets of patterns take it hours. Neither can be
caught on a thread. Run as a script, this file is that process.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from llguidance import LLMatcher

CPU_SECONDS = 2
STACK_BYTES = 1 << 20  # This is half of the smallest stack that the server's own threads get.


class TrialCompiler:
    """Any thread may call `survives`."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def survives(self, grammar: str) -> bool:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                # A session of its own shields the child from Ctrl-C, after which requests still drain.
                self._child = subprocess.Popen(
                    [sys.executable, "-P", __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
                self._end_child = weakref.finalize(self, self._child.communicate)
            assert self._child.stdin
            assert self._child.stdout
            with suppress(BrokenPipeError):
                self._child.stdin.write(json.dumps(grammar).encode() + b"\n")
                self._child.stdin.flush()
            if self._child.stdout.readline():
                return True
            self._end_child()
            return False


def _compile_each_line() -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # SIGPROF ends the process.
        LLMatcher.validate_grammar(json.loads(line))
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    (worker := threading.Thread(target=_compile_each_line)).start()
    worker.join()
