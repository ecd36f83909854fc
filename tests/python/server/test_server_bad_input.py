"""A bad request gets a 4xx that names the cause, and the server carries on."""

import gzip
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving import CHAT, COMPLETIONS, strict_json
from shunter.api.chat.request import ChatRequest
from shunter.api.completions.request import CompletionRequest
from shunter.generation.sampling import MAX_STOP_TOKENS
from shunter.http.body_budget import LEAST_BODY_LIMIT

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {COMPLETIONS: {"prompt": "\n"}, CHAT: {"messages": HELLO}}

BAD_ON_BOTH_ROUTES = [
    ({"n": 0}, "n must be from 1 to 128, but is 0"),
    ({"n": 10**30}, "n must be from 1 to 128"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"max_tokens": 2**40}, "max_tokens"),
    ({"max_tokens": 1024}, "maximum context length is 1024"),
    ({"max_completion_tokens": -1}, "max_completion_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": 1e300}, "temperature"),
    ({"temperature": "warm"}, "temperature"),
    ({"temperature": float("nan")}, "malformed"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"seed": 2**64}, "seed"),
    ({"stop": ""}, "length of a stop string"),
    ({"stop": "x" * 257}, "256"),
    ({"stop": ["x"] * 33}, "32"),
    ({"stop": "\ud800"}, "malformed"),
    ({"stop_token_ids": [277]}, "stop_token_ids must be from 0 to 276, but is 277"),
    ({"stop_token_ids": [1] * 257}, "stop_token_ids must be from 0 to 256, but is 257"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"one": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias[1]"),
    ({"logit_bias": dict.fromkeys(range(1025), 0)}, "1024"),
    ({"stream": "yes"}, "stream"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos cannot go with a schema"),
    ({"suffix": "."}, "suffix is not supported"),
    ({"best_of": 2}, "best_of is not supported"),
    ({"return_tokens_as_token_ids": True}, "return_tokens_as_token_ids is not supported"),
]
BAD_COMPLETIONS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": ["a", []]}, "empty"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [1, "a"]}, "mixes"),
    ({"prompt": ["a", 1]}, "mixes"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": [[[1]]]}, "prompt"),
    ({"prompt": [1, -1]}, "from 0 to 276, but is -1"),
    ({"prompt": [2**63]}, "from 0 to 276"),
    ({"prompt": "a\udc00b"}, "malformed"),
    ({"prompt": [1] * 1024, "max_tokens": None}, "1024 tokens"),
    ({"prompt": "a" * 1009}, "1009 in the messages, 16 in the completion"),
    ({"prompt": "a " * 4_000_000}, "you requested at least"),
    ({"prompt": ["a"] * 9, "n": 128}, "limit of 1024 choices"),
    ({"logprobs": 21}, "logprobs"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": "Hello"}, "messages"),
    ({"messages": HELLO * 10_001}, "10000"),
    ({"messages": [{"content": "Hello"}]}, "role"),
    ({"messages": [{"role": "guard" * 1000, "content": "Hello"}]}, "guard"),
    ({"messages": [{"role": "user", "content": 3}]}, "content"),
    ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "no text"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url' is not supported"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "tool_calls"),
    ({"tools": [{"function": {"name": "f"}}]}, "--tool-call-parser"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [(COMPLETIONS, *case) for case in BAD_ON_BOTH_ROUTES + BAD_COMPLETIONS]
    + [(CHAT, *case) for case in BAD_ON_BOTH_ROUTES + BAD_CHATS],
)
def test_a_bad_field_gets_a_400_before_any_stream_begins(reciter, path, fields, cause):
    status, error = reciter.refusal(path, BODIES[path] | {"stream": True} | fields)
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]
    assert len(error["message"]) < 600


MALFORMED = {
    "empty": b"",
    "cut short": b'{"prompt": "a',
    "not an object": b"[]",
    "no fields": b"{}",
    "trailing text": b'{"prompt": "a"} x',
    "not UTF-8": b'{"prompt": "\xff"}',
    "infinite": b'{"prompt": "a", "top_p": 1e999}',
    "5,000 digits": b'{"prompt": [%b]}' % (b"9" * 5000),
    "deep in an ignored field": b'{"prompt": "a", "x": %b}' % (b"[" * 100_000),
    "deep in a refused field": b'{"prompt": "a", "documents": %b}' % (b'{"a":' * 100_000),
}


@pytest.mark.parametrize("body", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_body_gets_a_400(reciter, body):
    assert reciter.refusal(COMPLETIONS, body)[0] == 400


def test_wrong_routes_methods_and_models(reciter):
    assert reciter.refusal("/v1/embeddings", {})[0] == 404
    assert reciter.refusal("/%ff%00%0a")[0] == 404
    assert reciter.refusal("/v1/models/other")[0] == 404
    assert reciter.refusal(COMPLETIONS)[0] == 405
    assert reciter.refusal("/health", method="DELETE")[0] == 405
    status, error = reciter.refusal(COMPLETIONS, {"prompt": "a", "model": "other"})
    assert (status, error["code"]) == (404, "model_not_found")
    assert "'other'" in error["message"]
    assert "'m'" in error["message"]


def test_a_body_declared_too_large_is_refused_before_it_is_sent(reciter):
    status, error = reciter.refusal(COMPLETIONS, b"", {"Content-Length": str(LEAST_BODY_LIMIT + 1)})
    assert status == 413
    assert str(LEAST_BODY_LIMIT) in error["message"]


def test_the_body_limit_holds_for_chunked_and_compressed_bodies(reciter):
    assert reciter.refusal(COMPLETIONS, iter([b" " * LEAST_BODY_LIMIT, b"{}"]))[0] == 413
    compressed = gzip.compress(b" " * 2 * LEAST_BODY_LIMIT)
    assert reciter.refusal(COMPLETIONS, compressed, {"Content-Encoding": "gzip"})[0] == 413


def test_invalid_http_gets_a_400_and_stays_out_of_the_log(reciter):
    assert reciter.refusal(COMPLETIONS, b"plain", {"Content-Encoding": "gzip"})[0] == 400
    assert reciter.fetch(COMPLETIONS, b"", {"Content-Length": "some"})[0] == 400
    assert reciter.fetch("/health")[0] == 200
    assert "Traceback" not in reciter.log()


def test_a_client_that_leaves_halfway_through_its_body_harms_nobody(reciter):
    with closing(reciter.begin(COMPLETIONS, b'{"prompt', {"Content-Length": "100"})):
        assert reciter.complete("\n", max_tokens=2)["text"] == "Hi"
    assert reciter.complete("\n", max_tokens=2)["text"] == "Hi"


@pytest.mark.parametrize("path", BODIES)
def test_neutral_null_and_unknown_fields_and_a_byte_order_mark_are_accepted(reciter, path):
    neutral = {
        "tools": [],
        "tool_choice": "none",
        "echo": False,
        "best_of": 1,
        "response_format": {"type": "text"},
    }
    nulls = dict.fromkeys(["n", "stop", "temperature", "logprobs", "stream", "seed", "suffix", "logit_bias"])
    body = BODIES[path] | neutral | nulls | {"user": "x", "metadata": {"a": [1]}, "max_tokens": 2}
    assert reciter.post(path, json.dumps(body).encode("utf-8-sig"))["usage"]["completion_tokens"] == 2


def test_the_most_stop_tokens_leave_room_for_the_end_tokens(reciter):
    assert reciter.complete("\n", stop_token_ids=list(range(MAX_STOP_TOKENS)))["finish_reason"] == "stop"


def test_a_prompt_that_just_fits_is_served(reciter):
    assert reciter.complete("a" * 1022 + "\n", max_tokens=None)["text"] == "H"


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 8) | st.floats(0, 1) | st.integers() | st.floats() | TEXT
)
KEYS = (
    st.sampled_from(["role", "content", "type", "text", "include_usage", "function", "name", "5", "-5"])
    | TEXT
)
VALUES = SCALARS | st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5
)
FIELDS = sorted({*CompletionRequest.__struct_fields__, *ChatRequest.__struct_fields__, "best_of"})


@settings(max_examples=500)
@given(st.sampled_from(list(BODIES)), st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3))
def test_any_values_get_an_answer_or_a_4xx(reciter, path, fields):
    status, answer = reciter.fetch(path, BODIES[path] | {"max_tokens": 2} | fields)
    if status != 200:
        assert status in (400, 404), answer
        assert strict_json(answer)["error"]["message"]
    elif fields.get("stream"):
        assert answer.endswith(b"data: [DONE]\n\n")
    else:
        assert strict_json(answer)["choices"][0]["finish_reason"] in ("stop", "length")
