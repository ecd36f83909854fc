"""The Responses and Messages APIs, CORS and the models' list over HTTP, on a server and through a router."""

import json
from contextlib import closing

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, ModelInfo
from openai.types import Model

import shunter
from agent_replies import CITY, validated
from reciter import write_reciter
from serving import CHAT, deploy, serve
from shunter import InvalidInput
from shunter.cli.server_flags import read_origins
from tool_call_texts import hermes

TOKENS = ["<think>\nHm.", "\n</think>\n\nI look", " it up.\n", hermes([("weather", {"city": "Oslo"})])]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }} between <tool_call> tags{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.reasoning_content }}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{{ '\\n' }}"
)
KEY = {"Authorization": "Bearer sesame"}
PAGE = "https://app.example"
QUESTION = [{"role": "user", "content": "Rain?"}]
RESPONSE = {
    "model": "m",
    "input": "Rain?",
    "tools": [{"type": "function", "name": "weather", "parameters": CITY}],
}
PROMPT = {"model": "m", "messages": QUESTION, "tools": [{"name": "weather", "input_schema": CITY}]}
GREEDY = {"extra_body": {"temperature": 0}}
MESSAGE = PROMPT | GREEDY | {"max_tokens": 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("agent"), "".join(TOKENS), TOKENS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module", params=["server", "router"])
def server(request, model):
    flags = [
        "--api-key",
        "sesame",
        "--api-key",
        "millet",
        "--allowed-origins",
        json.dumps([f"{PAGE}:443/", "http://localhost:3000"]),
    ]
    if request.param == "server":
        with serve(model, *flags) as server:
            yield server
    else:
        with deploy(model, router_flags=flags) as deployment:
            yield deployment.router


@pytest.fixture(scope="module")
def responses(server):
    with server.client("sesame") as client:
        yield client.responses


@pytest.fixture(scope="module")
def messages(server):
    with server.anthropic_client("sesame") as client:
        yield client.messages


def test_a_response_has_reasoning_text_and_a_call(responses):
    with responses.stream(**RESPONSE, **GREEDY) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, responses.create(**RESPONSE, **GREEDY)):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "I look it up.")
        assert (call.name, call.arguments, response.status) == ("weather", '{"city": "Oslo"}', "completed")
        assert response.usage.input_tokens == responses.input_tokens.count(**RESPONSE).input_tokens
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert response.id != streamed.id


def test_a_response_that_is_cut_short_is_incomplete(responses):
    *_, last = responses.create(**RESPONSE, **GREEDY, max_output_tokens=2, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", "I look")


def test_a_client_that_expects_state_is_told_so(server, responses):
    with pytest.raises(openai.BadRequestError, match="stateless"):
        responses.create(**RESPONSE, previous_response_id="resp_1", stream=True)
    for method in (responses.retrieve, responses.cancel, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="stateless"):
            method("resp_1")
    assert "stateless" in server.refusal("/v1/conversations", {}, KEY)[1]["message"]


def test_a_message_has_thinking_text_and_a_call(messages):
    with messages.stream(**MESSAGE) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, messages.create(**MESSAGE)):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "I look it up.", "tool_use")
        assert (call.name, call.input) == ("weather", {"city": "Oslo"})
        usage = message.usage
        assert (
            usage.input_tokens + usage.cache_read_input_tokens == messages.count_tokens(**PROMPT).input_tokens
        )
    assert usage.cache_read_input_tokens > 0


def test_a_message_ends_at_a_stop_sequence_and_continues_a_prefill(messages):
    message = messages.create(**MESSAGE, stop_sequences=["k it"])
    assert (message.content[1].text, message.stop_reason, message.stop_sequence) == (
        "I loo",
        "stop_sequence",
        "k it",
    )
    prefill = {"role": "assistant", "content": "So it up.\n"}
    message = messages.create(**MESSAGE | {"messages": [*QUESTION, prefill]})
    assert [block.type for block in message.content] == ["tool_use"]


def test_max_tokens_is_cut_to_the_context_and_a_longer_prompt_is_refused(messages, responses):
    def question(letters):
        return {"model": "m", "messages": [{"role": "user", "content": "~" * letters}]}

    letters = 1022 - messages.count_tokens(**question(0)).input_tokens
    message = messages.create(**question(letters), **GREEDY, max_tokens=8000)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 2)
    assert messages.count_tokens(**question(letters + 2)).input_tokens == 1024
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 1024 tokens > 1023 maximum"):
            messages.create(**question(letters + 2), max_tokens=8000, stream=stream)
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        responses.create(model="m", input="~" * 1024)
    assert refusal.value.code == "context_length_exceeded"
    assert "context_length_exceeded" in str(refusal.value)  # This is LangChain's test.


def test_automatic_truncation_drops_the_oldest_turns(responses):
    def said(role, letters):
        return {"role": role, "content": "~" * letters}

    def called(letters):
        call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"city": "Oslo"}'}
        return [call, {"type": "function_call_output", "call_id": "c", "output": "~" * letters}]

    request = {"model": "m", "instructions": "Be brief."}
    old, recent, question = (
        [said("user", 600), said("assistant", 1)],
        [said("user", 200), *called(7)],
        said("user", 300),
    )
    for items, limit, kept in [
        ([*old, question], 2, [*old, question]),
        ([*old, *recent, question], 2, [*recent, question]),
        ([*old, *recent, question], 500, [question]),
        ([*old, said("user", 500), question], None, [question]),
        (
            [*recent, question, *called(5000), *called(20), *called(30)],
            2,
            [question, *called(20), *called(30)],
        ),
    ]:
        response = responses.create(
            **request, **GREEDY, input=items, max_output_tokens=limit, truncation="auto"
        )
        assert response.usage.input_tokens == responses.input_tokens.count(**request, input=kept).input_tokens
        assert response.truncation == "auto"
    for items, truncation in (([*old, said("user", 1024)], "auto"), ([*old, *recent, question], "disabled")):
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            responses.create(**request, input=items, truncation=truncation)


def test_each_key_has_its_own_cache_in_whichever_header_it_comes(server):
    def hits(headers):
        body = {"messages": [{"role": "user", "content": "tenant " * 30}], "max_tokens": 1}
        return (
            json.loads(server.fetch("/v1/messages", body, headers)[1])["usage"]["cache_read_input_tokens"] > 0
        )

    clients = [{"x-api-key": "sesame"}, {"x-api-key": "millet"}, KEY, {"x-api-key": "millet"}]
    assert list(map(hits, clients)) == [False, False, True, True]


def test_anthropics_key_header_and_betas_work_on_its_routes(server):
    with server.anthropic_client("sesame") as client:
        assert (
            client.beta.messages.create(**MESSAGE, betas=["claude-code-20250219"]).stop_reason == "tool_use"
        )
        assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.batches.list()
    with server.anthropic_client("barley") as client:
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refusal:
            client.messages.count_tokens(**PROMPT)
        assert validated(ErrorResponse, refusal.value.body).error.type == "authentication_error"
        with pytest.raises(anthropic.AuthenticationError):
            client.models.list()


def test_a_models_card_suits_both_clients_and_the_version_needs_no_key(server):
    (card,) = json.loads(server.fetch("/v1/models", None, KEY)[1])["data"]
    assert validated(Model, card).max_model_len == validated(ModelInfo, card).max_input_tokens == 1024
    assert json.loads(server.fetch("/version")[1]) == {"version": shunter.__version__}


def exchange(server, path, body, headers, method=None):
    with closing(server.begin(path, body, headers, method)) as connection:
        response = connection.getresponse()
        response.read()
        return response.status, response.headers


@pytest.mark.parametrize(
    "origin", [PAGE, f"{PAGE}.evil.example", "http://app.example", f"{PAGE}:8443", "null"]
)
def test_only_the_named_origins_get_cors_headers(server, origin):
    allowed = origin if origin == PAGE else None
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key, content-type",
    }
    status, headers = exchange(server, "/v1/messages", None, asks | {"Origin": origin}, "OPTIONS")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200 if allowed else 403, allowed)
    assert headers["Access-Control-Allow-Headers"] == (allowed and "x-api-key, content-type")
    chat = {"messages": QUESTION, "max_tokens": 2}
    for path, body, key, expected in [
        (CHAT, chat, KEY, 200),
        (CHAT, chat | {"stream": True}, KEY, 200),
        (CHAT, chat, {}, 401),
        ("/v1/messages", {}, KEY, 400),
        ("/nowhere", None, KEY, 404),
    ]:
        status, headers = exchange(server, path, body, key | {"Origin": origin})
        assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (
            expected,
            allowed,
            "Origin",
        )
        assert ("X-Request-Id" in headers.get("Access-Control-Expose-Headers", "")) == bool(allowed)


def test_by_default_no_origin_is_allowed(reciter):
    for method in ("GET", "OPTIONS"):
        asks = {"Origin": PAGE, "Access-Control-Request-Method": "GET"}
        assert "Access-Control-Allow-Origin" not in exchange(reciter, "/v1/models", None, asks, method)[1]


def test_origins_are_spelt_as_browsers_spell_them():
    flags = ['["HTTPS://App.Example/", "*"]', "http://[::1]:80", "https://bücher.example:8443", "[]"]
    expected = ["https://app.example", "*", "http://[::1]", "https://xn--bcher-kva.example:8443"]
    assert read_origins(flags) == expected


@pytest.mark.parametrize(
    "flag",
    ["", "app.example", "null", f"{PAGE}/chat", "https://*.example", f"{PAGE}:x", f"{PAGE},{PAGE}", "[1]"],
)
def test_what_is_no_origin_is_refused(flag):
    with pytest.raises(InvalidInput, match="--allowed-origins"):
        read_origins([flag])
