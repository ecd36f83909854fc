"""The `shunter` command."""

import os
import pty
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest

import shunter
from commands import failure, run
from reciter import RECITAL
from serving import CHAT, SHUNTER, serve
from shunter.generation.options import EngineOptions


def test_version():
    assert run("--version").stdout == f"shunter {shunter.__version__}\n"


def test_generate_prints_the_answer_and_nothing_else(reciter_model):
    result = run("generate", reciter_model, "Hello", "--device", "cpu")
    assert (result.returncode, result.stdout, result.stderr) == (0, RECITAL + "\n", "")
    flags = ["--max-tokens", 5, "--temperature", 0, "--no-enable-prefix-caching", "--device", "cpu"]
    assert run("generate", reciter_model, "Hello", *flags).stdout == "Hi é\n"


def test_generate_marks_what_the_terminal_cannot_show(reciter_model):
    result = run("generate", reciter_model, "Hello", "--device", "cpu", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout) == (0, "Hi ???<END>ok\n")


def test_a_terminal_gets_a_progress_bar(reciter_model):
    ours, theirs = pty.openpty()
    command = [*SHUNTER, "generate", reciter_model, "Hello", "--device", "cpu"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux reports that the other end has closed.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert b"Loading weights" in shown


def test_every_flag_is_documented():
    manual = "".join(
        (Path(__file__).parents[3] / "docs/operators" / page).read_text()
        for page in ("serving.md", "ranks.md")
    )
    for option in fields(EngineOptions):
        assert f"`--{option.name.replace('_', '-')}`" in manual


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "tpu"], "tpu"),
        (["--dtype", "int4"], "int4"),
        (["--kv-cache-dtype", "int4"], "kv_cache_dtype"),
        (["--speculative-config", "mtp"], "speculative_config must be like"),
        (["--max-model-len", 5000], "5000"),
        (["--max-num-seqs", 10**20], "max_num_seqs"),
        (["--kv-cache-memory-bytes", 1], "kv_cache_memory_bytes is 1"),
        (["--api-key", ""], "API key is empty"),
        (["--port", 70000], "70000"),
        (["--shutdown-timeout", "nan"], "--shutdown-timeout"),
    ],
)
def test_a_bad_flag_gets_one_line(reciter_model, flags, cause):
    assert cause in failure("serve", reciter_model, "--port", 0, "--device", "cpu", *flags)


def test_a_mistyped_path_gets_one_line(reciter_model, tmp_path):
    assert "neither a folder nor a hub name" in failure("generate", tmp_path / "absent", "Hello")
    assert "is a file" in failure("generate", reciter_model / "config.json", "Hello")
    assert "no config.json" in failure("generate", tmp_path, "Hello")
    assert "neither a folder nor a hub name" in failure("generate", "~no-such-user/model", "Hello")
    assert "name is empty" in failure("generate", "", "Hello")


def test_truncated_weights_get_one_line_that_names_the_file(reciter_model, tmp_path):
    weights = shutil.copytree(reciter_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in failure("serve", weights.parent, "--port", 0, "--device", "cpu")


def test_a_busy_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure("serve", tmp_path / "absent", "--port", port)


def test_serving_imports_no_array_library_and_exits_cleanly(reciter_model):
    with serve(reciter_model, command=[sys.executable, "-X", "importtime", "-m", "shunter"]) as server:
        server.post(CHAT, {"messages": [{"role": "user", "content": "Hello"}]})
        server.process.terminate()
        assert server.process.wait(60) == 0
        lines = server.log().splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "aiohttp" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub"}
    assert lines[-1].endswith(" INFO Shutting down; requests in flight: 0")
