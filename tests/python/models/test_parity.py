"""Compares every model family and weight format with transformers, on small random checkpoints."""

import json

import pytest
import torch

from checkpoints import COMMON, FAMILIES, STORAGE, write_checkpoint, write_json
from page_faults import FAULTS, PAGE, planted
from parity import Oracle, assert_exact, generate, random_prompts
from reference import load_reference
from shunter import InvalidInput
from shunter.bench import driver

# The prompts end on both sides of a page boundary, and one crosses it while decoding.
LENGTHS = (1, 7, 58, 64, 65, 200)
NEW_TOKENS = 12
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ORIGINAL = {"original_max_position_embeddings": 256}
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
    "yarn": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL,
    "yarn-old-key": {"type": "yarn", "factor": 4.0} | ORIGINAL,
    "yarn-betas": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "beta_slow": 2.0} | ORIGINAL,
    "yarn-attention-factor": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3} | ORIGINAL,
    "yarn-mscales": {"rope_type": "yarn", "factor": 4.0, "mscale": 1.5, "mscale_all_dim": 0.5} | ORIGINAL,
    "yarn-untruncated": {"rope_type": "yarn", "factor": 4.0, "truncate": False} | ORIGINAL,
}


def answers_of(folder, device="cpu", dtype="float32", lengths=LENGTHS, new_tokens=NEW_TOKENS, **options):
    engine = driver.load(
        folder, device=device, dtype=dtype, max_num_seqs=8, kv_cache_memory_bytes=64 << 20, **options
    )
    return generate(engine, random_prompts(engine, lengths), new_tokens)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_is_exact(tmp_path, family, storage):
    folder = write_checkpoint(tmp_path, family, storage=storage, shards=1 if storage == "bf16" else 3)
    assert_exact(answers_of(folder), load_reference(folder))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "storage"),
    [(family, storage) for family in FAMILIES for storage in ("bf16", "fp8")]
    + [("llama", "f16"), ("qwen3_moe", "f32")],
)
def test_bfloat16_is_as_close_as_transformers(tmp_path, family, storage, device):
    folder = write_checkpoint(tmp_path, family, storage=storage)
    # With PAGE new tokens, each request decodes at every offset within a page.
    answers = answers_of(folder, device, "bfloat16", new_tokens=PAGE)
    fp8_inputs = storage == "fp8" and device == "cuda"
    Oracle(folder, device).assert_close(answers, f"{family} {storage} {device}", fp8_inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": False},
        {"mlp_only_layers": [0]},
        {"decoder_sparse_step": 2, "num_hidden_layers": 3},
        {"tie_word_embeddings": True},
        {"num_experts_per_tok": 8},
        {"num_key_value_heads": 4, "head_dim": 32},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_qwen3_moe_settings_are_obeyed(tmp_path, settings):
    folder = write_checkpoint(tmp_path, "qwen3_moe", **settings)
    assert_exact(answers_of(folder), load_reference(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1},
        {"q_lora_rank": None},
        {"norm_topk_prob": False, "first_k_dense_replace": 0},
        {"rope_scaling": None, "rms_norm_eps": 0.1},
        # With these sizes, heads start inside FP8 scale blocks.
        {"kv_lora_rank": 80, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_deepseek_settings_are_obeyed(tmp_path, settings):
    folder = write_checkpoint(tmp_path, "deepseek_v3", storage="fp8", **settings)
    assert_exact(answers_of(folder), load_reference(folder))


@pytest.mark.parametrize(
    "fault",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"n_group": 5},
        {"topk_group": 1},  # One group has 4 experts, which is fewer than a token's top-k.
        {"rope_interleave": False},
        {"kv_lora_rank": None},
    ],
    ids=lambda fault: "-".join(fault),
)
def test_a_deepseek_setting_that_would_be_misread_is_refused(fault):
    with pytest.raises(InvalidInput, match=f"config.json: {next(iter(fault))} is"):
        driver.load(COMMON | FAMILIES["deepseek_v3"] | {"model_type": "deepseek_v3"} | fault, device="cpu")


def test_deepseeks_mtp_layer_is_skipped_only_if_the_config_names_it(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=3)
    model = load_reference(folder)
    del model.model.layers[2]
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2}
    write_json(folder / "config.json", config | {"num_nextn_predict_layers": 1})
    assert_exact(answers_of(folder), model)
    write_json(folder / "config.json", config)
    with pytest.raises(InvalidInput, match=r"model\.layers\.2\."):
        answers_of(folder)


@pytest.mark.parametrize("spelling", ["publisher", "transformers5"])
@pytest.mark.parametrize("scaling", ROPE_SCALINGS)
def test_scaled_rope_is_exact(tmp_path, scaling, spelling):
    folder = write_checkpoint(tmp_path, "llama", spelling=spelling, rope_scaling=ROPE_SCALINGS[scaling])
    assert_exact(answers_of(folder, lengths=(5, 400)), load_reference(folder))


@pytest.mark.parametrize("family", FAMILIES)
def test_both_config_spellings_give_the_same_output(tmp_path, family):
    old, new = (
        answers_of(write_checkpoint(tmp_path / spelling, family, spelling=spelling))
        for spelling in ("publisher", "transformers5")
    )
    for one, other in zip(old, new, strict=True):
        assert all(map(torch.equal, one.claims(), other.claims()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_saved_by_transformers_is_exact(tmp_path, family):
    model = load_reference(write_checkpoint(tmp_path / "written", family))
    model.save_pretrained(tmp_path / "saved", max_shard_size="4MB")
    assert_exact(answers_of(tmp_path / "saved"), model)


@pytest.mark.parametrize(
    "fault", [{"rope_theta": 10000.0}, {"num_experts_per_tok": 2}, {"norm_topk_prob": False}]
)
def test_the_yardstick_catches_a_wrong_model(tmp_path, fault):
    answers = answers_of(write_checkpoint(tmp_path / "wrong", **fault), dtype="bfloat16")
    with pytest.raises(AssertionError):
        Oracle(write_checkpoint(tmp_path / "right")).assert_close(answers, str(fault))


def test_the_wider_yardstick_for_fp8_activations_still_catches_a_wrong_model(tmp_path):
    right = write_checkpoint(tmp_path / "right", storage="fp8")
    wrong = write_checkpoint(tmp_path / "wrong", storage="fp8", rope_theta=2000.0)
    oracle = Oracle(right)
    oracle.assert_close(answers_of(right, dtype="bfloat16"), "right", rounds_inputs=True)
    with pytest.raises(AssertionError):
        oracle.assert_close(answers_of(wrong, dtype="bfloat16"), "wrong", rounds_inputs=True)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_5_moe"])
def test_float32_catches_a_fault_in_one_token_of_each_page(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    answers, model = answers_of(folder), load_reference(folder)
    for fault in FAULTS:
        with planted(fault, model), pytest.raises(AssertionError):
            assert_exact(answers, model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "storage", "cache"),
    [
        ("qwen3_moe", "bf16", "auto"),
        ("deepseek_v3", "bf16", "auto"),
        ("qwen3_moe", "fp8", "auto"),
        ("qwen3_5_moe", "fp8", "auto"),
        ("qwen3", "bf16", "fp8"),
    ],
)
def test_the_high_percentile_catches_a_fault_in_one_token_of_each_page(
    tmp_path, family, storage, cache, device
):
    folder = write_checkpoint(tmp_path, family, storage=storage)
    answers = answers_of(folder, device, "bfloat16", new_tokens=PAGE, kv_cache_dtype=cache)
    oracle = Oracle(folder, device)
    # The CPU does not quantise activations, but gets the same wide yardstick as a GPU, which does.
    precision = {"rounds_inputs": storage == "fp8", "fp8_cache": cache == "fp8"}
    for fault in FAULTS:
        with planted(fault, oracle.exact, oracle.rounded), pytest.raises(AssertionError, match="percentile"):
            oracle.assert_close(answers, f"{family} {storage} {device}, wrong {fault}", **precision)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_high_percentile_catches_a_stale_key_at_the_end_of_each_page(tmp_path, family):
    """A page's last key is the hardest case: it is one of 64 or more, while the first may be the only one."""
    folder = write_checkpoint(tmp_path, family)
    answers, oracle = answers_of(folder, dtype="bfloat16", new_tokens=PAGE), Oracle(folder)
    with (
        planted("cache", oracle.exact, oracle.rounded, slot=PAGE - 1),
        pytest.raises(AssertionError, match="percentile"),
    ):
        oracle.assert_close(answers, f"{family}, wrong last key")


def test_even_the_yardstick_for_4_bit_activations_catches_one_wrong_output_in_each_page(tmp_path):
    folder = write_checkpoint(tmp_path)
    answers, oracle = (
        answers_of(folder, dtype="bfloat16", lengths=range(60, 65), new_tokens=6),
        Oracle(folder),
    )
    for form in ("mxfp4", "nvfp4"):
        with (
            planted("output", oracle.exact, oracle.rounded),
            pytest.raises(AssertionError, match="percentile"),
        ):
            oracle.assert_close(answers, f"{form}, wrong output", rounds_inputs=True, form=form)
