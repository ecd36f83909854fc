"""Nodes as processes. test_server_ranks.py runs these in namespaces of their own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from serving import COMPLETIONS, SHUNTER, WAIT_SECONDS, read_events, serve, wait_for

TRAINED_MODEL = os.environ["SHUNTER_TEST_MODEL"]
TIMEOUT = 3
FLAGS = ["--dtype", "float32", "--max-model-len", 1024, "--kv-cache-memory-bytes", 2**27]
PROMPTS = ["The capital of France is", "A shunter is a small locomotive that", "1, 2, 3,"]
ENDLESS = {"prompt": [1], "n": 8, "max_tokens": 1000, "ignore_eos": True}
LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"],
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"],
}
# Runs a node, and leaves its process id and its exit status in files.
RECORD = """trap '' TERM; node=${RANK:-$OMPI_COMM_WORLD_RANK}
"$@" & echo $! >"$0/pid$node"; wait $!; status=$?; echo $status >"$0/status$node"; exit $status"""


def ip(*words, inside=()):
    subprocess.run([*inside, "ip", *map(str, words)], check=True)


@pytest.fixture(scope="module", autouse=True)
def _loopback():
    assert os.getpid() == 1, "this changes the network, so it runs only in namespaces of its own"
    ip("link", "set", "lo", "up")


@pytest.fixture(scope="module")
def dummy_model(tmp_path_factory):
    """Quick to start with random weights."""
    folder = tmp_path_factory.mktemp("dummy")
    config = json.loads(Path(TRAINED_MODEL, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 64}))
    return folder


def answers_of(server):
    request = {"prompt": PROMPTS, "max_tokens": 12, "temperature": 0.7, "seed": 0, "return_token_ids": True}
    return server.post(COMPLETIONS, request)["choices"]


@pytest.fixture(scope="module")
def answers_of_one_rank():
    with serve(TRAINED_MODEL, *FLAGS) as server:
        answers = answers_of(server)
    assert "Paris" in answers[0]["text"]
    return answers


def errors_after(server, mishap):
    """What a stream and a buffered request are told when `mishap` befalls a node under them."""
    with (
        closing(server.begin(COMPLETIONS, ENDLESS)) as buffered,
        closing(server.begin(COMPLETIONS, ENDLESS | {"stream": True})) as streamed,
    ):
        server.wait_until(num_requests_running=2 * ENDLESS["n"])
        mishap()
        *_, last = read_events(streamed.getresponse())
        response = buffered.getresponse()
        assert response.status == 500
        return [last["error"]["message"], json.load(response)["error"]["message"]]


def is_healthy(server):
    try:
        return server.fetch("/health")[0] == 200
    except OSError:
        return False


@pytest.mark.parametrize(
    ("launcher", "layout", "victim"),
    [
        ("torchrun", ["-dp", 2, "--ranks-per-node", 1, "--transport", "tcp"], "node 1 (rank 1)"),
        ("mpirun", ["-tp", 2, "-dp", 2], "node 1 (ranks 2 to 3)"),
    ],
)
def test_two_nodes_answer_as_one_rank_and_end_together(
    tmp_path, answers_of_one_rank, launcher, layout, victim
):
    command = [*LAUNCHERS[launcher], "sh", "-c", RECORD, tmp_path, *SHUNTER]
    with serve(TRAINED_MODEL, *FLAGS, *layout, command=command) as server:
        assert answers_of(server) == answers_of_one_rank
        assert is_healthy(server)
        pid = int((tmp_path / "pid1").read_text())
        errors = errors_after(server, lambda: os.kill(pid, signal.SIGKILL))
        assert errors == [f"the engine has failed: {victim} closed its connection"] * 2
        assert not is_healthy(server)
        assert server.process.wait(30) != 0
        assert [(tmp_path / f"status{node}").read_text() for node in (0, 1)] == ["1\n", "137\n"]
        server.log_file.write_text(server.log().partition("Traceback")[0])  # torchrun's own.


@contextmanager
def two_nodes(model, *layout, address="127.0.0.1", inside=(), own_name=None):
    """As a LeaderWorkerSet starts them. Gives node 0's server, node 1's process, and the latter's log."""
    flags = [*FLAGS, "--load-format", "dummy", "--distributed-timeout-seconds", TIMEOUT, *layout]
    group = {"LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": address}
    command = [*inside, *SHUNTER, "serve", model, "--device", "cpu", *flags]
    with tempfile.NamedTemporaryFile() as log:
        worker = subprocess.Popen(
            list(map(str, command)), stderr=log, env=os.environ | group | {"LWS_WORKER_INDEX": "1"}
        )
        try:
            with serve(
                model,
                *flags,
                *("--master-addr", own_name or address),
                env=group | {"LWS_WORKER_INDEX": "0"},
            ) as server:
                wait_for(lambda: "Loaded" in Path(log.name).read_text(), "node 1 to start")
                yield server, worker, Path(log.name)
        finally:
            worker.kill()
            worker.wait()


def test_signalling_all_nodes_drains_them_and_all_exit_cleanly(dummy_model):
    with (
        two_nodes(dummy_model, "-tp", 2) as (server, worker, _),
        closing(server.begin(COMPLETIONS, ENDLESS | {"n": 1, "stream": True})) as stream,
    ):
        events = read_events(stream.getresponse())
        next(events)
        worker.terminate()
        server.process.terminate()
        assert list(events)[-2]["choices"][0]["finish_reason"] == "length"
        assert (server.process.wait(WAIT_SECONDS), worker.wait(WAIT_SECONDS)) == (0, 0)


def test_a_node_outlives_no_dead_node_0(dummy_model):
    with two_nodes(dummy_model, "-dp", 4) as (server, worker, log):
        server.process.kill()
        assert worker.wait(10) == 1
        assert "error: the engine has failed: node 0 (ranks 0 to 1) closed its connection" in log.read_text()


def test_a_node_that_outlives_its_peer_leaves_no_files_in_dev_shm(dummy_model):
    subprocess.run(["mount", "-t", "tmpfs", "shm", "/dev/shm"], check=True)
    with two_nodes(dummy_model, "-dp", 2, "--ranks-per-node", 1, "--transport", "shm") as (server, worker, _):
        own = f"shunter-{server.process.pid}-*"
        assert list(Path("/dev/shm").glob(own))
        worker.kill()
        assert server.process.wait(WAIT_SECONDS) == 1
        assert not list(Path("/dev/shm").glob(own))


def test_a_frozen_node_is_named_by_the_deadline(dummy_model):
    with two_nodes(dummy_model, "-dp", 2) as (server, worker, _):
        errors = errors_after(server, lambda: worker.send_signal(signal.SIGSTOP))
        assert all("rank 1" in error and f"{TIMEOUT} s" in error for error in errors), errors
        assert server.process.wait(10) == 1
        worker.send_signal(signal.SIGCONT)
        assert worker.wait(10) == 1


@pytest.fixture
def other_host():
    """The command that runs another on a host at 10.0.0.2. This one is at 10.0.0.1, and both have an eth0."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    own = Path("/proc/self/ns/net").readlink()
    wait_for(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own, "the namespace")
    there = ["nsenter", "--net", f"--target={holder.pid}"]
    ip("link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
    for inside, address in (((), "10.0.0.1/24"), (there, "10.0.0.2/24")):
        ip("address", "add", address, "dev", "eth0", inside=inside)
        ip("link", "set", "eth0", "up", inside=inside)
    # The kernel takes up to a second to mark a link as running, and until then libfabric leaves it out.
    shows = [[*inside, "ip", "link", "show", "eth0"] for inside in ((), there)]
    wait_for(lambda: all(b"state UP" in subprocess.check_output(show) for show in shows), "the link")
    yield there
    ip("link", "delete", "eth0")
    holder.kill()
    holder.wait()


def test_two_hosts_serve_over_tcp_and_both_end_when_the_network_does(dummy_model, other_host, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 head\n")  # As Debian names a host.
    subprocess.run(["mount", "--bind", tmp_path / "hosts", "/etc/hosts"], check=True)
    layout = ["-tp", 2, "-dp", 2, "--transport", "tcp", "--nics", "eth0"]
    with two_nodes(dummy_model, *layout, address="10.0.0.1", inside=other_host, own_name="head") as (
        server,
        worker,
        _,
    ):
        assert "2 at a time share memory through pointers; the others are reached over tcp" in server.log()
        assert len(server.complete([1] * 100, max_tokens=5, ignore_eos=True)["token_ids"]) == 5
        ip("link", "set", "eth0", "down")
        start = time.monotonic()
        assert (server.process.wait(WAIT_SECONDS), worker.wait(WAIT_SECONDS)) == (1, 1)
        assert time.monotonic() - start < TIMEOUT + 10
        assert f"node 1 (ranks 2 to 3) was silent for {TIMEOUT} s" in server.log()


def test_hosts_need_a_secret_and_a_tensor_parallel_group_cannot_span_them(dummy_model, other_host):
    def start(rank, *secret):
        flags = [
            "--device=cpu",
            "--load-format=dummy",
            "--port=0",
            "-tp",
            "2",
            "--transport=tcp",
            "--nics=eth0",
        ]
        flags += ["--nnodes=2", "--master-addr=10.0.0.1", f"--node-rank={rank}", *secret]
        command = [*(other_host if rank else ()), *SHUNTER, "serve", dummy_model, *flags]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def error_of(node):
        error = node.communicate(timeout=WAIT_SECONDS)[1]
        assert node.returncode == 1
        return error

    waiting = start(0)
    assert "this node has no cluster secret" in error_of(start(1))
    assert any("dropped a connection from 10.0.0.2" in line for line in waiting.stderr)
    assert waiting.poll() is None
    waiting.kill()
    waiting.communicate()

    for node in [start(rank, "--cluster-secret=hush") for rank in (0, 1)]:
        assert "must share peer memory, but only 1 at a time do" in error_of(node)
