"""The server's log: its lines, and what it costs."""

import json
import logging
import os
import re
import shutil
import subprocess
import threading
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import run
from serving import CHAT, COMPLETIONS, SHUNTER, WAIT_SECONDS, Server, serve, wait_for
from shunter.generation import progress
from shunter.observability import throughput, writer
from shunter.observability.formats import FIELDS, JsonFormatter, TextFormatter

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
PRIVATE = "my diagnosis"


def record_of(message, level=logging.INFO, **fields):
    return logging.makeLogRecord({"msg": message, "levelno": level, "levelname": "INFO", FIELDS: fields})


@given(st.text(st.characters()), st.text(st.characters() | st.sampled_from('\n"\\ =\x1b\u2028\ud800')))
def test_any_text_stays_one_value_on_one_line(message, value):
    record = record_of(message, cause=value, status=400)
    line = TextFormatter().format(record)
    assert line.isprintable()
    assert re.fullmatch(rf'{TIME} INFO .* cause=([\w/.:,@+-]+|"([^"\\]|\\.)*") status=400', line)
    line = JsonFormatter().format(record)
    assert line.isprintable()
    assert json.dumps(json.loads(line)["cause"]) == json.dumps(value)


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many(monkeypatch):
    monkeypatch.setattr(writer, "MAX_UNWRITTEN_BYTES", 2**18)
    readable, writable = os.pipe()
    handler = writer.BackgroundHandler(writable)
    for number in range(2000):  # These are ten times what the pipe and the queue hold.
        handler.handle(record_of(f"{number:01000}"))
    handler.handle(record_of("the failure", logging.ERROR))
    kept, dropped, failure = 0, 0, False
    with os.fdopen(readable) as log:
        while kept + dropped < 2000 or not failure:
            line = log.readline()
            failure |= line == "the failure\n"
            kept += len(line) == 1001
            dropped += sum(map(int, re.findall(r"^Dropped (\d+) lines", line)))
    assert (kept + dropped, kept < 250) == (2000, True)


def test_a_server_whose_stderr_is_full_serves_and_exits(reciter_model, tmp_path):
    command = [*SHUNTER, "serve", reciter_model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if " Serving " in line)
            server = Server(process, tmp_path, int(re.search(r":(\d+)/v1", ready)[1]))
            for _ in range(100):  # Each line has over 1,000 bytes, and a pipe holds 65,536.
                assert server.fetch("/" + "x" * 1000)[0] == 404
            assert server.stream(COMPLETIONS, {"prompt": "Hello"})
            process.terminate()
            assert process.wait(WAIT_SECONDS) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(endless_model, tmp_path_factory):
    folder = shutil.copytree(endless_model, tmp_path_factory.mktemp("logs") / "model")
    flags = [
        "--log-format",
        "json",
        "--hf-overrides.wobble",
        1,
        "--disable-access-log-for-endpoints",
        "/a,/tokenize",
        "--chat-template",
        "{% for m in messages %}{{ raise_exception(m.content) if '!' in m.content else m.content }}"
        "{% endfor %}",
    ]
    with serve(folder, *flags) as running:
        yield running


def entries(server):
    return [json.loads(line) for line in server.log().split("\n")[:-1]]


def line_of(server, request_id):
    (line,) = wait_for(lambda: [one for one in entries(server) if one.get("id") == request_id], "its line")
    return line


def ask(server, path, body, request_id=None):
    with closing(server.begin(path, body, {"X-Request-Id": request_id} if request_id else {})) as connection:
        response = connection.getresponse()
        response.read()
        return response.headers["X-Request-Id"]


def test_the_engines_lines_have_a_time_and_a_level_too(server):
    (line,) = wait_for(lambda: [one for one in entries(server) if "wobble" in one["message"]], "the warning")
    assert (line["level"], line["logger"]) == ("WARNING", "shunter.engine")
    assert re.fullmatch(TIME, line["time"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line_without_its_prompt(server, stream):
    request_id = f'id "{stream}" %s'
    body = {"prompt": PRIVATE, "max_tokens": 3, "n": 2, "ignore_eos": True, "stream": stream}
    assert ask(server, f"{COMPLETIONS}?key=hush", body, request_id) == request_id
    line = line_of(server, request_id)
    counts = {
        "prompt_tokens": len(PRIVATE),
        "cached_tokens": 0,
        "output_tokens": 6,
        "finish_reason": "length",
    }
    assert line.items() >= {"level": "INFO", "path": COMPLETIONS, "status": 200, **counts}.items()
    assert 0 < line["first_token_seconds"] <= line["seconds"]
    assert PRIVATE not in server.log()
    assert "hush" not in server.log()


@pytest.mark.parametrize("request_id", [None, "x" * 513, "caf\xe9", "a\tb"])
def test_a_missing_or_unusable_id_is_replaced(server, request_id):
    made = ask(server, "/v1/models", None, request_id)
    assert re.fullmatch("[0-9a-f]{32}", made)
    assert line_of(server, made)["status"] == 200


def test_a_refusal_is_logged_with_its_cause(server):
    body = {"model": "other", "messages": [{"role": "user", "content": PRIVATE}]}
    line = line_of(server, ask(server, CHAT, body))
    assert (line["level"], line["status"], line["code"]) == ("WARNING", 404, "model_not_found")
    assert "other" in line["cause"]


HELLO = [{"role": "user", "content": "Hi"}]
PRIVATE_TOOL = {"type": "function", "function": {"name": "diagnosis"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"messages": [{"role": "user", "content": f"It's {PRIVATE}!"}]},
            "the chat template refused these messages: ...",
        ),
        ({"tool_choice": PRIVATE}, "the request is malformed: ... - at `$.tool_choice`"),
        (
            {"messages": [{"role": "user", "content": [{"type": f"'a': \"{PRIVATE}\""}]}]},
            "content of type ... is not supported: ...",
        ),
        ({"tools": [PRIVATE_TOOL] * 2}, "two tools are named ..."),
        ({"structured_outputs": {"regex": f"{PRIVATE}("}}, "cannot be enforced: ..."),
        ({"max_tokens": 10**8}, "This model's maximum context length is"),
    ],
)
def test_a_refusal_quotes_the_request_only_to_its_client(server, fields, cause):
    body = {"messages": HELLO, **fields}
    with closing(server.begin(CHAT, body)) as connection:
        response = connection.getresponse()
        assert (response.status, b"diagnosis" in response.read()) == (400, "diagnosis" in str(fields))
    assert cause in line_of(server, response.headers["X-Request-Id"])["cause"]
    assert "diagnosis" not in server.log()


def test_a_client_that_leaves_is_logged_with_what_it_got(server):
    body = {"prompt": "a", "max_tokens": 500_000, "ignore_eos": True, "stream": True}
    with closing(server.begin(COMPLETIONS, body, {"X-Request-Id": "leaves"})) as connection:
        connection.getresponse().readline()
    line = line_of(server, "leaves")
    assert (line["status"], line["output_tokens"] > 0, "finish_reason" in line) == (499, True, False)


def test_probes_and_the_paths_named_quiet_get_no_line(server):
    quiet = [ask(server, "/health", None), ask(server, "/tokenize", {"prompt": "a"})]
    line_of(server, ask(server, "/v1/models", None))
    assert [request_id for request_id in quiet if request_id in server.log()] == []


def test_node_0_cannot_be_headless_and_a_failure_to_start_is_json_too(tmp_path):
    result = run("serve", tmp_path, "--headless", "--nnodes", 1, "--log-format", "json")
    line = json.loads(result.stderr)
    assert (result.returncode, line["level"]) == (1, "CRITICAL")
    assert "cannot be --headless" in line["message"]


def test_throughput_is_logged_while_there_is_work_and_once_after(monkeypatch, caplog):
    monkeypatch.setattr(throughput, "SECONDS", 0.001)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(monotonic=count(step=10).__next__))
    caplog.set_level(logging.INFO, "shunter")
    steps, finished = iter([0, 0, 1, 1, 1, 1]), threading.Event()

    def read_stats():
        if (done := next(steps, None)) is None:
            finished.set()
            done = 1
        totals = {"steps": 1, "prompt_tokens": 200, "cached_prompt_tokens": 50, "generation_tokens": 30}
        fixed = dict.fromkeys(("running", "waiting", "preemptions", "drafts"), 0)
        return SimpleNamespace(
            **{name: done * total for name, total in totals.items()}, **fixed, pages_in_use=1, pages_total=4
        )

    with throughput.logging_throughput(read_stats):
        assert finished.wait(WAIT_SECONDS)
    busy, idle = (getattr(record, FIELDS) for record in caplog.records)
    rates = {"prompt_tokens_per_second": 20, "output_tokens_per_second": 3, "prefix_cache_hit_rate": 0.25}
    assert busy.items() >= {**rates, "kv_cache_usage": 0.25}.items()
    assert idle["output_tokens_per_second"] == 0


def test_a_load_says_how_far_it_is_even_while_the_engine_is_silent(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "shunter")
    with progress.loading_bar() as on_progress:
        wait_for(lambda: "waiting for any other nodes" in caplog.text, "the first line")
        on_progress(2**30, 2**32)
        wait_for(lambda: "1.0 of 4.0 GiB of weights (25%)" in caplog.text, "the share")
