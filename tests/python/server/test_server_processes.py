"""`--api-server-count`: several front processes around one engine, and the time before any serves."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
import pytest

from commands import failure
from nodes import free_port
from process_tree import children, is_running
from serving import (
    CHAT,
    COMPLETIONS,
    WAIT_SECONDS,
    deploy,
    launch_server,
    serve,
    strict_json,
    wait_for,
)
from shunter._core import Role
from shunter.generation.launch import Launch
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.generation.sampling import SamplingParams
from shunter.http import protocol
from shunter.server.process_count import default_process_count

TWO = ["--api-server-count", 2]
ENDLESS = {"prompt": [1], "max_tokens": None, "ignore_eos": True}
SHORT = {"prompt": [1], "max_tokens": 3, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
RICH_REQUESTS = [
    (COMPLETIONS, {"prompt": [[1] * 70, [2, 3]], "n": 3, "logprobs": 3, "echo": True, "cache_salt": "s"}),
    (COMPLETIONS, {"prompt": [4], "logit_bias": {7: 3}, "top_k": 9, "frequency_penalty": 1, "stop": "e"}),
    (
        CHAT,
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        },
    ),
]


def answers(server):
    """Each request goes twice, so that both processes get it."""
    requests = [
        (path, body | {"seed": 5, "max_tokens": 12}) for path, body in RICH_REQUESTS for _ in range(2)
    ]
    return [server.post(*request)["choices"] for request in requests]


def status_of(replica):
    _, body = replica.fetch(protocol.STATUS_PATH, None, {protocol.VERSION_HEADER: str(protocol.VERSION)})
    return msgspec.msgpack.decode(body, type=protocol.Status)


@pytest.mark.parametrize(
    ("role", "ranks", "nodes", "cores", "count"),
    [
        (Role.both, 1, 1, 192, 1),
        (Role.both, 8, 1, 96, 2),
        (Role.decode, 64, 8, 96, 16),
        (Role.decode, 64, 8, 16, 4),
        (Role.decode, 64, 8, 4, 1),
        (Role.prefill, 64, 8, 96, 1),
    ],
)
def test_the_default_follows_the_ranks_and_the_cores(role, ranks, nodes, cores, count):
    assert default_process_count(role, ranks, nodes, cores) == count


def test_a_count_of_zero_is_refused_before_the_load(random_model):
    assert "--api-server-count" in failure("serve", random_model, "--port", 0, "--api-server-count", 0)


def test_two_processes_answer_as_one_does_or_the_server_ends(random_model, random_server, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "model")
    with serve(folder, "--dtype", "float32", *TWO) as server:
        assert len(children(server.process.pid)) == 2
        assert answers(server) == answers(random_server)
        assert [server.metric("request_success_total") for _ in range(2)] == [2 * (6 + 1 + 1)] * 2
        assert server.refusal(COMPLETIONS, {"prompt": [1], "max_tokens": 10**6})[0] == 400

        (folder / "generation_config.json").write_text('{"top_k": 1}')
        os.kill(children(server.process.pid)[0], signal.SIGKILL)
        assert server.process.wait(WAIT_SECONDS) == 1
        assert "has changed since the server started" in server.log()


def test_one_seed_flag_gives_no_two_requests_the_same_noise(random_model):
    def samples(server):
        """Each process gets one of the two."""
        return [tuple(server.complete([1], max_tokens=24, ignore_eos=True)["token_ids"]) for _ in range(2)]

    with serve(random_model, "--seed", 0, *TWO) as server:
        before = samples(server)
        os.kill(children(server.process.pid)[0], signal.SIGKILL)
        wait_for(lambda: "serves again" in server.log(), "the replacement")
        assert len({*before, *samples(server)}) == 4


@pytest.mark.parametrize("role", [Role.both, Role.decode])
def test_decoders_that_are_started_alike_draw_different_seeds(random_model, role):
    model = Model(str(random_model), EngineOptions(device="cpu", seed=0), Launch(role=role))
    (choice,) = model.make_choices([1], SamplingParams())
    assert (choice.request.sampling.seed is None) == (role == Role.decode)


def test_a_prefiller_and_a_decoder_can_each_have_two(random_model, random_server):
    flags = ["--dtype", "float32", *TWO]
    body = {"prompt": [5] * 150, "seed": 1, "max_tokens": 8}
    with deploy(random_model, flags, flags) as pair, ThreadPoolExecutor(6) as pool:
        choices = list(pool.map(lambda salt: pair.router.complete(**body, cache_salt=salt), "abcdef"))
        assert choices == [random_server.complete(**body)] * 6
        assert pair.prefiller.metric("handoff_exposed_seconds_count") == 6
        statuses = [status_of(pair.prefiller) for _ in range(4)]
        assert (
            len({(one.instance, one.filled_tokens, one.queued_tokens, one.busy_seconds) for one in statuses})
            == 1
        )
        assert statuses[0].filled_tokens == statuses[0].accepted_tokens >= 6 * 149
        pair.prefiller.wait_until_idle()
        pair.decoder.wait_until_idle()


def test_the_queue_and_the_drain_are_one_and_a_dead_processs_requests_are_cancelled(endless_model):
    flags = ["--max-num-seqs", 2, "--max-waiting-requests", 1, "--shutdown-timeout", 1000, *TWO]
    with serve(endless_model, *flags, env={"SHUNTER_CLUSTER_SECRET": "hush"}) as server, ExitStack() as stack:
        connections = [stack.enter_context(closing(server.connect())) for _ in range(2)]
        for connection in connections:  # Each goes to another process.
            connection.connect()
        for running, connection in enumerate(connections, 1):  # Sent together, they would overfill the queue.
            connection.request("POST", COMPLETIONS, json.dumps(ENDLESS))
            server.wait_until(num_requests_running=running)
        with closing(server.begin(COMPLETIONS, SHORT)):
            server.wait_until(num_requests_running=2, num_requests_waiting=1)
            assert [server.refusal(COMPLETIONS, SHORT)[0] for _ in range(2)] == [429, 429]
        server.wait_until(num_requests_waiting=0)

        fronts = children(server.process.pid)
        assert not any(b"hush" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in fronts)
        os.kill(fronts[0], signal.SIGKILL)
        wait_for(lambda: "serves again" in server.log(), "the replacement")
        server.wait_until(num_requests_running=1)
        assert [server.post(COMPLETIONS, SHORT)["usage"]["completion_tokens"] for _ in range(2)] == [3, 3]

        server.process.terminate()
        wait_for(lambda: "requests in flight: 1" in server.log(), "the drain")
        assert [server.fetch("/health")[0] for _ in range(2)] == [503, 503]
        assert server.metric("kv_cache_usage_perc") > 0
        stack.close()
        assert server.process.wait(WAIT_SECONDS) == 0


def test_every_route_answers_503_while_loading_and_an_engine_failure_reaches_every_process(random_model):
    """The load lasts for as long as the second node stays away."""
    flags = ["-dp", 2, "--nnodes", 2, "--master-port", free_port(), "--transport", "tcp", *TWO]
    with launch_server(random_model, *flags, "--node-rank", 0, "--port", port := free_port()) as server:
        server.port = port

        def health():
            assert server.process.poll() is None, server.log()
            with suppress(ConnectionRefusedError):
                return server.fetch("/health")[0]

        assert wait_for(health, "the port") == 503
        for path, body in (("/metrics", None), ("/v1/models", None), (COMPLETIONS, SHORT)):
            status, error = server.refusal(path, body)
            assert (status, error["code"]) == (503, "loading")
        with closing(server.begin("/v1/messages", {})) as connection:
            response = connection.getresponse()
            assert (response.status, strict_json(response.read())["type"]) == (503, "error")
            assert (response.headers["Retry-After"], response.will_close) == ("5", True)

        with launch_server(random_model, *flags, "--node-rank", 1) as other, ExitStack() as stack:
            wait_for(lambda: server.fetch("/health")[0] == 200, "the load")
            fronts = children(server.process.pid)
            other.process.send_signal(signal.SIGSTOP)  # No request can end.
            requests = [stack.enter_context(closing(server.begin(COMPLETIONS, SHORT))) for _ in range(2)]
            wait_for(
                lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 2,
                "both requests",
            )
            other.process.kill()
            for response in (request.getresponse() for request in requests):
                assert (response.status, strict_json(response.read())["error"]["code"]) == (
                    500,
                    "engine_failed",
                )
        assert server.process.wait(WAIT_SECONDS) == 1
        assert "the engine has failed" in server.log()
        assert not any(map(is_running, fronts))
