"""`shunter`, with an engine that fails on SIGUSR1. No input can make the real one fail on the CPU."""

import signal
import threading

from shunter import _core
from shunter.cli import main

RealEngine = _core.Engine
failed = threading.Event()


class FailingEngine:
    def __init__(self, *arguments):
        self._real = RealEngine(*arguments)

    def __getattr__(self, name):
        def call(*arguments):
            if failed.is_set() and name in ("poll", "submit"):
                raise _core.Error("the engine has failed: the device is on fire")
            return getattr(self._real, name)(*arguments)

        return call


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: failed.set())
    _core.Engine = FailingEngine
    main()
