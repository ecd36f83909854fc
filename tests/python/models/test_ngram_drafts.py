"""Drafts from a request's own text must change no token, and must be left out where they do not pay."""

from functools import cache, partial

import pytest

from checkpoints import write_checkpoint
from deepseek_v4 import write_v4
from drafting import is_accepted, is_rejected
from parity import TOP, Answer, Oracle, assert_exact, assert_same_tokens, random_prompts
from reference import load_reference
from schedules import SCHEDULES
from shunter.bench import driver

FAMILIES = ["qwen3_moe", "deepseek_v3", "qwen3_5_moe", "glm_moe_dsa", "deepseek_v4"]
NGRAMS = {"num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 8}
ALWAYS = NGRAMS | {"enable_adaptive_verification": False}
LAYOUTS = {"1x1": {}, "2x2": {"tensor_parallel_size": 2, "data_parallel_size": 2}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return write_v4(folder) if family == "deepseek_v4" else write_checkpoint(folder, family)

    return cache(write)


def load(folder, device="cpu", **options):
    settings = {"max_num_seqs": 8, "kv_cache_memory_bytes": 64 << 20} | options
    return driver.load(folder, device=device, dtype="float32" if device == "cpu" else "bfloat16", **settings)


def repetitive_answers(engine):
    """The biases leave the requests one token, two or three, and any."""
    prompts = random_prompts(engine, (1, 50, 58, 7))
    requests = [
        driver.request(
            prompt,
            max_tokens=32,
            seed=count,
            top_logprobs=TOP,
            frequency_penalty=0.1,
            logit_bias=dict.fromkeys(range(count), 50.0),
        )
        for prompt, count in zip(prompts, (1, 2, 3, 0), strict=True)
    ]
    return [Answer(*pair) for pair in zip(prompts, driver.complete(engine, requests), strict=True)]


def assert_some_accepted_and_some_rejected(answers):
    outputs = [output for answer in answers for output in answer.outputs]
    assert any(map(is_accepted, outputs))
    assert any(map(is_rejected, outputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_change_no_token(folder, family):
    plain = repetitive_answers(load(folder(family)))
    for options in (ALWAYS, NGRAMS | LAYOUTS["2x2"]):
        answers = repetitive_answers(load(folder(family), **options))
        assert_same_tokens(answers, plain)
        assert_some_accepted_and_some_rejected(answers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [ALWAYS, NGRAMS, ALWAYS | LAYOUTS["2x2"]], ids=["always", "adaptive", "2x2"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_on_a_gpu_are_as_close_as_transformers(folder, family, options):
    answers = repetitive_answers(load(folder(family), "cuda", **options))
    assert_some_accepted_and_some_rejected(answers)
    Oracle(folder(family), "cuda").assert_close(answers, f"{family} with n-gram drafts")


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_drafts_are_exact_under_any_schedule(folder, schedule):
    model = folder("qwen3_5_moe")
    options = ALWAYS | {"prompt_lookup_min": 1}
    assert_exact(schedule(partial(load, model, **options)), load_reference(model))


def test_rows_without_a_draft_reach_no_expert(folder):
    touched = []
    for options in ({}, ALWAYS | {"prompt_lookup_min": 8}):
        engine = load(folder("qwen3_moe"), **options)
        driver.complete(engine, [driver.request([5, 6, 7], max_tokens=20, seed=0)])
        touched.append(engine.stats().experts_touched)
    assert touched[0] == touched[1] > 0


def test_drafts_that_are_mostly_wrong_are_left_out_until_the_text_repeats(folder):
    def drafts_checked(engine, tokens):
        before = engine.stats().drafts
        bias = dict.fromkeys(range(tokens), 50.0)
        driver.complete(engine, [driver.request([5], max_tokens=100, seed=0, temperature=2, logit_bias=bias)])
        return engine.stats().drafts - before

    always, adaptive = (
        load(folder("qwen3_moe"), **options | {"prompt_lookup_min": 1}) for options in (ALWAYS, NGRAMS)
    )
    assert drafts_checked(adaptive, 30) < drafts_checked(always, 30) / 3
    assert 18 <= drafts_checked(adaptive, 1) <= 20
