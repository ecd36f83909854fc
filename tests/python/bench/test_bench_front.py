"""The suite's case for the front end, with few streams and on the CPU."""

import json
import os
import subprocess
import sys
from subprocess import PIPE

import pytest

from shunter.bench.cli import suite
from shunter.bench.engine.front import FrontStreams
from shunter.bench.engine.server_process import ServerProcess
from shunter.bench.engine.stream_clients import StreamCheck
from shunter.bench.report import Machine

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"
TOKEN = b'data: {"delta":{"content":" w7"}}\n\n'
END = b'data: {"finish_reason":"length"}\n\ndata: {"completion_tokens":3}\n\ndata: [DONE]\n\n\r\n0\r\n\r\n'


@pytest.mark.parametrize("routed", [False, True])
def test_the_case_streams_through_several_processes(routed):
    assert suite.matching("front/streams-4096")[0].shape.streams == 4096
    result = FrontStreams(streams=24, tokens=20, processes=2, routed=routed).measure(
        Machine("cpu", "a CPU", 1)
    )
    row = json.loads(result.as_json("front"))
    assert (row["device"], row["streams"], row["front_processes"]) == ("a CPU", 24, 2)
    assert row["us"] * row["tokens_per_second"] == pytest.approx(1e6, rel=0.05)
    assert {"engine_cpu_us", "front_cpu_us", "client_cpu_us", "busiest_front_share"} < row.keys()
    assert ("router_cpu_us" in row) == routed
    assert 1 <= row["tokens_per_step"] <= 24
    assert "every stream is whole" in result.as_text("front")


def test_cpu_time_is_read_for_a_process_and_its_children():
    program = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE) as child:
        child.stdout.readline()
        seconds = ServerProcess("", os.getpid()).cpu_seconds()
        child.kill()
    assert seconds[child.pid] == pytest.approx(0.2, abs=0.1)
    assert os.getpid() in seconds
    assert os.getppid() not in seconds


@pytest.mark.parametrize("piece", [1, 2, 7, 1000])
@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (HEAD + 3 * TOKEN + END, None),
        (HEAD + 2 * TOKEN + END, "2 of 3 tokens"),
        (HEAD + 4 * TOKEN + END, "4 of 3 tokens"),
        (HEAD + 3 * TOKEN + END[:-1], "it ended with"),
        (HEAD + 3 * TOKEN + END.replace(b":3", b":30"), "usage is wrong"),
        (HEAD.replace(b"200", b"429") + 3 * TOKEN + END, "429"),
    ],
    ids=["whole", "lost", "repeated", "cut", "usage", "refused"],
)
def test_a_client_finds_a_damaged_stream_however_it_is_cut(answer, fault, piece):
    check = StreamCheck()
    for start in range(0, len(answer), piece):
        check.take(answer[start : start + piece])
    assert check.fault(3) is None if fault is None else fault in check.fault(3)
