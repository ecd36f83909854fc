"""Real clients that read quickly, slowly, or one very large answer."""

import json
import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from serving import CHAT, COMPLETIONS, WAIT_SECONDS, serve, wait_for

SHORT = {"prompt": [5], "max_tokens": 3, "ignore_eos": True}
HELLO = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}


@pytest.fixture(scope="module")
def server(endless_model):
    flags = ["--max-num-seqs", 1025, "--max-model-len", 10_240, "--cpu-threads", 1]
    with serve(endless_model, *flags, "--reasoning-parser", "qwen3") as running:
        yield running


def event_loop_seconds(server):
    """The CPU time of the main thread."""
    pid = server.process.pid
    fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory_bytes(server, name):
    return 1024 * int(
        re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


def longest_stall(server, work):
    """The most CPU time that the event loop spent around one probe, until `work` was done."""
    longest = 0
    while not work.done():
        before = event_loop_seconds(server)
        assert server.fetch("/health")[0] == 200
        longest = max(longest, event_loop_seconds(server) - before)
        time.sleep(0.01)
    return longest


def test_a_fast_reader_of_1024_choices_gets_them_all(server):
    body = {"prompt": [[5]] * 8, "n": 128, "max_tokens": 80, "ignore_eos": True, "logprobs": 20}
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(server.fetch, COMPLETIONS, body | {"stream": True})
        assert longest_stall(server, reading) < 0.5
    _, events = reading.result()
    assert events.count(b"data: {") == 1024 * 80
    assert events.endswith(b"data: [DONE]\n\n")


def test_a_reader_that_pauses_holds_up_only_its_own_request(server):
    def stands_still():
        before = server.metric("steps_total")
        time.sleep(0.3)
        return server.metric("steps_total") == before and server.metric("generation_tokens_total") > start

    start = server.metric("generation_tokens_total")
    body = HELLO | {"stream": True, "n": 32, "max_tokens": 600, "logprobs": True, "top_logprobs": 20}
    with closing(server.begin(CHAT, body)) as slow:
        wait_for(stands_still, "the engine to pause the request")
        assert server.metric("generation_tokens_total") - start < 32 * 600
        assert len(server.stream(COMPLETIONS, SHORT)) == 3
        events = slow.getresponse().read()
    assert events.count(b'"top_logprobs"') == 32 * 600
    assert events.endswith(b"data: [DONE]\n\n")
    server.wait_until_idle()


def test_a_large_answer_takes_little_more_memory_than_its_size(endless_model):
    body = HELLO | {"n": 128, "max_tokens": 250, "logprobs": True, "top_logprobs": 20}
    # The cache is small and filled beforehand, so that its pages do not count as growth.
    with serve(endless_model, "--max-num-seqs", 128, "--max-model-len", 512, "--cpu-threads", 1) as server:
        server.post(CHAT, body | {"logprobs": False, "top_logprobs": None})
        before = memory_bytes(server, "VmRSS")
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(server.fetch, CHAT, body)
            assert longest_stall(server, reading) < 0.5
        status, answer = reading.result()
        assert (status, answer.count(b'"top_logprobs"')) == (200, 128 * 250)
        assert memory_bytes(server, "VmHWM") - before < 2.5 * len(answer)


def test_an_answer_past_the_limit_is_refused_before_any_work(server):
    steps = server.metric("steps_total")
    status, error = server.refusal(COMPLETIONS, SHORT | {"n": 128, "max_tokens": 10_000, "logprobs": 20})
    assert (status, error["code"]) == (400, "answer_too_large")
    assert server.metric("steps_total") == steps


def test_the_event_loop_streams_100_000_tokens_a_cpu_second(server):
    def cost(tokens):
        before = event_loop_seconds(server)
        with ExitStack() as stack:
            body = HELLO | {"stream": True, "max_tokens": tokens}
            for stream in [stack.enter_context(closing(server.begin(CHAT, body))) for _ in range(256)]:
                assert stream.getresponse().read().count(b"data: {") == 1 + tokens
        return event_loop_seconds(server) - before

    fixed = cost(1)
    # A busy machine makes steps slow, so that fewer tokens share a write. Any of the tries may pass.
    assert any(cost(201) - fixed < 256 * 200 / 100_000 for _ in range(4))


@pytest.mark.parametrize("header", [b"", b"Connection: keep-alive\r\n"])
def test_an_http_1_0_client_gets_a_stream_without_chunks(server, header):
    body = json.dumps(SHORT | {"stream": True}).encode()
    with socket.create_connection(("127.0.0.1", server.port), WAIT_SECONDS) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.0\r\n%bContent-Length: %d\r\n\r\n%b" % (header, len(body), body)
        )
        events = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert re.fullmatch(rb"(data: \{.*\}\n\n){3}data: \[DONE\]\n\n", events)
