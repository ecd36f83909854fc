"""Tests the engine's token masks for guided decoding, and its prompt log-probabilities."""

from functools import cache

import pytest
import torch

from drafting import write_speculator
from parity import FLOAT32_TOLERANCE, PERCENTILE_LIMIT, random_prompts
from reference import load_reference
from shunter import InvalidInput, _core
from shunter.bench import driver

FAMILIES = ["deepseek_v3", "qwen3_5_moe"]
SMALL_STEPS = {"max_num_batched_tokens": 37, "max_num_seqs": 4}
RANKS = {"tensor_parallel_size": 2, "data_parallel_size": 2}
NEW_TOKENS = 30


@pytest.fixture(scope="module")
def speculator(tmp_path_factory):
    return cache(lambda family: write_speculator(tmp_path_factory.mktemp(family), family))


def sampling(**settings):
    params = _core.SamplingParams()
    for name, value in settings.items():
        setattr(params, name, value)
    return params


def may_follow(last, token):
    return (last + token) % 4 != 0


def masks_after(engine, tokens):
    size = engine.info().vocab_size
    sets = [sum(may_follow(last, token) << token for token in range(size)) for last in tokens]
    return b"".join(bits.to_bytes(-(-size // 32) * 4, "little") for bits in sets)


def guided_answers(engine):
    """Runs three requests with masks and a fourth without, and checks that only the three obey them."""
    prompts = random_prompts(engine, [50, 54, 1, 47])
    requests = [
        _core.Request(
            prompt,
            sampling(max_tokens=NEW_TOKENS, temperature=index % 2, seed=index),
            mask=masks_after(engine, prompt[-1:]) if index < 3 else b"",
        )
        for index, prompt in enumerate(prompts)
    ]
    texts = {number: prompt[-1:] for number, prompt in zip(engine.submit(requests), prompts, strict=True)}
    while any(len(text) <= NEW_TOKENS for text in texts.values()):
        for output in driver.next_outputs(engine):
            texts[output.request].append(output.token)
            if output.next_drafts is not None:
                engine.guide(output.request, masks_after(engine, [output.token, *output.next_drafts]))
    answers = list(texts.values())
    assert [all(map(may_follow, text, text[1:])) for text in answers] == [True, True, True, False]
    return answers


@pytest.mark.parametrize("family", FAMILIES)
def test_masks_hold_and_no_draft_schedule_or_layout_changes_a_token(speculator, family):
    model = speculator(family)
    plain = model.engine(0)
    expected = guided_answers(plain)
    drafting = model.engine(3)
    assert guided_answers(drafting) == expected
    assert drafting.stats().accepted_by_position[1] > 0
    assert guided_answers(model.engine(2, **SMALL_STEPS, **RANKS)) == expected

    page_bytes = (64 << 20) // drafting.stats().pages_total
    cramped = model.engine(3, kv_cache_memory_bytes=4 * page_bytes, max_model_len=128)
    assert guided_answers(cramped) == expected
    assert cramped.stats().preemptions > 0


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{}, RANKS])
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_masks_hold_on_a_gpu(speculator, family, drafts, layout):
    engine = speculator(family).engine(drafts, "cuda", **layout)
    guided_answers(engine)
    assert not drafts or engine.stats().accepted_by_position[0] > 0


def test_a_request_that_waits_for_its_mask_blocks_no_other(speculator):
    engine = speculator("deepseek_v3").engine(0)
    (forgotten,) = engine.submit([_core.Request([1], sampling(), mask=masks_after(engine, [1]))])
    assert driver.next_outputs(engine)[0].next_drafts == []
    assert len(driver.complete(engine, [driver.request([2], max_tokens=20)])[0]) == 20
    engine.guide(forgotten, masks_after(engine, [1]))
    assert [output.request for output in driver.next_outputs(engine)] == [forgotten]


def test_bad_masks_are_refused(speculator):
    engine = speculator("deepseek_v3").engine(1)
    good = masks_after(engine, [1])
    for masks, cause in [
        (b"", "from 1 to 2 masks"),
        (good * 3, "from 1 to 2 masks"),
        (good[4:], "from 1 to 2 masks"),
        (good[1:], "words of 4 bytes"),
        (good + bytes(len(good)), "allows no token"),
        (bytes(len(good) - 1) + b"\x80", "allows no token"),  # That bit is past the vocabulary.
    ]:
        with pytest.raises(InvalidInput, match=cause):
            engine.guide(0, masks)


def score_errors(engine, reference):
    """Returns the log-probabilities' errors. The first prompt runs twice, to cover the prefix cache."""
    prompts = random_prompts(engine, [150, 1, 2, 38])
    errors = []
    for batch in (prompts, prompts[:1]):
        params = sampling(max_tokens=3, top_logprobs=2)
        requests = [_core.Request(prompt, params, prompt_logprobs=True) for prompt in batch]
        for prompt, outputs in zip(batch, driver.complete(engine, requests), strict=True):
            assert [output.in_prompt for output in outputs] == [True] * (len(prompt) - 1) + [False] * 3
            tokens = prompt[:1] + [output.token for output in outputs]
            assert tokens[: len(prompt)] == prompt
            with torch.inference_mode():
                exact = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
            for output, row in zip(outputs, exact, strict=True):
                errors.append(abs(output.logprob - row[output.token].item()))
                errors.append(abs(output.top_logprobs[0][1] - row.max().item()))
    return torch.tensor(errors)


DECODER = {"role": _core.Role.decode, "transport": "tcp"}
WAYS = {
    "plain": (0, {}),
    "drafts": (2, SMALL_STEPS),
    "ranks": (0, SMALL_STEPS | RANKS),
    "decoder": (2, DECODER),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_logprobs_match_transformers(speculator, family, way):
    model, (drafts, options) = speculator(family), WAYS[way]
    errors = score_errors(model.engine(drafts, **options), load_reference(model.folder))
    assert errors.max() < FLOAT32_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_logprobs_on_a_gpu_are_as_close_as_the_cpus_in_bfloat16(speculator, family, way):
    model, (drafts, options) = speculator(family), WAYS[way]
    reference = load_reference(model.folder)
    yardstick = score_errors(model.engine(0, dtype="bfloat16"), reference)
    errors = score_errors(model.engine(drafts, "cuda", **options), reference)
    assert errors.mean() < 2 * yardstick.mean()
    assert errors.quantile(0.99) < PERCENTILE_LIMIT * yardstick.quantile(0.99)
