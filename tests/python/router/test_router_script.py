"""scripts/serve-disaggregated, with an installation that is up to date."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from serving import COMPLETIONS, WAIT_SECONDS, launch, wait_for

SCRIPT = Path(__file__).parents[3] / "scripts" / "serve-disaggregated"
STAND_IN = """
import json, os, signal, sys
print(json.dumps([sys.argv[1:], {name: os.environ.get(name) for name in %r}]))
print("Serving at http://127.0.0.1:1/v1", flush=True)
signal.pause()
"""
VARIABLES = ["CUDA_VISIBLE_DEVICES", "SHUNTER_CLUSTER_SECRET", "SHUNTER_API_KEY"]


@contextmanager
def script(folder, *flags, shunter="from shunter.cli import main; main()", gpus=""):
    """`shunter` is the program that stands for the command."""
    (folder / "bin").mkdir()
    (folder / "program.py").write_text(f"import os; print('pid', os.getpid(), flush=True)\n{shunter}")
    for name, arguments in (("python", ""), ("shunter", f"'{folder}/program.py'")):
        (folder / "bin" / name).write_text(f"#!/bin/sh\nexec '{sys.executable}' {arguments} \"$@\"\n")
        (folder / "bin" / name).chmod(0o755)
    settings = subprocess.check_output(["bash", "-c", f"source '{SCRIPT.parent}/setup.sh'; serving_settings"])
    (folder / "shunter-installed").write_bytes(settings)
    os.utime(folder / "shunter-installed", (time.time() + 3600,) * 2)
    with launch(SCRIPT, *flags, env={"SHUNTER_VENV": str(folder), "CUDA_VISIBLE_DEVICES": gpus}) as running:
        try:
            yield running
        finally:
            running.process.terminate()
            running.process.wait(WAIT_SECONDS)
        assert not [pid for pid in children(running).values() if Path(f"/proc/{pid}").exists()]


def children(running):
    return {name: int(pid) for name, pid in re.findall(r"^\[(\w+)\] pid (\d+)$", running.log(), re.M)}


def router_port(running):
    def address():
        assert running.process.poll() is None, running.log()
        return re.search(r"^\[router\] .*at http://127\.0\.0\.1:(\d+)/v1$", running.log(), re.M)

    return int(wait_for(address, "the router")[1])


def test_it_serves_the_tokens_of_a_combined_server_until_ctrl_c(tmp_path, random_model, random_server):
    with script(tmp_path, random_model, "--port=0", "--device", "cpu", "--dtype", "float32") as running:
        running.port = router_port(running)
        request = {"prompt": list(range(100)), "seed": 1, "return_token_ids": True}
        ours, theirs = (server.post(COMPLETIONS, request)["choices"] for server in (running, random_server))
        assert ours == theirs
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait(WAIT_SECONDS) == 0
        assert len(children(running)) == 3


@pytest.mark.parametrize(
    ("gpus", "expected", "shared"), [("3", ["3", "3"], True), ("0,1,2,5", ["0,1", "2,5"], False)]
)
def test_it_divides_the_gpus_and_the_flags_and_ends_when_one_process_does(tmp_path, gpus, expected, shared):
    flags = ["a model", "--port", 0, "--api-key", "key", "--api-key=other", "-tp", 2]
    with script(tmp_path, *flags, shunter=STAND_IN % VARIABLES, gpus=gpus) as running:
        router_port(running)
        started = {
            name: json.loads(line) for name, line in re.findall(r"^\[(\w+)\] (\[.*)$", running.log(), re.M)
        }
        for role, devices in zip(("prefill", "decode"), expected, strict=True):
            arguments, environment = started[role]
            assert f"a model -tp 2 --role {role}" in " ".join(arguments)
            assert ("--gpu-memory-utilization" in arguments) == shared
            assert environment["CUDA_VISIBLE_DEVICES"] == devices
        (secret,) = {environment["SHUNTER_CLUSTER_SECRET"] for _, environment in started.values()}
        assert len(secret) == 64
        assert started["router"][1]["SHUNTER_API_KEY"] == "key\nother"
        os.kill(children(running)["decode"], signal.SIGKILL)
        assert running.process.wait(WAIT_SECONDS) == 1
        assert "error: the decode process ended with status 137" in running.log()


def test_a_busy_port_is_reported_before_anything_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with script(tmp_path, "--port", port, shunter=STAND_IN % VARIABLES) as running:
            assert running.process.wait(WAIT_SECONDS) == 1
            assert running.log() == f"error: cannot listen on 127.0.0.1 port {port}: Address already in use\n"
