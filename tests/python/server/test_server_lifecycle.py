"""Disconnects, full queues, slow readers, the API key, shutdown and engine failure."""

import http.client
import itertools
import signal
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest

from serving import COMPLETIONS, WAIT_SECONDS, read_events, serve, strict_json, wait_for

ENDLESS = {"prompt": [1], "max_tokens": None, "ignore_eos": True}
SHORT = {"prompt": [1], "max_tokens": 3, "ignore_eos": True}
ONE_AT_A_TIME = ["--max-num-seqs", 1, "--max-num-batched-tokens", 16, "--max-waiting-requests", 2]

streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module")
def narrow_server(endless_model):
    with serve(endless_model, *ONE_AT_A_TIME) as server:
        yield server


@pytest.fixture
def server(narrow_server):
    """Each test must leave the engine idle, with every page free, and able to answer."""
    yield narrow_server
    narrow_server.wait_until_idle()
    assert narrow_server.post(COMPLETIONS, SHORT)["usage"]["completion_tokens"] == 3
    narrow_server.wait_until_idle()


@streamed_or_not
def test_a_disconnect_in_decode_stops_the_work(server, stream):
    before = server.metric("generation_tokens_total")
    with closing(server.begin(COMPLETIONS, ENDLESS | {"stream": stream})):
        wait_for(lambda: server.metric("generation_tokens_total") > before + 5, "decode")
        assert server.metric("kv_cache_usage_perc") > 0
    server.wait_until_idle()


@streamed_or_not
def test_a_disconnect_in_prefill_stops_the_work(server, stream):
    before = server.metric("generation_tokens_total")
    with closing(server.begin(COMPLETIONS, {"prompt": [2 + stream] * 1_000_000, "stream": stream})):
        wait_for(lambda: server.metric("kv_cache_usage_perc") > 0, "prefill")
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") == before


@streamed_or_not
def test_a_disconnect_while_queued_leaves_the_queue(server, stream):
    with closing(server.begin(COMPLETIONS, ENDLESS)):
        server.wait_until(num_requests_running=1)
        with closing(server.begin(COMPLETIONS, SHORT | {"stream": stream, "n": 2})):
            server.wait_until(num_requests_waiting=2)
        server.wait_until(num_requests_waiting=0, num_requests_running=1)


def test_a_stop_string_stops_the_work(server):
    assert server.complete(**ENDLESS, logit_bias={0: 100}, stop="!!!")["stop_reason"] == "!!!"
    server.wait_until_idle()


def test_a_full_queue_gets_a_429_and_loses_nothing(server):
    with closing(server.begin(COMPLETIONS, ENDLESS)) as running:
        server.wait_until(num_requests_running=1)
        with closing(server.begin(COMPLETIONS, SHORT | {"n": 2})) as queued:
            server.wait_until(num_requests_waiting=2)
            status, error = server.refusal(COMPLETIONS, SHORT | {"stream": True})
            assert (status, error["type"]) == (429, "rate_limit_error")
            assert server.refusal(COMPLETIONS, SHORT | {"n": 3})[0] == 400
            running.close()
            assert strict_json(queued.getresponse().read())["usage"]["completion_tokens"] == 6


def test_streams_flow_while_a_long_text_is_tokenised(server):
    with closing(server.begin(COMPLETIONS, {"prompt": "a " * 2_500_000})) as long:
        long.sock.setblocking(False)
        answered_meanwhile = 0
        while not has_data(long.sock):
            server.stream(COMPLETIONS, SHORT)
            answered_meanwhile += 1
        long.sock.settimeout(WAIT_SECONDS)
        assert long.getresponse().status == 400
    assert answered_meanwhile > 5


def has_data(connection):
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False


def shunter_with(setting):
    """The command, with one of its time limits changed."""
    program = f"from shunter import cli; from shunter.http import app, body_budget; {setting}; cli.main()"
    return [sys.executable, "-c", program]


@pytest.mark.parametrize("logprobs", [None, 20])  # Small events are dropped before the server's buffer fills.
def test_a_reader_that_takes_nothing_is_dropped(endless_model, logprobs):
    with (
        serve(endless_model, command=shunter_with("app.STALLED_READER_SECONDS = 1")) as server,
        closing(server.begin(COMPLETIONS, ENDLESS | {"stream": True, "logprobs": logprobs})) as stalled,
    ):
        server.wait_until(request_success_total=1)
        server.wait_until_idle()
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            stalled.getresponse().read()
        wait_for(lambda: "client_stalled" in server.log(), "the log to name the cause")


def test_a_body_that_never_arrives_gets_a_408(endless_model):
    with serve(endless_model, command=shunter_with("body_budget.BODY_SECONDS = 0.1")) as server:
        assert server.refusal(COMPLETIONS, b"{", {"Content-Length": "100"})[0] == 408


@pytest.mark.parametrize("source", ["flag", "environment"])
def test_the_api_key_guards_all_but_health_and_metrics(reciter_model, source):
    flags, env = (["--api-key", "sesame"], {}) if source == "flag" else ([], {"SHUNTER_API_KEY": "sesame"})
    with serve(reciter_model, *flags, env=env) as server:
        for header in [
            "",
            "Bearer",
            "Bearer sesam",
            "Bearer sesame2",
            "Basic sesame",
            "sesame",
            "Bearer \xff",
        ]:
            status, error = server.refusal(COMPLETIONS, SHORT, {"Authorization": header})
            assert (status, error["code"]) == (401, "invalid_api_key")
        assert server.refusal("/v1/models")[0] == 401
        assert server.fetch("/health")[0] == server.fetch("/metrics")[0] == 200
        with server.client("wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with server.client("sesame") as client:
            assert client.completions.create(model="m", prompt="\n", max_tokens=2).choices[0].text == "Hi"
        assert "sesame" not in server.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_refuses_new_requests_and_lets_the_others_finish(endless_model, number):
    with serve(endless_model, *ONE_AT_A_TIME, "--shutdown-timeout", 1000) as server, ExitStack() as stack:
        running = stack.enter_context(closing(server.begin(COMPLETIONS, ENDLESS | {"stream": True})))
        server.wait_until(num_requests_running=1)
        queued = stack.enter_context(closing(server.begin(COMPLETIONS, SHORT)))
        server.wait_until(num_requests_waiting=1)
        server.process.send_signal(number)
        wait_for(lambda: server.fetch("/health")[0] == 503, "the drain")
        assert server.refusal(COMPLETIONS, SHORT)[1]["code"] == "shutting_down"
        so_far = int(server.metric("generation_tokens_total"))
        assert "choices" in next(itertools.islice(read_events(running.getresponse()), so_far + 10, None))
        running.close()
        assert strict_json(queued.getresponse().read())["usage"]["completion_tokens"] == 3
        assert server.process.wait(WAIT_SECONDS) == 0


def assert_both_kinds_of_request_fail(server, trigger, status, message):
    with closing(server.begin(COMPLETIONS, ENDLESS)) as buffered, server.client() as client:
        stream = client.completions.create(
            model="m", prompt=[1], max_tokens=None, stream=True, extra_body=ENDLESS
        )
        server.wait_until(num_requests_running=2)
        trigger()
        with pytest.raises(openai.APIError, match=message):
            list(stream)
        response = buffered.getresponse()
        assert response.status == status
        assert message in strict_json(response.read())["error"]["message"]


def test_the_drain_has_a_deadline(endless_model):
    with serve(endless_model, "--shutdown-timeout", 0.2) as server:
        assert_both_kinds_of_request_fail(server, server.process.terminate, 503, "shut down")
        assert server.process.wait(WAIT_SECONDS) == 0


def test_a_second_signal_ends_the_drain(endless_model):
    def signal_twice():
        server.process.terminate()
        wait_for(lambda: server.fetch("/health")[0] == 503, "the drain")
        server.process.terminate()

    with serve(endless_model, "--shutdown-timeout", 1000) as server:
        assert_both_kinds_of_request_fail(server, signal_twice, 503, "shut down")
        assert server.process.wait(WAIT_SECONDS) == 0


def test_a_fault_in_delivery_reaches_the_client_and_the_log_and_ends_only_its_request(endless_model):
    broken = shunter_with("from shunter.generation.choice import Choice; Choice.advance = lambda *_: {}[7]")
    with serve(endless_model, command=broken) as server:
        status, error = server.refusal(COMPLETIONS, SHORT)
        assert (status, error["message"]) == (500, "internal error; the server's log has the cause")
        wait_for(lambda: "KeyError: 7" in server.log(), "the traceback")
        server.wait_until_idle()
        assert server.fetch("/health")[0] == 200
        server.log_file.write_text("")  # `serve` fails on any traceback.


def test_an_engine_failure_reaches_every_request_and_ends_the_process(endless_model):
    command = [sys.executable, Path(__file__).parents[1] / "support/failing_engine.py"]
    with serve(endless_model, command=command) as server:
        assert_both_kinds_of_request_fail(
            server, lambda: server.process.send_signal(signal.SIGUSR1), 500, "on fire"
        )
        assert server.process.wait(WAIT_SECONDS) == 1
        assert server.log().endswith("error: the engine has failed: the device is on fire\n")
