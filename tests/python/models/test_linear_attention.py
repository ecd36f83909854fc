"""Tests Qwen3.5's settings, and its Gated DeltaNet state under every schedule.

test_parity.py covers its weight formats.
"""

from functools import partial

import pytest

from checkpoints import family_config, write_checkpoint
from parity import Oracle, assert_exact, generate, random_prompts
from reference import load_reference
from schedules import PAGE, SCHEDULES
from shunter import InvalidInput
from shunter.bench import driver

NARROW = {"linear_key_head_dim": 32, "linear_value_head_dim": 48, "moe_intermediate_size": 80}
PARTLY_ROTATED = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}


def load(folder, device="cpu", **options):
    settings = {"max_num_seqs": 8, "kv_cache_memory_bytes": 64 << 20} | options
    return driver.load(folder, device=device, dtype="float32" if device == "cpu" else "bfloat16", **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_5_moe")


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"fused_experts": False},
        {"layer_types": None, "full_attention_interval": 3, "num_hidden_layers": 4},
        {
            "layer_types": ["full_attention", "linear_attention", "linear_attention"],
            "full_attention_interval": 3,
        },
        {"rms_norm_eps": 0.1},
        {"rope_parameters": PARTLY_ROTATED, "tie_word_embeddings": True},
    ],
    ids="-".join,
)
def test_settings_are_obeyed(tmp_path, settings):
    folder = write_checkpoint(tmp_path, "qwen3_5_moe", **NARROW | settings)
    engine = load(folder)
    assert_exact(generate(engine, random_prompts(engine, (1, 3, 70)), 8), load_reference(folder))


@pytest.mark.parametrize(
    "fault",
    [
        {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
        {"layer_types": ["linear_attention", "full_attention"]},
        {"full_attention_interval": 0, "layer_types": None},
        {"linear_num_value_heads": 7},  # This is not a multiple of the 2 key heads.
        {"linear_key_head_dim": None},
        {"linear_conv_kernel_dim": 3},
        {"attn_output_gate": False},
        {"hidden_act": "gelu"},
    ],
    ids="-".join,
)
def test_a_setting_that_would_be_misread_is_refused(fault):
    config = {"model_type": "qwen3_5_moe", "text_config": family_config("qwen3_5_moe") | fault}
    with pytest.raises(InvalidInput, match=rf"config\.json: text_config\.{next(iter(fault))}"):
        load(config)


@pytest.mark.parametrize(("setting", "heads"), [("linear_num_value_heads", 6), ("linear_num_key_heads", 3)])
def test_head_counts_that_do_not_fit_the_tp_size_are_refused(setting, heads):
    with pytest.raises(InvalidInput, match=rf"tensor_parallel_size is 4, .*\b{heads} (linear|key)"):
        load(family_config("qwen3_5_moe") | {setting: heads}, tensor_parallel_size=4)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_state_is_exact_under_any_schedule(folder, reference, schedule):
    assert_exact(schedule(partial(load, folder)), reference)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_state_is_close_on_a_gpu_under_any_schedule(folder, schedule):
    Oracle(folder, "cuda").assert_close(schedule(partial(load, folder, "cuda")), schedule.__name__)


def test_a_prefix_is_reused_only_where_its_state_was_kept(folder, reference):
    engine = load(folder)
    system, *questions = random_prompts(engine, [PAGE + 10, 80, 80, 80])
    prompts = [system + question for question in [*questions, questions[0]]]
    answers = [generate(engine, [prompt], 3)[0] for prompt in prompts]
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0, 0, PAGE, 2 * PAGE]
    assert_exact(answers, reference)


def test_a_reused_slot_keeps_no_state_from_its_previous_request(folder, reference):
    engine = load(folder, max_num_seqs=1)
    assert_exact(generate(engine, random_prompts(engine, (20, 1, 2)), 4), reference)
