"""Tests what the extension module adds to the C++ engine: exceptions, callbacks and GIL handling."""

import os
import subprocess
import sys
import threading
import time

import pytest

from checkpoints import write_checkpoint
from shunter import _core


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("core") / "model", "qwen3_moe")


def options_for(folder):
    options = _core.EngineOptions()
    options.model = str(folder)
    options.device = "cpu"
    return options


def test_a_message_may_quote_bytes_that_are_not_utf8(tmp_path):
    with pytest.raises(_core.InvalidInput, match=r"caf\\xe9.* is not a folder"):
        _core.Engine(options_for(tmp_path / os.fsdecode(b"caf\xe9")))


def test_an_exception_from_the_progress_callback_ends_the_load(folder):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _core.Engine(options_for(folder), interrupt)


def test_poll_releases_the_gil(folder):
    engine = _core.Engine(options_for(folder))
    sampling = _core.SamplingParams()
    sampling.max_tokens = 1
    threading.Timer(0.1, engine.submit, [[_core.Request([1, 2], sampling)]]).start()
    start = time.monotonic()
    assert [output.finish for output in engine.poll(60)] == ["length"]
    assert time.monotonic() - start < 30


def test_python_exits_cleanly_while_a_daemon_thread_polls(folder):
    program = """
import sys, threading, time
from shunter import _core
options = _core.EngineOptions()
options.model, options.device = sys.argv[1], "cpu"
engine = _core.Engine(options)
def poll():
    while True:
        engine.poll(0.0001)
threading.Thread(target=poll, daemon=True).start()
time.sleep(0.1)
"""
    result = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
