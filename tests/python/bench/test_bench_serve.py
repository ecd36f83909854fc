"""`shunter bench serve`, against scripted endpoints and a real server."""

import json
import re
import socket
import statistics
import string
import sys
import threading
import time
from itertools import pairwise, product

import pytest
from typer.testing import CliRunner

from checkpoints import TOKENIZER_SIZE, write_checkpoint
from commands import run
from scripted_endpoint import BREAK, DONE, HANG, delta, event, scripted, text, usage
from serving import CHAT, serve
from shunter import Error, InvalidInput
from shunter.bench.serve.discovery import LARGEST_VOCABULARY
from shunter.bench.serve.events import Event, EventParser
from shunter.bench.serve.outcome import Outcome
from shunter.bench.serve.stream import Stream
from shunter.bench.serve.summary import Spread, latencies_ms, spread_of
from shunter.bench.serve.workload import Group
from shunter.cli.app import app

ONE_TOKEN = [text("a", "length"), usage(1), DONE]


def invoke(url, *flags, api_key=None):
    arguments = ["bench", "serve", "--base-url", url, "--num-prompts", 1, "--random-input-len", 8, *flags]
    return CliRunner().invoke(app, list(map(str, arguments)), env={"OPENAI_API_KEY": api_key})


def measure(url, *flags, **options):
    result = invoke(url, "--json", *flags, **options)
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout)


def bodies(*flags, vocabulary=None):
    with scripted(lambda _: ONE_TOKEN, vocabulary) as endpoint:
        measure(endpoint.url, "--max-concurrency", 1, *flags)
    return endpoint.requests


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_survive_any_cut(newline):
    wire = (
        b": ping\n\ndata: a\ndata:b\nid: 4\n\nevent: error\n: note\ndata:  c\n\ndata:\n\ndata: d\n\ndata: cut"
    )
    wire = wire.replace(b"\n", newline)
    for size in range(1, len(wire) + 1):
        parser = EventParser()
        events = [one for at in range(0, len(wire), size) for one in parser.feed(wire[at : at + size])]
        assert events == [Event(b"", b"a\nb"), Event(b"error", b" c"), Event(b"", b"d")]


ROLE = delta(role="assistant", content="")


@pytest.mark.parametrize(
    ("chunks", "carriers"),
    [
        pytest.param([ROLE, delta(content="a"), delta("stop"), usage(1)], [1], id="role and reason alone"),
        pytest.param([delta(role="assistant", content="a"), delta("stop")], [0], id="role with text"),
        pytest.param([ROLE, delta(reasoning_content="a"), delta("stop", content="b")], [1, 2], id="thought"),
        pytest.param([text(""), text("é"), text("a", "stop"), usage(3)], [0, 1, 2], id="half a character"),
        pytest.param([text(""), text(""), text("", "length"), usage(3)], [0, 1, 2], id="no tokenizer"),
        pytest.param([text(""), text("a"), text("b"), text("", "stop"), usage(2)], [1, 2], id="keep-alive"),
        pytest.param([text("abc"), text("de"), text("", "stop"), usage(5)], [0, 1], id="several tokens"),
        pytest.param([event(choices=[]), b"event: ping\ndata: 1\n\n", text("a")], [2], id="no choice"),
        pytest.param([ROLE, delta("stop"), usage(0)], [1], id="an empty answer"),
    ],
)
def test_it_finds_the_chunks_that_carry_tokens(chunks, carriers):
    stream, parser = Stream(), EventParser()
    for position, chunk in enumerate(chunks):
        stream.take(*parser.feed(chunk), now=position)
    assert stream.arrivals() == carriers


def test_the_arithmetic():
    outcome = Outcome(group=Group.ORDINARY, sent=1, arrivals=[3, 4, 9], ended=10, output_tokens=5)
    assert latencies_ms([outcome]) == {
        "ttft": [2000],
        "itl": [1000, 5000, 0, 0],
        "tpot": [1500],
        "e2el": [9000],
    }
    assert spread_of([*range(100), 1110]) == Spread(mean=60, p50=50, p90=90, p99=99, max=1110, samples=101)


def test_it_measures_known_timings():
    tokens = [delta(content="a"), 0.1, delta(content="bc"), 0.3, delta(content="d")]
    steps = [ROLE, b": ping\r\n\r\n", 0.2, *tokens, 0.2, delta("stop"), usage(4, prompt_tokens=11), DONE]
    with scripted(lambda _: steps) as endpoint:
        result = measure(endpoint.url, "--endpoint", CHAT, "--num-prompts", 3)["ordinary"]
    assert (result["completed"], result["input_tokens"], result["output_tokens"]) == (3, 33, 12)
    assert result["output_throughput"] == pytest.approx(12 / 0.8, rel=0.3)
    medians = {name: spread["p50"] for name, spread in result["latency_ms"].items()}
    assert medians == pytest.approx({"ttft": 200, "itl": 100, "tpot": 133, "e2el": 800}, abs=80, rel=0.2)
    assert result["latency_ms"]["itl"]["max"] == pytest.approx(300, abs=90)
    assert result["latency_ms"]["itl"]["samples"] == 9


def test_an_answer_without_usage_or_done_is_estimated():
    with scripted(lambda _: [text("a"), text("b", "stop")]) as endpoint:
        result = invoke(endpoint.url)
    assert result.exit_code == 0
    assert "8 in (0 cached), 2 out\n  These are estimates" in result.stdout


def test_failures_are_counted_by_cause(tmp_path):
    scripts = iter(
        [
            ONE_TOKEN,
            429,
            [text("a"), event(error={"message": "the engine failed"})],
            [b"event: error\ndata: overloaded\n\n"],
            [text("", "abort"), DONE],
            [text("a"), BREAK],
            [text("a")],
            [b"data: {oops\n\n"],
            [DONE],
            [text("a"), HANG],
        ]
    )
    flags = ["--num-prompts", 10, "--max-concurrency", 1, "--request-timeout", 1, "--json"]
    with scripted(lambda _: next(scripts)) as endpoint:
        result = invoke(endpoint.url, *flags, "--plot", tmp_path / "run.svg")
    assert str(result.exception) == "9 of 10 requests failed"
    summary = json.loads(result.stdout)["ordinary"]
    counts = {cause: failures["count"] for cause, failures in summary["failures"].items()}
    assert counts == {
        "HTTP 429": 1,
        "error event": 3,
        "broken stream": 2,
        "malformed answer": 2,
        "timeout": 1,
    }
    assert summary["failures"]["error event"]["example"] == "the engine failed"
    assert (summary["output_tokens"], summary["latency_ms"]["ttft"]["samples"]) == (1, 1)
    assert "Failed" in (tmp_path / "run.svg").read_text()


def test_a_server_that_is_down():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert f"cannot reach {url}/v1/models" in str(invoke(url).exception)
        assert "warm-up request failed" in str(invoke(url, "--model", "m", "--num-warmups", 1).exception)
        result = run("bench", "serve", "--base-url", url, "--model", "m", "--num-prompts", 2)
    assert (result.returncode, result.stderr) == (1, "error: 2 of 2 requests failed\n")
    assert "2 x connection" in result.stdout


def test_a_wrong_base_url_is_named():
    with scripted(lambda _: ONE_TOKEN) as endpoint:
        error = invoke(f"{endpoint.url}/elsewhere").exception
    assert isinstance(error, Error)
    assert "/elsewhere/v1/models answered 404" in str(error)


def test_vllms_line_runs():
    line = "--dataset-name random --model a/b --served-model-name m --trust-remote-code --temperature 0"
    with scripted(lambda _: [delta("length", content="a"), usage(1), DONE]) as endpoint:
        flags = ["--base-url", "", "--host", "127.0.0.1", "--port", endpoint.url.rpartition(":")[2]]
        measure(endpoint.url, *flags, "--backend", "openai-chat", *line.split())
    (body,) = endpoint.requests
    assert (body["model"], body["temperature"], "messages" in body, "top_p" in body) == ("m", 0, True, False)
    assert "prompt" in bodies("--backend", "vllm")[0]
    for flags, cause in (
        (["--backend", "tgi"], "openai-chat"),
        (["--backend", "vllm", "--endpoint", CHAT], "needs an --endpoint like /v1/completions"),
        (["--dataset-name", "sharegpt"], "must be random"),
    ):
        assert cause in str(invoke(endpoint.url, *flags).exception)


def test_what_a_request_holds():
    with scripted(lambda _: ONE_TOKEN) as endpoint:
        extra = '{"temperature": 0, "stream_options": null}'
        measure(f"{endpoint.url}/v1/", "--ignore-eos", "--extra-body", extra, "--vocab-size", 1, api_key="k")
    assert endpoint.headers["Authorization"] == "Bearer k"
    fixed = {"model": "first", "stream": True, "max_tokens": 128}
    assert endpoint.requests == [fixed | {"prompt": [0] * 8, "ignore_eos": True, "temperature": 0}]

    (body,) = bodies("--prompt-format", "words")
    assert len(body.pop("prompt").split()) == 8
    assert body == fixed | {"stream_options": {"include_usage": True}}


def test_the_seed_decides_prompts_that_share_only_their_prefix():
    flags = ["--num-prompts", 60, "--random-prefix-len", 5, "--random-range-ratio", 0.25, "--seed", 0]
    sent = bodies(*flags)
    assert sent == bodies(*flags, "--num-warmups", 2)[2:] != bodies(*flags, "--seed", 1)
    prompts = [tuple(body["prompt"]) for body in sent]
    assert len({prompt[:5] for prompt in prompts}) == 1
    assert len({prompt[5:11] for prompt in prompts}) == 60
    assert {len(prompt) - 5 for prompt in prompts} == {6, 7, 8, 9, 10}
    assert 96 <= min(body["max_tokens"] for body in sent) < 112


def test_each_run_has_a_fresh_seed_that_it_prints():
    with scripted(lambda _: ONE_TOKEN) as endpoint:
        seeds = [measure(endpoint.url)["seed"], re.search(r"--seed (\d+)", invoke(endpoint.url).stdout)[1]]
        for seed in seeds:
            measure(endpoint.url, "--seed", seed)
    first, second, *repeats = endpoint.requests
    assert first != second
    assert repeats == [first, second]


WHOLE_WORDS = ["".join(letters) for letters in product(string.ascii_uppercase, repeat=3)]
VOCABULARY = [piece for word in WHOLE_WORDS for piece in (f" {word}", word.lower(), " 1")]


@pytest.mark.parametrize(("vocabulary", "size"), [(VOCABULARY, len(VOCABULARY)), ([], 32000), (None, 32000)])
def test_ids_are_drawn_from_the_whole_vocabulary(vocabulary, size):
    with scripted(lambda _: ONE_TOKEN, vocabulary) as endpoint:
        assert measure(endpoint.url, "--random-input-len", 4000)["vocab_size"] == size
    (body,) = endpoint.requests
    assert 0.99 * size < max(body["prompt"]) < size
    assert len(set(body["prompt"])) > 3500


def test_words_are_drawn_from_the_whole_vocabulary():
    told, guessed = (
        set(
            bodies("--prompt-format", "words", "--random-input-len", 4000, vocabulary=known)[0][
                "prompt"
            ].split()
        )
        for known in (VOCABULARY, None)
    )
    assert told <= set(WHOLE_WORDS)
    assert {word[0] for word in told} == set(string.ascii_uppercase)
    assert len(guessed) > 1000


def test_answers_reach_their_length_by_default_where_the_server_knows_how():
    assert bodies(vocabulary=[])[0]["ignore_eos"]
    assert "ignore_eos" not in bodies("--no-ignore-eos", vocabulary=[])[0]


def test_a_real_server_tells_its_vocabulary_and_has_nothing_cached(random_server):
    for _ in range(2):
        flags = ["--random-input-len", 130, "--random-output-len", 2]
        result = measure(f"http://127.0.0.1:{random_server.port}", *flags)
        assert (result["vocab_size"], result["ordinary"]["cached_tokens"]) == (TOKENIZER_SIZE, 0)


def test_a_real_server_without_a_tokenizer_gets_all_its_ids_and_no_others(tmp_path):
    (write_checkpoint(tmp_path, vocab_size=700) / "tokenizer.json").unlink()
    with serve(tmp_path) as server:
        assert measure(server.url, "--random-output-len", 2)["vocab_size"] == 700


def test_a_server_that_has_text_for_any_id_tells_nothing_of_its_vocabulary():
    (body,) = bodies("--random-input-len", 100, vocabulary=["<unk>"] * LARGEST_VOCABULARY)
    assert max(body["prompt"]) < 32000


def test_arrivals_are_poisson_and_do_not_wait_for_answers():
    times = []

    def script(_):
        times.append(time.monotonic())
        return [0.1, *ONE_TOKEN]

    with scripted(script) as endpoint:
        measure(endpoint.url, "--num-prompts", 50, "--request-rate", 50, "--seed", 0)
    gaps = [later - earlier for earlier, later in pairwise(sorted(times))]
    assert statistics.mean(gaps) == pytest.approx(0.02, rel=0.35)
    assert statistics.stdev(gaps) > 0.6 * statistics.mean(gaps)


def test_concurrency_is_capped():
    running, counts = [], []

    def script(_):
        running.append(None)
        counts.append(len(running))
        yield 0.1
        running.pop()
        yield from ONE_TOKEN

    with scripted(script) as endpoint:
        measure(endpoint.url, "--num-prompts", 9, "--max-concurrency", 3)
    assert max(counts) == 3


@pytest.mark.parametrize("combined", [True, False])
def test_long_prompts_show_whether_they_stall_a_stream(combined):
    long_came, long_ended = threading.Event(), threading.Event()

    def script(body):
        if len(body["prompt"]) == 500:
            long_came.set()
            yield 0.3
            long_ended.set()
            yield from ONE_TOKEN
            return
        yield text("a")
        while not long_ended.wait(0.01):
            if not (combined and long_came.is_set()):
                yield text("a")
        yield from (text("a", "stop"), DONE)

    with scripted(script) as endpoint:
        result = measure(
            endpoint.url,
            "--seed",
            0,
            "--max-concurrency",
            1,
            "--long-prompt-len",
            500,
            "--long-prompt-rate",
            20,
        )
    assert (result["ordinary"]["latency_ms"]["itl"]["max"] > 200) == combined
    assert result["ordinary"]["completed"] == 1
    assert result["long"]["completed"] == len(endpoint.requests) - 1
    assert result["long"]["latency_ms"]["ttft"]["p50"] >= 300


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--base-url", "127.0.0.1:8000"], "--base-url must be like"),
        (["--base-url", "http://127.0.0.1:port"], "--base-url must be like"),
        (["--base-url", "http://me:secret@127.0.0.1"], "cannot hold a user"),
        (["--endpoint", "/v1/embeddings"], "--endpoint must be like"),
        (["--endpoint", CHAT, "--prompt-format", "ids"], "a chat takes no token ids"),
        (["--api-key", "a\nb"], "control character"),
        (["--request-rate", "nan"], "--request-rate must be above 0"),
        (["--request-timeout", "inf"], "--request-timeout must be"),
        (["--random-range-ratio", 1], "--random-range-ratio must be"),
        (["--long-prompt-rate", 1], "need --long-prompt-len"),
        (["--long-prompt-len", 9, "--long-prompt-rate", "inf"], "--long-prompt-rate must be"),
        (["--extra-body", "[]"], "must be a JSON object"),
        (["--extra-body", '{"n": 2}'], "cannot change n"),
        (["--plot", "run.txt"], "--plot must end in"),
        (["--plot", "no/such/folder/run.png"], "--plot cannot write"),
    ],
)
def test_bad_flags_are_refused_before_the_run(flags, message):
    with scripted(lambda _: ONE_TOKEN) as endpoint:
        error = invoke(endpoint.url, *flags).exception
    assert isinstance(error, InvalidInput)
    assert message in str(error)
    assert not endpoint.requests


def test_a_missing_matplotlib_is_reported_before_the_run(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with scripted(lambda _: ONE_TOKEN) as endpoint:
        error = invoke(endpoint.url, "--plot", tmp_path / "run.png").exception
    assert "--plot needs matplotlib" in str(error)
    assert not endpoint.requests


@pytest.mark.parametrize("path", ["/v1/completions", CHAT])
def test_it_agrees_with_a_real_server(random_server, path):
    names = ("prompt_tokens_total", "generation_tokens_total")
    before = [random_server.metric(name) for name in names]
    flags = ["--endpoint", path, "--num-prompts", 4, "--random-output-len", 10, "--ignore-eos"]
    result = measure(f"http://127.0.0.1:{random_server.port}", *flags)["ordinary"]
    counted = [random_server.metric(name) - start for name, start in zip(names, before, strict=True)]
    assert [result["input_tokens"], result["output_tokens"]] == counted
    assert (result["output_tokens"], result["without_usage"]) == (40, 0)
    assert result["latency_ms"]["itl"]["samples"] == 36
