"""Each request field reaches the engine, and the answers have OpenAI's shape."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from checkpoints import write_json
from reference import load_reference
from serving import CHAT, COMPLETIONS, serve

PROMPT = "The goods train waits"
HELLO = [{"role": "user", "content": "Hello"}]


def sample(server, prompt=PROMPT, **fields):
    return server.complete(prompt, **{"max_tokens": 24, "ignore_eos": True} | fields)["token_ids"]


def test_a_seed_repeats_and_each_choice_gets_its_own(random_server):
    def choices(**fields):
        body = {"prompt": PROMPT, "n": 4, "return_token_ids": True, "ignore_eos": True} | fields
        return [tuple(choice["token_ids"]) for choice in random_server.post(COMPLETIONS, body)["choices"]]

    assert choices(seed=0) == choices(seed=0)
    assert choices(seed=0)[:1] == choices(seed=0, n=1)
    assert len({*choices(seed=0), *choices(seed=1), *choices(seed=-1), *choices(), *choices()}) == 20


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}])
def test_the_narrowest_filters_are_greedy(random_server, narrow):
    assert sample(random_server, seed=1, **narrow) == sample(random_server, temperature=0)
    assert sample(random_server, seed=1) != sample(random_server, temperature=0)


def test_logit_bias_forces_and_forbids(random_server):
    assert sample(random_server, logit_bias={"7": 100}) == [7] * 24
    favourite = sample(random_server, temperature=0)[0]
    assert favourite not in sample(random_server, temperature=0, logit_bias={favourite: -100})


@pytest.mark.parametrize("penalty", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_penalties_reduce_repeats(random_server, penalty):
    def variety(**fields):
        return len(set(sample(random_server, temperature=0, max_tokens=150, **fields)))

    assert variety(**{penalty: 2}) > variety()


def test_logprobs_are_those_of_transformers_in_both_shapes(random_server, random_model):
    fields = {"max_tokens": 8, "seed": 3, "ignore_eos": True, "return_token_ids": True}
    chat = random_server.post(CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 20} | fields)[
        "choices"
    ][0]
    prompt, output = chat["prompt_token_ids"], chat["token_ids"]
    logits = load_reference(random_model)(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)
    completion = random_server.complete(prompt, logprobs=20, **fields)["logprobs"]

    for at, entry in enumerate(chat["logprobs"]["content"]):
        chosen = pytest.approx(expected[at, output[at]].item(), abs=1e-3)
        best = pytest.approx(expected[at].topk(20).values.tolist(), abs=1e-3)
        assert entry["logprob"] == chosen
        assert [top["logprob"] for top in entry["top_logprobs"]] == best
        assert completion["token_logprobs"][at] == chosen
        assert completion["top_logprobs"][at][completion["tokens"][at]] == chosen
        assert list(completion["top_logprobs"][at].values())[:20] == best


def test_logprobs_of_zero_reports_only_the_chosen_tokens(reciter):
    logprobs = reciter.complete("\n", max_tokens=6, logprobs=0)["logprobs"]
    assert logprobs["tokens"] == ["H", "i", " ", "bytes:\\xc3", "bytes:\\xa9", "bytes:\\xe2"]
    assert [list(top) for top in logprobs["top_logprobs"]] == [[token] for token in logprobs["tokens"]]
    assert logprobs["text_offset"] == [0, 1, 2, 3, 3, 4]
    assert reciter.complete("\n")["logprobs"] is None


@pytest.mark.parametrize("prompts", [["abc", "de"], [[1, 2, 3], [4, 5]]])
def test_a_list_of_prompts_gives_n_choices_for_each_in_turn(random_server, prompts):
    body = {"prompt": prompts, "n": 2, "temperature": 0, "max_tokens": 24, "ignore_eos": True}
    answer = random_server.post(COMPLETIONS, body | {"return_token_ids": True})
    alone = [sample(random_server, prompt, temperature=0) for prompt in prompts for _ in range(2)]
    assert [(choice["index"], choice["token_ids"]) for choice in answer["choices"]] == list(enumerate(alone))
    assert [answer["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total")] == [5, 96, 101]


def test_a_stream_carries_what_the_buffered_answer_does(random_server):
    body = {"prompt": ["a", "b"], "n": 3, "seed": 5, "max_tokens": 60, "stop": "e", "return_token_ids": True}
    whole = random_server.post(COMPLETIONS, body)
    *chunks, last = random_server.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    for choice in whole["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
            choice["finish_reason"]
        ]


def test_max_completion_tokens_wins_over_max_tokens(random_server):
    body = {"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 4, "ignore_eos": True}
    assert random_server.post(CHAT, body)["usage"]["completion_tokens"] == 4


def test_usage_and_metrics_count_cached_tokens(random_server):
    body = {"prompt": list(range(250, 50, -1)), "max_tokens": 3, "ignore_eos": True}
    names = ["prompt_tokens_total", "prefix_cache_hits_total", "time_to_first_token_seconds_count"]
    names += ["generation_tokens_total", "inter_token_latency_seconds_count", "request_success_total"]
    random_server.wait_until_idle()
    before = [random_server.metric(name) for name in names]
    first, second = (
        random_server.post(COMPLETIONS, body)["usage"]["prompt_tokens_details"] for _ in range(2)
    )
    assert first["cached_tokens"] == 0
    assert 128 <= second["cached_tokens"] < 200
    growth = [400, second["cached_tokens"], 2, 6, 4, 2]
    random_server.wait_until(
        **{name: old + new for name, old, new in zip(names, before, growth, strict=True)}
    )


def test_a_histogram_counts_a_value_in_every_bucket_that_holds_it(reciter):
    def read():
        families = text_string_to_metric_families(reciter.fetch("/metrics")[1].decode())
        (family,) = [family for family in families if family.name == "shunter:request_generation_tokens"]
        return {line.labels.get("le", line.name.rpartition("_")[2]): line.value for line in family.samples}

    before = read()
    for length in (2, 3, 5):
        reciter.complete("\n", max_tokens=length)
    after = read()
    growth = [after[key] - before[key] for key in ("1.0", "2.0", "5.0", "+Inf", "count", "sum")]
    assert growth == [0, 1, 3, 3, 3, 10]


def test_generation_config_gives_defaults_that_a_request_overrides(random_server, random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "model")
    write_json(folder / "generation_config.json", {"top_k": 1, "max_new_tokens": 5})
    with serve(folder, "--dtype", "float32") as server:
        assert sample(server, max_tokens=None) == sample(random_server, temperature=0, max_tokens=5)
        assert sample(server, seed=2, top_k=-1) == sample(random_server, seed=2)


def test_more_requests_than_the_kv_cache_holds_give_the_same_output(random_server, random_model):
    def run(server, index):
        return sample(server, [index + 1] * 20, seed=index, max_tokens=200)

    # 512 tokens of 2 layers x keys and values x 128 channels x 4 bytes. The requests need 2,640.
    small = ["--dtype", "float32", "--kv-cache-memory-bytes", 512 * 2 * 2 * 128 * 4, "--max-model-len", 256]
    with serve(random_model, *small) as server, ThreadPoolExecutor(12) as pool:
        crowded = list(pool.map(run, [server] * 12, range(12)))
        # One request's choices enter the queue together, however slowly the threads above started.
        server.post(COMPLETIONS, {"prompt": [1], "n": 6, "max_tokens": 200, "ignore_eos": True})
        assert server.metric("num_preemptions_total") > 0
        server.wait_until_idle()
    assert crowded == [run(random_server, index) for index in range(12)]


def test_a_config_alone_serves_token_ids(random_model, tmp_path):
    shutil.copy(random_model / "config.json", tmp_path)
    with serve(tmp_path, "--load-format", "dummy", name=None) as server:
        choice = server.complete([1, 2, 3], model=str(tmp_path), logprobs=1, ignore_eos=True)
        assert (choice["text"], len(choice["token_ids"])) == ("", 16)
        assert "tokenizer.json" in server.refusal(COMPLETIONS, {"prompt": "text"})[1]["message"]
        assert "tokenizer.json" in server.refusal(COMPLETIONS, {"prompt": [1], "stop": "x"})[1]["message"]
        assert "no chat template" in server.refusal(CHAT, {"messages": HELLO})[1]["message"]
