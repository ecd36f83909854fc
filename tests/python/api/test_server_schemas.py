"""Schemas, forced calls and `echo`, on random weights, which would never write JSON by themselves."""

import json
import re

import jsonschema
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import TOKENIZER_SIZE, write_tokenizer
from drafting import write_speculator
from serving import CHAT, COMPLETIONS, deploy, serve, strict_json

THINK_END, CALL = TOKENIZER_SIZE, TOKENIZER_SIZE + 1
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}{% if think %}<think>{% endif %}"
)
TRIP = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "days": {"enum": [1, 20, None]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": TRIP}} for name in ("go", "stay")]
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Where to?"}], "seed": 1, "max_tokens": 400}
FLOAT32 = ["--dtype", "float32"]


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_speculator(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe").folder
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["</think>", "<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def plain(model):
    with serve(model, *FLOAT32) as server:
        yield server


@pytest.fixture(scope="module")
def split(model):
    flags = [*FLOAT32, "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3})]
    with deploy(model, flags, [*flags, "-tp", 2, "--max-num-seqs", 8]) as deployment:
        yield deployment


@pytest.fixture(params=["one server", "a router, with drafts"])
def server(request, plain, split):
    return plain if request.param == "one server" else split.router


def test_a_schema_holds_with_ngram_drafts_on_the_decoder_alone(model, plain):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 4}
    drafts["enable_adaptive_verification"] = False  # Few of a random model's drafts are right.
    example = {"role": "user", "content": '{"city": "Rome","days":1}'}
    body = REQUEST | following(TRIP) | {"n": 4, "messages": [example]}
    with deploy(model, FLOAT32, [*FLOAT32, "--speculative-config", json.dumps(drafts)]) as split:
        assert split.router.post(CHAT, body)["choices"] == plain.post(CHAT, body)["choices"]
        assert split.decoder.metric("spec_decode_num_accepted_tokens_total") > 0


def test_a_schema_holds_with_reasoning_and_drafts(plain, split):
    thinking = {"chat_template_kwargs": {"think": True}, "logit_bias": {THINK_END: 3}}
    body = REQUEST | following(TRIP) | thinking | {"n": 6, "max_tokens": 900}
    choices = split.router.post(CHAT, body)["choices"]
    assert choices == plain.post(CHAT, body)["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), TRIP)
        assert choice["finish_reason"] == "stop"
    assert any(len(choice["message"].get("reasoning", "")) > 10 for choice in choices)
    assert split.decoder.metric("spec_decode_num_accepted_tokens_total") > 0


def test_a_stream_and_a_completion_follow_a_schema_too(server):
    chunks = server.stream(CHAT, REQUEST | following(TRIP) | {"logit_bias": {THINK_END: 9}})
    content = "".join(chunk["choices"][0]["delta"]["content"] or "" for chunk in chunks)
    jsonschema.validate(json.loads(content), TRIP)
    assert server.complete("a", **following({"enum": [[], 7]}))["text"] in ("[]", "7")
    assert server.complete("a", response_format={"type": "json_object"})["text"].startswith("{")


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"choice": ["go", "go on", "stay"]}, "go|go on|stay"),
        ({"regex": r"[a-c]{2}-\d"}, r"[a-c]{2}-\d"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        (
            {"json": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True}},
            r"\[(1, ?2|2, ?1)\]",
        ),
    ],
    ids=["choice", "regex", "grammar", "set"],
)
def test_structured_outputs_hold_after_reasoning_with_drafts_or_without(plain, split, given, pattern):
    thinking = {"chat_template_kwargs": {"think": True}, "logit_bias": {THINK_END: 4}}
    body = REQUEST | thinking | {"structured_outputs": given, "n": 4, "max_tokens": 900}
    choices = split.router.post(CHAT, body)["choices"]
    assert choices == plain.post(CHAT, body)["choices"]
    assert all(re.fullmatch(pattern, choice["message"]["content"]) for choice in choices), choices
    assert any(choice["message"].get("reasoning") for choice in choices)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "stay"}}])
def test_tool_choice_forces_calls_that_fit(server, choice):
    with server.client() as client:
        forced = {"tools": TOOLS, "tool_choice": choice, "logit_bias": {THINK_END: 9}, "max_tokens": 900}
        answers = client.chat.completions.create(**REQUEST | forced, n=8).choices
    assert {answer.finish_reason for answer in answers} == {"tool_calls"}
    functions = [call.function for answer in answers for call in answer.message.tool_calls]
    assert {function.name for function in functions} == ({"go", "stay"} if choice == "required" else {"stay"})
    for function in functions:
        jsonschema.validate(json.loads(function.arguments), TRIP)


def test_strict_holds_a_call_once_it_opens_and_leaves_the_rest_free(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    body = REQUEST | {"n": 6, "max_tokens": 150, "logit_bias": {CALL: 4}}

    def messages(**fields):
        return [choice["message"] for choice in server.post(CHAT, body | fields)["choices"]]

    assert not any("tool_calls" in message for message in messages(tools=TOOLS[:1]))
    answers = messages(tools=strict, parallel_tool_calls=False, max_tokens=900)
    calls = [call["function"] for message in answers for call in message.get("tool_calls", ())]
    assert len(calls) >= 3
    assert any(message["content"] for message in answers)
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), TRIP)
    assert not any("tool_calls" in message for message in messages(tools=strict, ignore_eos=True))


def test_a_constrained_call_streams_and_says_if_it_is_cut_short(server):
    body = REQUEST | {"tools": TOOLS, "tool_choice": {"function": {"name": "go"}}}
    body |= {"logit_bias": {THINK_END: 9}}
    length = server.post(CHAT, body)["usage"]["completion_tokens"]
    for max_tokens, reason in ((length, "tool_calls"), (length - 18, "length")):
        (whole,) = server.post(CHAT, body | {"max_tokens": max_tokens})["choices"]
        chunks = [chunk["choices"][0] for chunk in server.stream(CHAT, body | {"max_tokens": max_tokens})]
        first, *rest = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
        assert first.pop("id").startswith("call_")
        assert first == {"index": 0, "type": "function", "function": {"name": "go", "arguments": "{"}}
        pieces = [call["function"].pop("arguments") for call in rest]
        assert len(rest) > 10
        assert all(call == {"index": 0, "function": {}} for call in rest)
        arguments = whole["message"]["tool_calls"][0]["function"]["arguments"]
        assert arguments == "{" + "".join(pieces)
        assert arguments.endswith("}") == (reason == "tool_calls")
        assert whole["finish_reason"] == chunks[-1]["finish_reason"] == reason


def test_echo_scores_a_text_as_it_was_scored_when_generated(server):
    first = server.complete([5, 6, 7], max_tokens=100, seed=1, ignore_eos=True, logprobs=2)
    again = server.complete([5, 6, 7, *first["token_ids"]], max_tokens=0, echo=True, logprobs=2)
    assert (again["token_ids"], again["finish_reason"]) == ([], "length")
    echoed, generated = again["logprobs"], first["logprobs"]
    assert (echoed["token_logprobs"][0], echoed["top_logprobs"][0]) == (None, None)
    assert echoed["tokens"][3:] == generated["tokens"]
    assert echoed["token_logprobs"][3:] == pytest.approx(generated["token_logprobs"], abs=1e-4)
    assert echoed["top_logprobs"][-1] == pytest.approx(generated["top_logprobs"][-1], abs=1e-4)


def test_echo_puts_the_prompt_in_front_streamed_or_not(server):
    body = {"prompt": "hé<|im_end|>", "max_tokens": 3, "seed": 1, "ignore_eos": True}
    expected = "hé<|im_end|>" + server.post(COMPLETIONS, body)["choices"][0]["text"]
    chunks = server.stream(COMPLETIONS, body | {"echo": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    answer = server.post(COMPLETIONS, body | {"echo": True, "logprobs": 0})
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == (expected, 3)
    assert answer["choices"][0]["logprobs"]["text_offset"][:5] == [0, 1, 1, 2, 12]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, REQUEST | {"tool_choice": "required"}, "there are no tools"),
        (CHAT, REQUEST | {"tools": TOOLS, "tool_choice": {"function": {"name": "fly"}}}, "names 'fly'"),
        (CHAT, REQUEST | following({"type": "list"}), "the schema cannot be enforced"),
        (CHAT, REQUEST | {"echo": True}, "only for /v1/completions"),
        (COMPLETIONS, {"prompt": [1] * 400, "n": 128, "echo": True, "logprobs": 20}, "echo passes the limit"),
        (COMPLETIONS, {"prompt": [-1], "echo": True}, "but is -1"),
        (COMPLETIONS, {"prompt": [1], "max_tokens": 0}, "max_tokens must be from 1"),
    ],
    ids=range(7),
)
def test_bad_input_names_its_cause(server, path, body, cause):
    status, error = server.refusal(path, body)
    assert (status, cause in error["message"]) == (400, True), error


KEYWORDS = (
    "type properties required items prefixItems enum const anyOf allOf oneOf $ref $defs pattern format "
    "minimum multipleOf minLength maxLength minItems additionalProperties x-guidance a"
)
WORDS = [
    "object",
    "array",
    "string",
    "integer",
    "null",
    "#",
    "#/$defs/a",
    "a",
    "(a|",
    "^a+$",
    "date",
    '"\n/\\',
]
VALUES = st.recursive(
    st.sampled_from(WORDS)
    | st.integers(-2, 5)
    | st.booleans()
    | st.none()
    | st.just(1e300)
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), VALUES, max_size=3), st.booleans())
def test_any_schema_gets_an_answer_or_a_400(plain, schema, as_tool):
    tools = {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}
    status, answer = plain.fetch(
        CHAT, REQUEST | {"max_tokens": 6} | (tools if as_tool else following(schema))
    )
    assert status in (200, 400), answer
    assert strict_json(answer).keys() & {"choices", "error"}
