"""Compares every family and format with transformers, on prompts that cross chunks and reuse a prefix."""

import pytest

from checkpoints import FAMILIES, write_checkpoint
from microscaled import COMPRESSED_TENSORS, rewrite
from parity import Oracle, generate, random_prompts
from shunter.bench import driver

PREFIX = 640
CHUNK = 300  # Chunks end inside pages, and MLA expands the longer contexts in several parts.
TURNS = (5, 260, 40, 2)
CASES = [
    ("deepseek_v3", "fp8", "cpu"),
    ("qwen3_5_moe", "nvfp4", "cpu"),
    *(
        pytest.param(family, form, "cuda", marks=pytest.mark.gpu)
        for family in FAMILIES
        for form in ("bf16", "fp8", *COMPRESSED_TENSORS)
    ),
]


@pytest.mark.parametrize(("family", "form", "device"), CASES)
def test_a_conversation_is_as_close_as_transformers(tmp_path, family, form, device):
    folder = write_checkpoint(tmp_path / "model", family, storage="fp8" if form == "fp8" else "bf16")
    reference = rewrite(folder, form) if form in COMPRESSED_TENSORS else folder
    engine = driver.load(
        folder,
        device=device,
        dtype="bfloat16",
        max_num_seqs=8,
        max_num_batched_tokens=CHUNK,
        kv_cache_memory_bytes=64 << 20,
    )
    prefix, *turns = random_prompts(engine, [PREFIX, *TURNS])
    # A recurrent state is kept only before a prompt's last token.
    answers = generate(engine, [[*prefix, 0]], 12)
    answers += generate(engine, [prefix + turn for turn in turns], 12)
    assert engine.stats().cached_prompt_tokens == len(TURNS) * PREFIX
    fp8_inputs = form == "fp8" and device == "cuda"
    Oracle(reference, device).assert_close(answers, f"{family} {form} {device}", fp8_inputs)
