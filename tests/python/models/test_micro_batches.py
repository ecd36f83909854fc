"""Overlapping compute with the MoE dispatch and combine must not change the output."""

from functools import cache

import pytest

from drafting import write_speculator
from parity import TOP, Answer, Oracle, assert_same_tokens, random_prompts
from serving import serve
from shunter import LLM
from shunter.bench import driver
from v4_drafting import write_v4_speculator

LENGTHS = (1, 7, 62, 20, 3, 9, 30)
TWO_NODES = {"data_parallel_size": 2, "ranks_per_node": 1, "transport": "local"}
MICRO_BATCHES = {"enable_dbo": True, "dbo_decode_token_threshold": 2}
CASES = {
    "mla": ("deepseek_v3", 0, TWO_NODES | MICRO_BATCHES),
    "mla-drafts-2x2": (
        "deepseek_v3",
        2,
        TWO_NODES | MICRO_BATCHES | {"tensor_parallel_size": 2, "ranks_per_node": 2},
    ),
    "gdn-slow-link": ("qwen3_5_moe", 0, TWO_NODES | MICRO_BATCHES | {"link_delay_seconds": 1e-3}),
    "gdn-drafts": ("qwen3_5_moe", 3, TWO_NODES | MICRO_BATCHES),
    "hyper-connections-drafts": ("deepseek_v4", 2, TWO_NODES | MICRO_BATCHES),
    "one-node": ("qwen3_moe", 0, MICRO_BATCHES | {"data_parallel_size": 3}),
    "shared-experts-not-overlapped": (
        "deepseek_v3",
        0,
        TWO_NODES | {"enable_dbo": False, "overlap_shared_experts": False},
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return write_v4_speculator(folder) if family == "deepseek_v4" else write_speculator(folder, family)

    return write


@pytest.fixture(scope="module")
def on_one_rank(model):
    return cache(lambda family: answers_of(model(family).engine(0)))


def answers_of(engine):
    """The requests end at different steps, so batch sizes are odd and even, and one DP rank ends up idle."""
    prompts = random_prompts(engine, LENGTHS)
    requests = [
        driver.request(prompt, max_tokens=6 + 2 * index, seed=index, top_logprobs=TOP)
        for index, prompt in enumerate(prompts)
    ]
    return [Answer(*pair) for pair in zip(prompts, driver.complete(engine, requests), strict=True)]


@pytest.mark.parametrize("case", CASES)
def test_the_tokens_match_a_single_rank(model, on_one_rank, case):
    family, drafts, options = CASES[case]
    engine = model(family).engine(drafts, **options)
    assert engine.info().dbo_decode_token_threshold == options.get("dbo_decode_token_threshold", 0)
    assert_same_tokens(answers_of(engine), on_one_rank(family))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_is_as_close_as_transformers(model, case):
    family, drafts, options = CASES[case]
    answers = answers_of(model(family).engine(drafts, "cuda", **options))
    Oracle(model(family).folder, "cuda").assert_close(answers, case)


@pytest.mark.parametrize(
    ("options", "threshold"),
    [
        (TWO_NODES, 16),
        (TWO_NODES | {"enable_dbo": False}, 0),
        ({"data_parallel_size": 2}, 0),
        ({"enable_dbo": True}, 0),
    ],
)
def test_micro_batches_need_dp_and_are_on_by_default_only_across_nodes(random_model, options, threshold):
    with LLM(random_model, device="cpu", dbo_decode_token_threshold=16, **options) as llm:
        assert llm.info().dbo_decode_token_threshold == threshold


def test_the_server_takes_the_flags(random_model, random_server):
    flags = ["--dtype", "float32", "-dp", 2, "--enable-dbo", "--dbo-decode-token-threshold", 2]
    fields = {"n": 6, "seed": 1, "max_tokens": 8}
    with serve(random_model, *flags) as server:
        assert "two micro-batches from 2 tokens" in server.log()
        assert server.complete("Signal", **fields) == random_server.complete("Signal", **fields)
