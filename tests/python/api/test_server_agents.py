"""Tool calls, reasoning, template variables and the token routes, through the official client."""

import json

import pytest

from reciter import write_reciter
from serving import CHAT, deploy, serve
from tool_call_texts import WEATHER, hermes

CALLS = [("weather", {"city": "Zürich", "days": 2}), ("weather", {"city": "Oslo"})]
# A reciter cannot say a token twice, so these are its tokens. Markers straddle them.
TOKENS = [
    "<think>\nFirst",
    " STOP here.",
    "\n</thi",
    "nk>\n\nI look",
    " it up.\n<tool",
    hermes(CALLS[:1]).removeprefix("<tool"),
    "\n" + hermes(CALLS[1:]),
]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }} between <tool_call> tags{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content or '' }}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{{ '\\n' }}"
)
QUESTION = [{"role": "user", "content": "Rain?"}]
REQUEST = {"model": "m", "messages": QUESTION, "tools": [WEATHER], "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("agent"), "".join(TOKENS), TOKENS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module", params=["one server", "a router, with drafts"])
def server(request, model, prompter_model):
    if request.param == "one server":
        with serve(model) as server:
            yield server
    else:
        drafts = {"method": "mtp", "model": str(prompter_model), "num_speculative_tokens": 3}
        flags = ["--speculative-config", json.dumps(drafts)]
        with deploy(model, flags, flags) as deployment:
            yield deployment.router


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def whole(**fields):
        return client.chat.completions.create(**REQUEST | fields).choices

    def streamed(**fields):
        from openai.lib.streaming.chat import ChatCompletionStreamState

        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**REQUEST | fields, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices

    with server.client() as client:
        yield {"whole": whole, "streamed": streamed}[request.param]


def calls_of(choice):
    return [(it.function.name, json.loads(it.function.arguments)) for it in choice.message.tool_calls or ()]


def test_an_answer_splits_into_reasoning_content_and_calls(ask):
    choices = ask(n=2)
    for choice in choices:
        assert choice.message.reasoning == choice.message.reasoning_content == "First STOP here."
        assert choice.message.content == "I look it up."
        assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4


def test_the_reasoning_may_be_left_out(ask):
    (shown,), (hidden,) = ask(), ask(extra_body={"include_reasoning": False})
    assert shown.message.reasoning
    assert not hasattr(hidden.message, "reasoning")
    assert (hidden.message.content, calls_of(hidden)) == (shown.message.content, calls_of(shown))


def test_strict_leaves_an_answer_that_fits_as_it_is(ask):
    # The reciter's next token has no text, and no grammar allows such a token.
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    (choice,) = ask(tools=[strict], max_tokens=len(TOKENS))
    assert (choice.message.reasoning, choice.message.content) == ("First STOP here.", "I look it up.")
    assert calls_of(choice) == CALLS


def strict_with(**properties):
    parameters = {"properties": {"tags": {"type": "array", "not": {"const": []}}, **properties}}
    return [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}]


def test_a_strict_call_is_checked_once_whole_if_no_grammar_can_hold_it(ask):
    (choice,) = ask(tools=strict_with(city={"format": "town"}, days={"maximum": 1}))
    assert calls_of(choice) == CALLS[1:]
    assert choice.message.content == "I look it up.\n" + hermes(CALLS[:1])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": strict_with(), "tool_choice": "required"},
        *(
            {"tools": strict_with(city=it)}
            for it in ({"pattern": "(?!a)"}, {"type": "str"}, {"$ref": "#/no"})
        ),
    ],
    ids=range(4),
)
def test_a_strict_tool_that_nothing_can_enforce_is_refused(server, fields):
    status, error = server.refusal(CHAT, REQUEST | fields)
    assert (status, "cannot be enforced" in error["message"]) == (400, True)


def test_without_parallel_calls_the_first_ends_the_answer(ask):
    (choice,) = ask(parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


def test_with_tool_choice_none_nothing_is_read_as_a_call(ask):
    (choice,) = ask(tool_choice="none")
    assert choice.message.content == "I look it up.\n" + hermes(CALLS)
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")


def test_stop_strings_hold_in_the_content_alone(ask):
    (choice,) = ask(stop=["STOP", "think", "city"])
    assert (choice.message.content, calls_of(choice)) == ("I look it up.", CALLS)
    (choice,) = ask(stop=["STOP", "k it"])
    assert (choice.message.reasoning, choice.message.content) == ("First STOP here.", "I loo")
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")


def test_an_answer_that_is_cut_short_says_so(ask):
    (choice,) = ask(max_tokens=2)
    assert (choice.message.reasoning, choice.finish_reason) == ("First STOP here.", "length")
    assert not choice.message.content
    (choice,) = ask(max_tokens=6)
    assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "length")


def prompt_of(server, **fields):
    body = REQUEST | fields
    tokens = server.post(CHAT, body | {"return_token_ids": True})["choices"][0]["prompt_token_ids"]
    assert server.post("/tokenize", body)["tokens"] == tokens
    return server.post("/detokenize", {"tokens": tokens})["prompt"]


def test_the_clients_own_message_goes_back_with_the_results(server):
    with server.client() as client:
        message = client.chat.completions.create(**REQUEST).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "dry"} for call in message.tool_calls]
    prompt = prompt_of(server, messages=[*QUESTION, message.model_dump(), *results])
    assert prompt.startswith(json.dumps(WEATHER))
    assert "assistant I look it up.ZürichOslo<|im_end|>" in prompt
    assert prompt.endswith(f"tool dry{message.tool_calls[1].id}<|im_end|>\n")


def test_template_variables_reach_the_template(server):
    assert prompt_of(server, chat_template_kwargs={"enable_thinking": False}).endswith("<think></think>\n")
    assert prompt_of(server).endswith("<|im_end|>\n")


def test_a_text_longer_than_the_context_can_be_counted(server):
    answer = server.post("/tokenize", {"prompt": "é<|im_end|>" * 400, "return_token_strs": True})
    assert (answer["count"], answer["max_model_len"]) == (1200, 1024)
    assert answer["token_strs"][:3] == ["bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"]
    assert server.post("/detokenize", {"tokens": answer["tokens"]})["prompt"] == "é<|im_end|>" * 400


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, 400, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "'other' does not exist"),
        ("/detokenize", {"tokens": [-1]}, 400, "but is -1"),
        ("/detokenize", {"tokens": [0] * (2**20 + 1)}, 400, "the limit is 1048576"),
        (CHAT, REQUEST | {"tools": [WEATHER, WEATHER]}, 400, "two tools are named 'weather'"),
        (CHAT, REQUEST | {"tools": [{"type": "web_search"}]}, 400, "tools[0] is malformed"),
        (CHAT, REQUEST | {"tools": [WEATHER] * 1025}, 400, "the limit is 1024"),
        (CHAT, REQUEST | {"chat_template_kwargs": {"messages": []}}, 400, "cannot set 'messages'"),
        (CHAT, REQUEST | {"chat_template_kwargs": {"a": [0] * 200_000}}, 400, "limit of 200000 values"),
    ],
    ids=range(10),
)
def test_bad_input_names_its_cause(server, path, body, status, cause):
    got, error = server.refusal(path, body)
    assert (got, cause in error["message"]) == (status, True), error


def test_flags_replace_the_template_and_the_parsers(model, tmp_path):
    (tmp_path / "own.jinja").write_text("Own{{ tools | length }}{{ '\\n' }}", encoding="utf-8-sig")
    flags = ["--chat-template", tmp_path / "own.jinja", "--reasoning-parser", "none"]
    with serve(model, *flags, "--enable-auto-tool-choice", "--tool-call-parser", "hermes") as server:
        assert prompt_of(server) == "Own1\n"
        message = server.post(CHAT, REQUEST)["choices"][0]["message"]
    assert message["content"] == "<think>\nFirst STOP here.\n</think>\n\nI look it up."
    assert len(message["tool_calls"]) == 2
