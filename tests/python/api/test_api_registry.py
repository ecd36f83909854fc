"""An API that is registered once is served by a server and by a router, in its own shapes."""

import ast
import json
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import shunter
from reciter import write_reciter
from serving import CHAT, deploy, serve
from shunter.api.registry import APIS
from tool_call_texts import hermes

COMMAND = [sys.executable, Path(__file__).parents[1] / "support/toy_api.py"]
ASK, SIZE = "/toy/ask", "/toy/size"
KEY = {"X-Api-Key": "sesame"}
QUESTION = {"question": "Rain?", "functions": ["weather"]}
# The last token has content on both sides of a call, so only ordered parts can tell which came first.
TOKENS = ["<think>Hm.", "</think>", f"Before.{hermes([('weather', {'city': 'Oslo'})])}After."]
BLOCKS = [
    ["thought", "Hm."],
    ["say", "Before."],
    ["call", "weather"],
    ["arguments", '{"city": "Oslo"}'],
    ["called", ""],
    ["say", "After."],
]


@pytest.fixture(scope="module", params=["server", "router"])
def start(request):
    @contextmanager
    def start(model, *flags):
        flags = ["--api-key", "sesame", *flags]
        if request.param == "server":
            with serve(model, *flags, *parsers, command=COMMAND) as server:
                yield server
        else:
            with deploy(model, parsers, parsers, router_flags=flags, command=COMMAND) as deployment:
                yield deployment.router

    parsers = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    return start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("toy"), "".join(TOKENS), TOKENS)


@pytest.fixture(scope="module")
def server(start, model):
    with start(model) as server:
        yield server


def call(server, path, body, headers=KEY):
    status, data = server.fetch(path, body, headers)
    return status, json.loads(data)


def named_events(response):
    while name := response.readline():
        data, blank = response.readline(), response.readline()
        assert (name[:7], data[:6], blank) == (b"event: ", b"data: ", b"\n")
        yield [name[7:].decode().strip(), json.loads(data[6:])]


def test_whole_and_streamed_replies_have_the_apis_shape(server):
    size = call(server, SIZE, QUESTION)[1]["size"]
    summary = {"why": "tool_calls", "read": size, "written": len(TOKENS) + 2}
    assert call(server, ASK, QUESTION) == (200, {"blocks": BLOCKS, "summary": summary})
    with closing(server.begin(ASK, QUESTION | {"live": True}, KEY)) as connection:
        events = list(named_events(connection.getresponse()))
    assert events == [["begin", "m"], *BLOCKS, ["summary", summary]]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (ASK, {}, KEY, 400, "`question`"),
        (ASK, QUESTION | {"budget": 10**6, "live": True}, KEY, 400, "maximum context length"),
        (ASK, QUESTION | {"who": "other"}, KEY, 404, "'other' does not exist"),
        (SIZE, QUESTION | {"who": "other"}, KEY, 404, "'other' does not exist"),
        (ASK, None, KEY, 405, "takes POST"),
        (ASK, QUESTION, {"X-Api-Key": "barley"}, 401, "API key"),
        (SIZE, QUESTION, {}, 401, "API key"),
    ],
)
def test_errors_have_the_apis_shape(server, path, body, headers, status, cause):
    got, error = call(server, path, body, headers)
    assert cause in error.pop("because")
    assert (got, error) == (status, {"fault": status})


def test_other_apis_keep_their_own_key_header_and_errors(server):
    chat = {"messages": [{"role": "user", "content": "Rain?"}]}
    assert server.refusal(CHAT, chat, KEY)[0] == 401
    bearer = {"Authorization": "Bearer sesame"}
    assert [call(server, CHAT, chat, bearer)[0], call(server, ASK, QUESTION, bearer)[0]] == [200, 200]


def test_a_stream_that_fails_ends_with_the_apis_error_event(start, endless_model):
    body = {"question": "Rain?", "live": True, "endless": True}
    with (
        start(endless_model, "--shutdown-timeout", 0) as server,
        closing(server.begin(ASK, body, KEY)) as connection,
    ):
        events = named_events(connection.getresponse())
        assert next(events) == ["begin", "m"]
        server.process.terminate()
        *_, (name, error) = events
    assert (name, error["fault"]) == ("fault", 503)
    assert "shut down" in error["because"]


def test_only_its_own_folder_names_an_apis_routes():
    package = Path(shunter.__file__).parent
    sources = [path for folder in ("http", "server", "router") for path in (package / folder).glob("*.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text()))]
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert "/health" in constants
    assert constants.isdisjoint(route.path for api in APIS for route in api.routes)
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    from_api = {module.split(".")[2] for module in imported if module.startswith("shunter.api.")}
    assert from_api == {"models", "neutral", "registry"}
