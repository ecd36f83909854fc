"""`shunter run-batch` and the files that it reads and writes."""

import io
import json
import signal
import subprocess
import sys
from contextlib import closing

import pytest

import failing_engine
from commands import failure, run
from reciter import CUE, RECITAL
from serving import CHAT, COMPLETIONS, launch, wait_for
from shunter import InvalidInput
from shunter.batch.input_file import read_lines
from shunter.batch.output_file import OutputFile
from shunter.batch.run import BatchRun
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions

HELLO = [{"role": "user", "content": "Hello"}]


def line(custom_id, url=COMPLETIONS, **body):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def rows_of(path):
    return [json.loads(row) for row in path.read_bytes().splitlines()]


def lines_of(data, limit=1000):
    return read_lines(io.BufferedReader(io.BytesIO(data)), limit)


@pytest.fixture(scope="module")
def model(reciter_model):
    return Model(str(reciter_model), EngineOptions(device="cpu", max_num_seqs=4, max_waiting_requests=4))


def answer(model, path, lines, *, resume=False, max_inflight=64):
    with closing(OutputFile(path)) as output:
        output.resume() if resume else output.clear()
        BatchRun(model, ["m"], output, max_inflight).run(lines, lambda: None)
        output.sort()
    return rows_of(path)


def test_every_api_answers_in_the_input_s_order(reciter_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests = [
        line("chat", CHAT, model="m", messages=HELLO),
        line("short", prompt=CUE, max_tokens=2, n=2),
        line("schema", prompt=CUE, structured_outputs={"choice": ["left"]}),
        line("responses", "/v1/responses", input="Hello"),
        line("messages", "/v1/messages", messages=HELLO, max_tokens=99),
        line("count", "/tokenize", prompt="abc"),
        "not JSON",
    ]
    source.write_text("\n".join(requests))
    target.write_text("an older result\n")
    result = run(
        "run-batch",
        "-i",
        source,
        "-o",
        target,
        "--model",
        reciter_model,
        "--served-model-name",
        "m",
        "--device",
        "cpu",
    )
    assert result.returncode == 0, result.stderr
    assert "6 answered, 1 failed" in result.stderr
    *rows, bad = rows_of(target)
    assert [row["custom_id"] for row in rows] == ["chat", "short", "schema", "responses", "messages", "count"]
    assert {(row["error"], row["response"]["status_code"]) for row in rows} == {(None, 200)}
    chat, short, schema, responses, messages, count = (row["response"]["body"] for row in rows)
    assert chat["choices"][0]["message"]["content"] == messages["content"][0]["text"] == RECITAL
    assert responses["output"][0]["content"][0]["text"] == RECITAL
    assert [choice["text"] for choice in short["choices"] + schema["choices"]] == ["Hi", "Hi", "left"]
    assert (count["count"], bad["custom_id"], bad["error"]["line"]) == (3, None, 7)


BAD_LINES = [
    (b'{"custom_id": "cut", "url"', None, 400, "malformed"),
    (b"[]", None, 400, "object"),
    (b'{"custom_id": "\xff"}', None, 400, "malformed"),
    (b'{"url": "/v1/completions", "body": {}}', None, 400, "custom_id"),
    (b'{"custom_id": "bare"}', "bare", 400, "url"),
    (line("get", prompt=CUE).replace("POST", "GET").encode(), "get", 400, "method"),
    (line("long", prompt="a" * 3000).encode(), None, 413, "over 1000 characters"),
    (line("good 0", prompt=CUE).encode(), "good 0", 400, "line 1 has the same custom_id"),
    (line("url", "/v1/embeddings").encode(), "url", 404, "/v1/chat/completions"),
    (line("model", prompt=CUE, model="other").encode(), "model", 404, "'other' does not exist"),
    (line("stream", prompt=CUE, stream=True).encode(), "stream", 400, "stream"),
    (line("field", prompt=CUE, top_p=2).encode(), "field", 400, "top_p"),
    (line("context", prompt=CUE, max_tokens=5000).encode(), "context", 400, "maximum context length"),
    (
        line("stuck", prompt=CUE, allowed_token_ids=[0], bad_words=["!!"], n=2).encode(),
        "stuck",
        400,
        "no token",
    ),
]


def test_a_bad_line_gets_an_error_row_and_costs_no_other(model, tmp_path):
    data = b"".join(
        line(f"good {index}", prompt=CUE, max_tokens=2).encode() + b"\n" + bad + b"\n"
        for index, (bad, *_) in enumerate(BAD_LINES)
    )
    rows = answer(model, tmp_path / "out", lines_of(data))
    assert [row["response"]["body"]["choices"][0]["text"] for row in rows[::2]] == ["Hi"] * len(BAD_LINES)
    for index, (row, (_, custom_id, status, cause)) in enumerate(zip(rows[1::2], BAD_LINES, strict=True)):
        assert (row["custom_id"], row["response"]["status_code"]) == (custom_id, status)
        assert cause in row["error"]["message"] == row["response"]["body"]["error"]["message"]
        assert row["error"]["line"] == 2 * index + 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_a_file_reads_alike_however_it_was_saved(encoding, newline):
    text = newline.join([line("é", prompt="a\u2028b"), line("2", prompt="c"), "", ""])
    read = [(one.custom_id, json.loads(bytes(one.request.body))) for one in lines_of(text.encode(encoding))]
    assert read == [("é", {"prompt": "a\u2028b"}), ("2", {"prompt": "c"})]


@pytest.mark.parametrize("max_inflight", [3, 1000])
def test_only_a_bounded_part_of_the_input_is_in_memory(model, tmp_path, max_inflight, monkeypatch):
    """The larger limit is never reached, because reading also stops while the engine's queue is full."""
    monkeypatch.setattr("shunter.batch.run.READ_SECONDS", 0)
    path, ahead = tmp_path / "out", []

    def lines():
        data = "\n".join(line(str(index), prompt=CUE, max_tokens=8) for index in range(100))
        for one in lines_of(data.encode()):
            ahead.append(one.number - len(path.read_bytes().splitlines()))
            yield one

    rows = answer(model, path, lines(), max_inflight=max_inflight)
    assert [row["custom_id"] for row in rows] == list(map(str, range(100)))
    assert max(ahead) <= min(max_inflight, 30)


def test_an_answer_past_its_budget_fails_alone(model, tmp_path, monkeypatch):
    monkeypatch.setattr("shunter.server.answer_budget.MAX_ANSWER_BYTES", 1000)
    large = line("large", prompt=CUE, max_tokens=None, ignore_eos=True, n=4)
    rows = answer(model, tmp_path / "out", lines_of(f"{large}\n{line('small', prompt=CUE)}".encode()))
    assert [row["error"] and row["error"]["code"] for row in rows] == ["answer_too_large", None]


def test_a_resumed_batch_keeps_its_answers_and_retries_the_rest(model, tmp_path):
    path = tmp_path / "out"
    first = [line("b", prompt=CUE), line("c", prompt=""), line("gone", prompt=CUE), line("a", prompt=CUE)]
    kept, _, gone, cut = answer(model, path, lines_of("\n".join(first).encode()))
    path.write_bytes(path.read_bytes()[:-20])
    rows = answer(
        model, path, lines_of("\n".join(line(name, prompt=CUE) for name in "abc").encode()), resume=True
    )
    assert [(row["custom_id"], row["error"]) for row in rows] == [(name, None) for name in [*"abc", "gone"]]
    assert (rows[1], rows[3]) == (kept, gone)
    assert rows[0]["id"] != cut["id"]


@pytest.mark.parametrize("end", [b"", b"\r\n", b"\n\n", b"\n "])
def test_resuming_loses_no_row_however_the_output_ends(model, tmp_path, end):
    path, requests = tmp_path / "out", [line(name, prompt=CUE, max_tokens=1) for name in "abc"]
    (kept,) = answer(model, path, lines_of(requests[1].encode()))
    path.write_bytes(path.read_bytes().rstrip() + end)
    rows = answer(model, path, lines_of("\n".join(requests).encode()), resume=True)
    assert ([row["custom_id"] for row in rows], rows[1]) == ([*"abc"], kept)


def test_two_runs_cannot_share_an_output(tmp_path):
    with closing(OutputFile(tmp_path / "out")), pytest.raises(InvalidInput, match="another run"):
        OutputFile(tmp_path / "out")


def test_a_log_that_takes_the_output_loses_nothing(reciter_model, tmp_path):
    """A scheduler of jobs leads both stdout and stderr to one file."""
    source, log = tmp_path / "in.jsonl", tmp_path / "log"
    source.write_text("\n".join(line(name, prompt=CUE, max_tokens=1) for name in "ab"))
    log.write_text("an earlier step\n")
    command = [sys.executable, failing_engine.__file__, "run-batch", reciter_model, "--device", "cpu"]
    with log.open("ab") as sink:
        subprocess.run(
            [*command, "-i", source, "-o", "/dev/stdout"], stdout=sink, stderr=sink, check=True, timeout=300
        )
    lines = log.read_text().splitlines()
    assert lines[0] == "an earlier step"
    assert sorted(json.loads(one)["custom_id"] for one in lines if one.startswith("{")) == ["a", "b"]


@pytest.mark.parametrize("text", ["my notes", '{"id":"7","note":"mine"}'])
def test_resuming_leaves_another_kind_of_file_alone(model, tmp_path, text):
    (path := tmp_path / "notes").write_text(text)
    with pytest.raises(InvalidInput, match="is no result"):
        answer(model, path, iter(()), resume=True)
    assert path.read_text() == text


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1])
def test_an_interrupt_or_a_failed_engine_loses_no_finished_row(endless_model, tmp_path, stop):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    endless = line("endless", prompt="a", max_tokens=None, ignore_eos=True)
    source.write_text("\n".join([endless, *(line(name, prompt="a", max_tokens=1) for name in "ab")]))
    command = [sys.executable, failing_engine.__file__, "run-batch", endless_model]
    with launch(*command, "-i", source, "-o", target, "--device", "cpu") as batch:
        wait_for(lambda: target.exists() and target.read_bytes().count(b"\n") == 2, "the short requests")
        batch.process.send_signal(stop)
        assert batch.process.wait(60) != 0
        assert ("--resume runs the rest" in batch.log()) == (stop != signal.SIGKILL)
        assert ("on fire" in batch.log()) == (stop == signal.SIGUSR1)
    assert {row["custom_id"] for row in rows_of(target)} == {"a", "b"}


def test_no_path_destroys_the_input_and_a_failed_start_keeps_the_output(tmp_path):
    source, link, target = tmp_path / "in.jsonl", tmp_path / "link", tmp_path / "out.jsonl"
    source.write_text(text := line("a", prompt=CUE))
    link.hardlink_to(source)
    assert "is the input" in failure("run-batch", tmp_path, "-i", source, "-o", link)
    target.write_text("an older result")
    assert "holds requests" in failure("run-batch", tmp_path, "-i", target, "-o", source)
    assert run("run-batch", tmp_path, "-i", source, "-o", target).returncode == 1
    assert (source.read_text(), target.read_text()) == (text, "an older result")
