"""`shunter serve` on several ranks and nodes."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from commands import failure
from serving import read_events, serve
from shunter.checkpoint.locate import locate
from shunter.cli.serve import DEFAULT_MODEL


def test_ranks_give_the_answers_of_one_and_report_their_load(random_model, random_server):
    request = {"prompt": [[1] * 70, [2], [3, 4]], "max_tokens": 5, "seed": 1, "ignore_eos": True}
    request |= {"return_token_ids": True}
    with serve(random_model, "--dtype", "float32", "-tp", 2, "--data-parallel-size", 3) as server:
        assert "2 tensor-parallel x 3 data-parallel" in server.log()
        answers = [one.post("/v1/completions", request)["choices"] for one in (server, random_server)]
        assert answers[0] == answers[1]
        metrics, experts = (server.fetch(path)[1].decode() for path in ("/metrics", "/metrics/experts"))
        assert "expert_tokens" not in metrics
        assert len(re.findall(r'^shunter:expert_tokens_total{expert="\d",layer="\d"', experts, re.M)) == 2 * 8
        assert server.metric("expert_tokens_total") == (73 + 3 * 4) * 2 * 3  # Tokens, layers and top-k.
        assert re.findall(r'^shunter:replica_requests_total{.*replica="(\d)"} 1.0', metrics, re.M) == list(
            "012"
        )
        assert re.findall(r'^shunter:peer_wait_seconds_total{.*rank="(\d)"}', metrics, re.M) == list("012345")
        assert server.metric("peer_wait_seconds_total") > 0


def test_a_suspended_server_blames_no_rank(random_model):
    with serve(random_model, "-tp", 2, "-dp", 2, "--distributed-timeout-seconds", 2) as server:
        body = {"prompt": [1], "n": 4, "max_tokens": 400, "ignore_eos": True, "stream": True}
        with closing(server.begin("/v1/completions", body)) as connection:
            events = read_events(connection.getresponse())
            next(events)
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(2.5)
            server.process.send_signal(signal.SIGCONT)
            assert list(events)[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", 3], "it must be one of 1, 2, 4"),
        (["-dp", 9], "data_parallel_size must be from 1 to 8"),
        (["-tp", 4, "--ranks-per-node", 2], "must share peer memory"),
    ],
)
def test_a_bad_layout_is_refused_with_what_would_work(random_model, flags, message):
    assert message in failure("serve", random_model, "--device", "cpu", "--port", 0, *flags)


@pytest.mark.timeout(1200)
def test_nodes_under_real_launchers():
    """Launchers listen on every interface, so these tests get a network of their own."""
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parents[1] / "support/isolated_nodes.py",
    ]
    done = subprocess.run(
        [*isolated, *tests],
        env=os.environ | {"SHUNTER_TEST_MODEL": str(locate(DEFAULT_MODEL))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
