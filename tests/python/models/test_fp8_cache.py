"""Compares an FP8 KV cache with transformers, whose cache is rounded in the same way."""

from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import write_checkpoint
from drafting import accepted_runs, write_speculator
from parity import FLOAT32_TOLERANCE, Oracle, errors, generate, high_percentile, random_prompts, scores
from reference import load_reference
from schedules import chunked, with_reused_prefixes
from shunter import InvalidInput
from shunter.bench import driver

FAMILIES = ["qwen3", "deepseek_v3", "qwen3_5_moe"]
LENGTHS = (1, 7, 58, 130)

every_family = pytest.mark.parametrize("family", FAMILIES)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


def load(folder, **options):
    settings = {
        "device": "cpu",
        "kv_cache_dtype": "fp8",
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 64 << 20,
    }
    return driver.load(folder, **settings | options)


def answers_of(engine):
    return generate(engine, random_prompts(engine, LENGTHS), 12)


@every_family
def test_in_float32_only_the_cache_is_rounded(folder, family):
    answers = answers_of(load(folder(family), dtype="float32"))
    model = load_reference(folder(family))
    unrounded, rounded = (errors(answers, scores(model, answers, fp8_cache)) for fp8_cache in (False, True))
    # A value near the midpoint of two FP8 values may round either way, so this is not exact.
    assert torch.cat(rounded).median() < torch.cat(unrounded).median() / 10
    assert high_percentile(torch.cat(rounded).mean(1)) < torch.cat(unrounded).mean(1).median()


@every_device
@every_family
def test_bfloat16_with_an_fp8_cache_is_as_close_as_transformers(folder, family, device):
    answers = answers_of(load(folder(family), device=device))
    Oracle(folder(family), device).assert_close(answers, f"{family} {device}", fp8_cache=True)


@every_device
@pytest.mark.parametrize("schedule", [chunked, with_reused_prefixes])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_an_fp8_cache_works_with_speculation_and_tp(tmp_path, family, schedule, device):
    model = write_speculator(tmp_path, family)
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "tensor_parallel_size": 2}
    answers = schedule(partial(model.engine, 2, device, **options))
    assert max(accepted_runs(answers)) == 2
    Oracle(model.folder, device).assert_close(answers, f"{family} with drafts {device}", fp8_cache=True)


# MLA gains less: its 512 latent channels shrink to one byte each, but its 64 rope channels keep two.
@pytest.mark.parametrize(("family", "gain"), [("qwen3", 2), ("qwen3_5_moe", 2), ("deepseek_v3", 1152 / 640)])
def test_the_same_bytes_hold_up_to_twice_the_tokens(folder, family, gain):
    wide, narrow = (load(folder(family), kv_cache_dtype=dtype).info() for dtype in ("auto", "fp8_e4m3"))
    assert (wide.kv_cache_dtype, narrow.kv_cache_dtype[:3]) == ("bfloat16", "fp8")
    assert narrow.kv_cache_tokens == pytest.approx(gain * wide.kv_cache_tokens, abs=64)


@every_family
def test_chunking_changes_nothing_in_float32(folder, family):
    whole, pieces = (load(folder(family), dtype="float32", max_num_batched_tokens=n) for n in (512, 23))
    expected, answers = answers_of(whole), answers_of(pieces)
    assert pieces.stats().steps > whole.stats().steps + 4
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    changes = [one.claims()[1] - other.claims()[1] for one, other in zip(answers, expected, strict=True)]
    # The order of summation can flip a value's FP8 rounding, so one request may exceed the tolerance.
    assert sorted(change.abs().max() for change in changes)[-2] <= FLOAT32_TOLERANCE


def edited(folder, family, edit):
    """A checkpoint whose tensors `edit` has changed, given them and the name of each attention module."""
    write_checkpoint(folder, family)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("self_attn.o_proj.weight")]:
        edit(tensors, name.removesuffix("o_proj.weight"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


# Each pair grows what is cached, and shrinks what reads it, so the model computes the same function.
GROWN = {
    "qwen3": [("k_norm", "q_norm"), ("v_proj", "o_proj")],
    "llama": [("k_proj", "q_proj"), ("v_proj", "o_proj")],
    "qwen3_5_moe": [("v_proj", "o_proj")],
    "deepseek_v3": [("kv_a_layernorm", "kv_b_proj")],
}


@every_device
@pytest.mark.parametrize("family", GROWN)
def test_the_size_of_keys_and_values_changes_nothing(folder, tmp_path, family, device):
    expected = answers_of(load(folder(family), device=device))
    for factor in (1024, 1 / 1024):

        def grow(tensors, attention, factor=factor):
            for cached, reader in GROWN[family]:
                tensors[f"{attention}{cached}.weight"] *= factor
                tensors[f"{attention}{reader}.weight"] /= factor

        answers = answers_of(load(edited(tmp_path / str(factor), family, grow), device=device))
        if device == "cuda":  # There a batch's makeup changes the rounding.
            Oracle(folder(family), device).assert_close(answers, f"{family} x {factor}", fp8_cache=True)
        else:
            assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]


def calibrate(key_scale, value_scale, in_projections=False):
    def edit(tensors, attention):
        for kind, scale in (("k", key_scale), ("v", value_scale)):
            name = f"{kind}_proj.{kind}_scale" if in_projections else f"{kind}_scale"
            tensors[attention + name] = torch.tensor(scale if in_projections else [scale])

    return edit


@pytest.mark.parametrize(("family", "in_projections"), [("qwen3", True), ("deepseek_v3", False)])
def test_values_are_rounded_as_the_checkpoints_scales_round_them(folder, tmp_path, family, in_projections):
    # Used as they are, these scales would saturate the keys and flush the values to zero.
    scales = (0.00137, 1350.0)
    engine = load(edited(tmp_path, family, calibrate(*scales, in_projections)), dtype="float32")
    answers, model = answers_of(engine), load_reference(folder(family))
    scaled, unscaled = (errors(answers, scores(model, answers, True, each)) for each in (scales, ()))
    assert torch.cat(scaled).median() < torch.cat(unscaled).median() / 10


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_scale_that_cannot_be_used_is_refused_by_name(tmp_path, scale):
    folder = edited(tmp_path, "qwen3", calibrate(1.0, scale))
    with pytest.raises(InvalidInput, match=r"layers\.0\.self_attn\.v_scale is .*finite scale above 0"):
        load(folder)
    assert load(folder, kv_cache_dtype="auto").info().kv_cache_dtype == "bfloat16"


def test_tp_ranks_agree_on_the_scale_when_their_heads_differ_in_size(tmp_path):
    def grow_one_head(tensors, attention):
        values = tensors[attention + "v_proj.weight"]
        values[: len(values) // 3] *= 8

    folder = edited(tmp_path, "qwen3", grow_one_head)
    one, split = (answers_of(load(folder, dtype="float32", tensor_parallel_size=size)) for size in (1, 3))
    assert [answer.tokens for answer in split] == [answer.tokens for answer in one]
