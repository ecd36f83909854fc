"""Compares tensor- and data-parallel layouts with transformers."""

import pytest

from checkpoints import write_checkpoint
from parity import Oracle, assert_exact, generate, random_prompts
from reference import load_reference
from shunter.bench import driver

LENGTHS = (1, 7, 58, 64, 65, 200)
# At TP 4 a rank has 64 or 192 attention channels and 96 or 112 of the dense MLP, so shards split FP8 blocks.
NARROW = {
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "mlp_only_layers": [1],
    "intermediate_size": 400,
}
MORE_KEY_HEADS = {"linear_num_key_heads": 6}  # Each TP rank then has several key heads.
CASES = {
    "4x1": ("qwen3_moe", "fp8", {}, {"tensor_parallel_size": 4}),
    "1x8-tcp": ("qwen3_moe", "fp8", {}, {"data_parallel_size": 8, "ranks_per_node": 4, "transport": "tcp"}),
    "2x2": ("qwen3_moe", "bf16", {}, {"tensor_parallel_size": 2, "data_parallel_size": 2}),
    "split-blocks": ("qwen3_moe", "fp8", NARROW, {"tensor_parallel_size": 4}),
    "uneven-channels": ("qwen3", "fp8", {}, {"tensor_parallel_size": 3}),
    "mla-4x1": ("deepseek_v3", "fp8", {}, {"tensor_parallel_size": 4}),
    "mla-2x2": ("deepseek_v3", "bf16", {}, {"tensor_parallel_size": 2, "data_parallel_size": 2}),
    "gdn-4x1": ("qwen3_5_moe", "fp8", {}, {"tensor_parallel_size": 4}),
    "gdn-1x4": ("qwen3_5_moe", "bf16", {}, {"data_parallel_size": 4}),
    "gdn-2x2": (
        "qwen3_5_moe",
        "bf16",
        MORE_KEY_HEADS,
        {"tensor_parallel_size": 2, "data_parallel_size": 2},
    ),
    "fused-experts": ("granitemoe", "f16", {}, {"tensor_parallel_size": 2, "data_parallel_size": 3}),
}


def answers_of(folder, **options):
    engine = driver.load(folder, max_num_seqs=8, kv_cache_memory_bytes=16 << 20, **options)
    return generate(engine, random_prompts(engine, LENGTHS), 8)


@pytest.mark.parametrize("case", CASES)
def test_float32_is_exact(tmp_path, case):
    family, storage, sizes, layout = CASES[case]
    folder = write_checkpoint(tmp_path, family, storage=storage, shards=2, **sizes)
    assert_exact(answers_of(folder, device="cpu", dtype="float32", **layout), load_reference(folder))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_is_as_close_as_transformers(tmp_path, case, device):
    family, storage, sizes, layout = CASES[case]
    folder = write_checkpoint(tmp_path, family, storage=storage, **sizes)
    answers = answers_of(folder, device=device, **layout)
    Oracle(folder, device).assert_close(answers, f"{case} {device}", storage == "fp8" and device == "cuda")
