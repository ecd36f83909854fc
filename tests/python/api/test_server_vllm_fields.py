"""vLLM's own request fields, on a server and through a router."""

import pytest

from checkpoints import END_TOKEN
from reciter import CUE, RECITAL, RECITAL_TOKENS
from serving import CHAT, COMPLETIONS, deploy
from shunter.api.completions.request import CompletionRequest
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.server.preparation.input_processor import process_input

HELLO = [{"role": "user", "content": "Hello"}]


def tokens_of(server, text):
    return server.post("/tokenize", {"prompt": text})["tokens"]


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_min_tokens_holds_back_the_end_token(reciter, ignore_eos):
    def made(min_tokens):
        fields = {"max_tokens": RECITAL_TOKENS, "temperature": 0, "ignore_eos": ignore_eos}
        return reciter.complete(CUE, min_tokens=min_tokens, **fields)["token_ids"]

    assert made(RECITAL_TOKENS - 1)[-1] == END_TOKEN
    assert END_TOKEN not in made(RECITAL_TOKENS)


@pytest.mark.parametrize(("min_tokens", "text"), [(2, "H"), (3, RECITAL)])
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(reciter, min_tokens, text):
    assert reciter.complete(CUE, stop="i ", min_tokens=min_tokens, max_tokens=99)["text"] == text


def test_a_bad_word_loses_its_last_token_only_if_the_output_has_the_rest(reciter):
    def text(*words):
        return reciter.complete(CUE, bad_words=words, temperature=0, max_tokens=len(RECITAL.encode()))["text"]

    assert text("OK", "x\nH") == RECITAL
    assert text("END").startswith(RECITAL[: RECITAL.index("D")])
    assert "END" not in text("END")


def test_only_allowed_tokens_come_and_logprobs_stay_the_model_s(reciter):
    allowed = tokens_of(reciter, "xyz")
    choice = reciter.complete(CUE, allowed_token_ids=allowed, logprobs=1, seed=0)
    assert set(choice["token_ids"]) <= set(allowed)
    assert choice["logprobs"]["top_logprobs"][0]["H"] > choice["logprobs"]["token_logprobs"][0]


def test_bans_go_with_a_schema(reciter):
    schema = {"json": {"enum": ["yes", "no"]}}
    for banned, answer in [("yes", '"no"'), ("no", '"yes"')]:
        # The schema is complete before min_tokens, so only the end token can follow.
        choice = reciter.complete(CUE, structured_outputs=schema, bad_words=[f'"{banned[0]}'], min_tokens=16)
        assert (choice["text"].strip(), choice["finish_reason"]) == (answer, "stop")


def test_a_request_that_bans_every_token_gets_a_400(reciter):
    def refusal(**fields):
        status, error = reciter.refusal(COMPLETIONS, {"prompt": CUE} | fields)
        assert status == 400
        return error["message"]

    x, y = tokens_of(reciter, "xy")
    assert "no token is left" in refusal(allowed_token_ids=[x], bad_words=["xx"])
    # Even a stream gets the status if the first token is impossible.
    guided = {"structured_outputs": {"choice": ["y", "z"]}}
    for bans in (
        {"allowed_token_ids": [x]},
        {"bad_words": ["y", "z"]},
        {"allowed_token_ids": [x, y], "bad_words": ["y"]},
    ):
        assert "no token to start" in refusal(**guided, **bans, stream=True)
    assert reciter.complete(CUE, **guided, bad_words=["x", "y"])["text"] == "z"
    assert reciter.complete(CUE, **guided, allowed_token_ids=[x, y, END_TOKEN])["text"] == "y"


def test_prompt_logprobs_are_those_of_echo(random_server):
    echoed = random_server.complete("Signal box", echo=True, logprobs=20, max_tokens=0)["logprobs"]
    body = {"prompt": "Signal box", "prompt_logprobs": 3, "logprobs": 1, "n": 2, "return_token_ids": True}
    first, second = random_server.post(COMPLETIONS, body)["choices"]
    assert first["prompt_logprobs"] == second["prompt_logprobs"]
    assert max(map(len, first["logprobs"]["top_logprobs"])) <= 2
    assert first["prompt_logprobs"][0] is None
    assert len(first["prompt_logprobs"]) == len("Signal box")
    for place, token in list(enumerate(first["prompt_token_ids"]))[1:]:
        entries, likeliest = first["prompt_logprobs"][place], echoed["top_logprobs"][place].values()
        own = entries[str(token)]
        assert own["logprob"] == pytest.approx(echoed["token_logprobs"][place], abs=1e-4)
        assert own["decoded_token"] == "Signal box"[place]
        assert min(own["rank"], 21) == 1 + sum(other > own["logprob"] + 1e-5 for other in likeliest)
        assert {entry["rank"] for entry in entries.values()} == {1, 2, 3, own["rank"]}


def test_a_chat_has_prompt_logprobs_at_the_top(random_server):
    reply = random_server.post(CHAT, {"messages": HELLO, "prompt_logprobs": 0, "max_tokens": 1})
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert set(map(len, reply["prompt_logprobs"][1:])) == {1}


def test_a_prompt_is_truncated_from_the_left_unless_told_otherwise(reciter):
    def kept(prompt, **fields):
        return reciter.complete(prompt, max_tokens=4, **fields)["prompt_token_ids"]

    ids = tokens_of(reciter, "abcdef")
    assert kept("abcdef", truncate_prompt_tokens=2) == kept(ids, truncate_prompt_tokens=2) == ids[-2:]
    assert kept("abcdef", truncate_prompt_tokens=2, truncation_side="right") == ids[:2]
    assert kept("abcdef", truncate_prompt_tokens=99) == ids
    assert kept("abcdef" * 100_000, truncate_prompt_tokens=-1) == ids * 170
    assert reciter.complete("abcdef", truncate_prompt_tokens=2, echo=True, max_tokens=0)["text"] == "ef"
    chat = {"messages": [{"role": "user", "content": "a" * 5000}], "truncate_prompt_tokens": 9}
    reply = reciter.post(CHAT, chat)
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]) == (9, RECITAL)


def test_whole_numbers_may_be_written_as_data_frames_write_them(reciter):
    assert reciter.complete(CUE, max_tokens=2.0, top_k="1")["text"] == "Hi"
    assert reciter.complete(["12"], max_tokens=1)["prompt_token_ids"] == tokens_of(reciter, "12")


def test_a_priority_reaches_the_engine_with_every_choice(reciter_model):
    request = CompletionRequest.parse(b'{"prompt": ["a", "b"], "n": 2, "priority": -3}').to_request()
    choices = process_input(request, Model(str(reciter_model), EngineOptions(device="cpu")), tenant="")
    assert [choice.request.priority for choice in choices] == [-3] * 4


def test_the_final_message_is_continued(reciter):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], "continue_final_message": True}
    reply = reciter.post(CHAT, body)
    assert "Hi" + reply["choices"][0]["message"]["content"] == RECITAL
    assert reciter.post("/tokenize", body)["count"] == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"min_tokens": 17, "max_tokens": 16}, "min_tokens must be from 0 to 16"),
        ({"min_tokens": 1024}, "min_tokens must be from 0 to"),
        ({"allowed_token_ids": []}, "allowed_token_ids must be from 1 to 1024"),
        ({"allowed_token_ids": [277]}, "allowed_token_ids must be from 0 to 276"),
        ({"allowed_token_ids": [END_TOKEN], "min_tokens": 1}, "every token of allowed_token_ids"),
        ({"bad_words": [" "]}, "blank"),
        ({"bad_words": [f"{number:0200}" for number in range(11)]}, "tokens in bad_words"),
        ({"prompt_logprobs": -1}, "prompt_logprobs must be from 0 to 20"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs cannot go with stream"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 1024}, "truncate_prompt_tokens"),
        ({"priority": 2**31}, "priority"),
        ({"reasoning_effort": "much"}, "reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot go with"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "has regex and choice"),
        ({"structured_outputs": {"choice": []}}, "at least one"),
        ({"structured_outputs": {"json": "{"}}, "no JSON schema"),
        (
            {"structured_outputs": {"json": {}, "whitespace_pattern": ""}},
            "whitespace_pattern is not supported",
        ),
        (
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "cannot go with",
        ),
        ({"thinking_token_budget": -2}, "thinking_token_budget must be"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids is not supported"),
        ({"repetition_detection": {"min_count": 2}}, "repetition_detection is not supported"),
    ],
)
def test_a_bad_field_is_refused_by_name(reciter, fields, cause):
    status, error = reciter.refusal(CHAT, {"messages": HELLO} | fields)
    assert (status, cause in error["message"]) == (400, True), error


def test_a_router_and_two_front_processes_give_the_same_answers(random_model, random_server):
    fields = {
        "seed": 1,
        "max_tokens": 30,
        "min_tokens": 20,
        "allowed_token_ids": [END_TOKEN, *tokens_of(random_server, "abc")],
        "bad_words": ["ab", "cca"],
        "logit_bias": {END_TOKEN: 100},
    }
    expected = random_server.complete("Signal " * 20, prompt_logprobs=2, **fields)
    assert len(expected["token_ids"]) == 21
    flags = ["--dtype", "float32"]
    with deploy(random_model, flags, [*flags, "--api-server-count", 2]) as deployment:
        assert deployment.router.complete("Signal " * 20, **fields)["token_ids"] == expected["token_ids"]
        scores = deployment.router.complete("Signal " * 20, prompt_logprobs=2, **fields)["prompt_logprobs"]
        stuck = {"prompt": "Signal", "allowed_token_ids": tokens_of(random_server, "a"), "bad_words": ["aa"]}
        assert deployment.router.refusal(COMPLETIONS, stuck)[0] == 400
    for ours, theirs in zip(scores[1:], expected["prompt_logprobs"][1:], strict=True):
        assert {token: one["rank"] for token, one in ours.items()} == {
            token: one["rank"] for token, one in theirs.items()
        }
