"""`speculative_config`, and answers that end inside a draft, from a reciter whose drafts are all right."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from checkpoints import END_TOKEN, TOKENIZER_SIZE
from reciter import CUE, TEXTLESS_TOKEN, write_reciter
from serving import COMPLETIONS, serve
from shunter import LLM, InvalidInput, SamplingParams

DRAFTS = 3
THINK_END = TOKENIZER_SIZE  # One token, as in Qwen's vocabulary.
LEAD = "abcd"  # A prompt is one of these, so that what follows falls at every place of a step.
RECITAL = f"{LEAD}efgh<END>ij</think>klmnop"
# The request's fields, the text from the end of LEAD on, the tokens that make it, and the stop reason.
ENDINGS = {
    "end-token": ({}, "efgh<END>ij</think>klmnop", 20, None),
    "stop-string": ({"stop": "<END>"}, "efgh", 9, "<END>"),
    "think-as-text": ({"stop": "</think>"}, "efgh<END>ij", 12, "</think>"),
    "think-as-token": ({"stop_token_ids": [THINK_END]}, "efgh<END>ij", 12, THINK_END),
}

every_ending = pytest.mark.parametrize("ending", ENDINGS)
every_offset = pytest.mark.parametrize("offset", range(DRAFTS + 1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("thinker"), RECITAL, ["</think>"])


@pytest.fixture(scope="module")
def speculation(prompter_model):
    return {"method": "mtp", "num_speculative_tokens": DRAFTS, "model": str(prompter_model)}


@pytest.fixture(scope="module")
def server(model, speculation):
    flags = ["--speculative-config", json.dumps(speculation), "--kv-cache-dtype", "fp8"]
    with serve(model, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def llm(model, speculation):
    with LLM(model, device="cpu", speculative_config=speculation) as loaded:
        yield loaded


def expectation(ending, offset):
    fields, text, tokens, reason = ENDINGS[ending]
    lead = LEAD[offset + 1 :]
    return fields | {"max_tokens": 100}, lead + text, len(lead) + tokens, reason


@every_ending
@every_offset
def test_the_server_drops_and_does_not_count_what_follows_a_stop_inside_a_draft(server, ending, offset):
    fields, text, tokens, reason = expectation(ending, offset)
    body = fields | {"prompt": LEAD[offset], "return_token_ids": True}
    generated = server.metric("generation_tokens_total")
    answer = server.post(COMPLETIONS, body)
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", reason)
    assert len(choice["token_ids"]) == answer["usage"]["completion_tokens"] == tokens

    *chunks, last = server.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert last["usage"]["completion_tokens"] == tokens
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") == generated + 2 * tokens


@every_ending
@every_offset
def test_llm_drops_what_follows_a_stop_inside_a_draft(llm, ending, offset):
    fields, text, tokens, reason = expectation(ending, offset)
    (output,) = llm.generate(LEAD[offset], SamplingParams(**fields))[0].outputs
    assert (output.text, len(output.token_ids), output.stop_reason) == (text, tokens, reason)
    stats = llm.stats()
    assert stats.accepted_by_position[0] == stats.drafts > 0


@every_offset
def test_max_tokens_cuts_a_draft_at_any_place(server, offset):
    choice = server.complete(CUE, max_tokens=6 + offset)
    assert (choice["text"], choice["finish_reason"]) == (RECITAL[: 6 + offset], "length")


def test_metrics_count_drafts_up_to_the_end_token(server):
    def read():
        server.wait_until_idle()
        families = text_string_to_metric_families(server.fetch("/metrics")[1].decode())
        return {
            line.name.removeprefix("shunter:spec_decode_num_") + line.labels.get("position", ""): line.value
            for family in families
            for line in family.samples
            if "spec_decode" in line.name
        }

    before = read()
    # The prompt's step makes "l", and the next "mnop". The last ends with the second of its drafts.
    assert server.complete("k")["token_ids"][5:] == [TEXTLESS_TOKEN, END_TOKEN]
    assert {name: value - before[name] for name, value in read().items()} == {
        "drafts_total": 2,
        "draft_tokens_total": 6,
        "accepted_tokens_total": 5,
        "accepted_tokens_per_pos_total0": 2,
        "accepted_tokens_per_pos_total1": 2,
        "accepted_tokens_per_pos_total2": 1,
    }


def test_the_flags_reach_the_engine(server):
    assert " in fp8" in server.log()
    assert f"Drafts for each sequence and step: {DRAFTS}" in server.log()


def test_json_text_serves_for_a_dict_and_one_draft_is_the_default(model, prompter_model):
    text = json.dumps({"method": "mtp", "model": str(prompter_model)})
    with LLM(model, device="cpu", speculative_config=text) as llm:
        assert llm.info().num_speculative_tokens == 1


def test_forced_acceptance_comes_with_a_warning(model, speculation, caplog):
    with LLM(model, device="cpu", speculative_config=speculation | {"synthetic_acceptance_rate": 0}) as llm:
        llm.generate(CUE)
        assert llm.stats().accepted_by_position == [0] * DRAFTS
    assert "answers will be wrong" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "truncated"),
        ("[]", "Expected `object`, got `array`"),
        (3, "Expected `object`, got `int`"),
        ({}, "missing required field `method`"),
        ({"method": "eagle"}, 'method is "eagle", but must be "mtp"'),
        ({"method": "mtp", "num_speculative_tokens": 0}, ">= 1.*num_speculative_tokens"),
        ({"method": "mtp", "num_speculative_tokens": 8}, "<= 7.*num_speculative_tokens"),
        ({"method": "mtp", "num_speculative_tokens": "2"}, "got `str`.*num_speculative_tokens"),
        ({"method": "mtp", "synthetic_acceptance_rate": float("nan")}, "synthetic_acceptance_rate"),
        ({"method": "mtp", "prompt_lookup_max": 4}, "takes no prompt_lookup_max"),
        ({"method": "mtp", "lookup": 4}, "unknown field `lookup`"),
        ({"method": "ngram", "model": "a/b"}, "takes no model"),
        ({"method": "ngram", "prompt_lookup_min": 0}, ">= 1.*prompt_lookup_min"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above prompt_lookup_max 3"),
        ({"method": "mtp", "model": ""}, "draft model's name is empty"),
        ({"method": "mtp", "model": "/no/such/draft"}, "neither a folder nor a hub name"),
    ],
)
def test_a_bad_speculative_config_names_its_cause(model, config, cause):
    with pytest.raises(InvalidInput, match=cause):
        LLM(model, device="cpu", speculative_config=config)


def test_a_draft_folder_without_weights_is_refused(model, tmp_path):
    with pytest.raises(InvalidInput, match="has no safetensors files"):
        LLM(model, device="cpu", speculative_config={"method": "mtp", "model": str(tmp_path)})
