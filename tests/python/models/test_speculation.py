"""Speculative decoding must draft as a PyTorch reference does, and must not change the output."""

from collections import Counter
from functools import cache, partial
from itertools import product

import pytest
import torch

from drafting import (
    DraftReference,
    accepted_runs,
    assert_drafts_close_in_bfloat16,
    assert_exact_drafts,
    assert_some_accepted_and_some_rejected,
    drafts_of,
    write_speculator,
)
from parity import (
    FLOAT32_TOLERANCE,
    Answer,
    Oracle,
    assert_exact,
    assert_same_tokens,
    generate,
    random_prompts,
)
from reference import load_reference
from schedules import SCHEDULES
from shunter import InvalidInput
from shunter.bench import driver

FAMILIES = ["deepseek_v3", "qwen3_5_moe", "qwen3"]
LENGTHS = (1, 7, 58, 64)  # With these lengths, drafts cross a page boundary.
NEW_TOKENS = 20
LAYOUTS = {
    "2x1": {"tensor_parallel_size": 2},
    "1x2": {"data_parallel_size": 2},
    "2x2": {"tensor_parallel_size": 2, "data_parallel_size": 2},
}
TINY = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@pytest.fixture(scope="module")
def speculator(tmp_path_factory):
    return cache(
        lambda family, storage="bf16": write_speculator(tmp_path_factory.mktemp(family), family, storage)
    )


@pytest.fixture(scope="module")
def reference(speculator):
    return cache(lambda family: DraftReference(speculator(family)))


@pytest.fixture(scope="module")
def undrafted(speculator):
    return cache(lambda family: answers_of(speculator(family).engine(0)))


def answers_of(engine):
    return generate(engine, random_prompts(engine, LENGTHS), NEW_TOKENS)


def complete(engine, prompts, settings):
    requests = [driver.request(prompt, **own) for prompt, own in zip(prompts, settings, strict=True)]
    return [Answer(*pair) for pair in zip(prompts, driver.complete(engine, requests), strict=True)]


@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5"])
def test_drafts_are_exact_and_change_no_token(speculator, reference, undrafted, family, drafts):
    engine = speculator(family).engine(drafts)
    answers = answers_of(engine)
    assert_same_tokens(answers, undrafted(family))
    assert_exact_drafts(answers, reference(family))
    assert_some_accepted_and_some_rejected(answers)
    greedy = answers[2]
    assert torch.equal(drafts_of(greedy)[0], reference(family).logprobs(greedy).argmax(-1))

    runs, stats = accepted_runs(answers), engine.stats()
    assert max(runs) == drafts
    assert stats.drafts == len(runs)
    assert stats.accepted_by_position == [sum(run > place for run in runs) for place in range(drafts)]
    assert stats.generation_tokens == len(LENGTHS) * NEW_TOKENS
    assert stats.steps < NEW_TOKENS


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_from_fp8_weights_are_exact(speculator, family):
    model = speculator(family, "fp8")
    engine = model.engine(2)
    assert_exact_drafts(generate(engine, random_prompts(engine, [9, 30]), 8), DraftReference(model))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("family", "drafts"), [("deepseek_v3", 3), ("qwen3_5_moe", 3), ("qwen3", 1)])
def test_drafts_are_exact_under_any_schedule(speculator, reference, family, drafts, schedule):
    assert_exact_drafts(schedule(partial(speculator(family).engine, drafts)), reference(family))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_drafts_are_exact_on_several_ranks(speculator, reference, undrafted, family, layout):
    answers = answers_of(speculator(family).engine(2, **LAYOUTS[layout]))
    assert_same_tokens(answers, undrafted(family))
    assert_exact_drafts(answers[:2], reference(family))
    assert_some_accepted_and_some_rejected(answers)


def test_a_separate_mtp_layer_is_sharded_over_ranks(speculator, reference):
    assert_exact_drafts(answers_of(speculator("qwen3").engine(2, tensor_parallel_size=3)), reference("qwen3"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "drafts", "layout"),
    [("deepseek_v3", 3, "2x2"), ("qwen3_5_moe", 1, "1x1"), ("qwen3_5_moe", 3, "2x2"), ("qwen3", 3, "1x1")],
)
def test_drafts_in_bfloat16_are_as_close_as_transformers(speculator, family, drafts, layout, device):
    model = speculator(family)
    answers = answers_of(model.engine(drafts, device, dtype="bfloat16", **LAYOUTS.get(layout, {})))
    assert_some_accepted_and_some_rejected(answers)
    Oracle(model.folder, device).assert_close(answers, f"{family} with {drafts} drafts on {device}")

    exact, rounded = (DraftReference(model, dtype, device) for dtype in (torch.float32, torch.bfloat16))
    assert_drafts_close_in_bfloat16(answers, exact, rounded)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"frequency_penalty": -1.0, "presence_penalty": 0.7},
        {"frequency_penalty": 2.0, "top_k": 8, "top_p": 0.9, "min_p": 0.05},
    ],
    ids="-".join,
)
def test_penalties_count_accepted_drafts_and_no_others(speculator, settings):
    few_tokens = dict.fromkeys(range(6), 12.0)  # The bias makes tokens repeat within a draft.
    each = [settings | {"seed": seed, "max_tokens": 40, "logit_bias": few_tokens} for seed in range(4)]
    plain, drafted = (complete(speculator("qwen3").engine(n), [[9, 8, 7]] * 4, each) for n in (0, 3))
    assert_same_tokens(drafted, plain)
    assert_some_accepted_and_some_rejected(drafted)


@torch.inference_mode()
def likelihoods(model, prompt, top_k, length):
    """Returns the probability of every output that top-k sampling can give."""
    chances = {(): 1.0}
    for _ in range(length):
        best = model(torch.tensor([[*prompt, *answer] for answer in chances])).logits[:, -1].topk(top_k)
        chances = {
            (*answer, token): chance * share
            for (answer, chance), tokens, shares in zip(
                chances.items(), best.indices, best.values.softmax(-1), strict=True
            )
            for token, share in zip(tokens.tolist(), shares.tolist(), strict=True)
        }
    return chances


def test_sampled_answers_follow_the_models_distribution(tmp_path):
    model = write_speculator(tmp_path, "qwen3", intermediate_size=128, **TINY)
    prompt, samples = [5, 6], 3000
    expected = likelihoods(load_reference(model.folder), prompt, top_k=3, length=3)
    each = [{"seed": seed, "max_tokens": 3, "top_k": 3} for seed in range(samples)]
    answers = complete(model.engine(2, max_num_seqs=64), [prompt] * samples, each)
    assert_some_accepted_and_some_rejected(answers)
    counts = Counter(tuple(answer.tokens) for answer in answers)
    assert counts.keys() <= expected.keys()
    chi_square = sum((counts[answer] - samples * p) ** 2 / (samples * p) for answer, p in expected.items())
    assert chi_square < 54.1  # With 26 degrees of freedom, this is the critical value for p = 0.001.


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_no_dp_rank_waits_for_one_whose_request_has_reached_its_limit(speculator, family):
    limit = 70
    options = {"max_model_len": limit, "distributed_timeout_seconds": 10}
    plain = speculator(family).engine(0, **options)
    engine = speculator(family).engine(3, data_parallel_size=2, **options)
    for room, by_max_tokens in product(range(1, 6), (True, False)):
        prompts = random_prompts(engine, [5 if by_max_tokens else limit - room, 5], room)
        each = [{"max_tokens": room if by_max_tokens else None, "seed": 0}, {"max_tokens": 12, "seed": 1}]
        before = engine.stats().requests_by_replica
        answers = complete(engine, prompts, each)
        assert engine.stats().requests_by_replica == [count + 1 for count in before]
        assert [len(answer.outputs) for answer in answers] == [room, 12]
        assert [answer.outputs[-1].finish for answer in answers] == ["length"] * 2
        assert_same_tokens(answers, complete(plain, prompts, each))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_linear_attention_rolls_back_a_draft_rejected_at_any_position(speculator, reference, device):
    model = speculator("qwen3_5_moe")
    engine = model.engine(3, device)
    answers = generate(engine, random_prompts(engine, [2, 40, 40, 40], 1), 40)
    assert set(accepted_runs(answers)) == {0, 1, 2, 3}
    if device == "cpu":
        assert_exact(answers, reference("qwen3_5_moe").target)
    else:
        Oracle(model.folder, device).assert_close(answers, "rejected drafts")


def test_a_synthetic_acceptance_rate_is_met(tmp_path):
    engine = write_speculator(tmp_path, "qwen3", **TINY).engine(1, synthetic_acceptance_rate=0.3)
    generate(engine, random_prompts(engine, [4] * 8), 200)
    stats = engine.stats()
    assert stats.accepted_by_position[0] / stats.drafts == pytest.approx(0.3, abs=0.05)


def test_drafts_that_are_never_accepted_back_off_and_are_tried_again(tmp_path):
    model = write_speculator(tmp_path, "qwen3", intermediate_size=128, **TINY)
    always, adaptive = (
        complete(
            model.engine(2, synthetic_acceptance_rate=0, enable_adaptive_verification=adapts),
            [[5, 6]],
            [{"max_tokens": 540, "seed": 0}],
        )[0]
        for adapts in (False, True)
    )
    assert_same_tokens([adaptive], [always])
    later = [place for place, output in enumerate(adaptive.outputs) if output.draft and place > 270]
    assert 1 <= len(later) <= 5
    # The MTP layer has kept its cache meanwhile.
    for place in later:
        assert adaptive.outputs[place].draft == pytest.approx(
            always.outputs[place].draft, abs=FLOAT32_TOLERANCE
        )


def test_a_model_without_an_mtp_layer_cannot_draft(speculator):
    with pytest.raises(InvalidInput, match="draft"):
        speculator("qwen3").engine(1, draft_model="")


def test_an_mtp_layer_of_other_sizes_is_refused_by_name(speculator, prompter_model):
    with pytest.raises(InvalidInput, match=r"mtp\.\S+ has shape"):
        speculator("qwen3").engine(1, draft_model=str(prompter_model))
