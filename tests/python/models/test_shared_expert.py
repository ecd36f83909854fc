"""A shared expert that is shaped like the routed ones runs as one more group of their GEMMs."""

from pathlib import Path

import pytest

from checkpoints import write_checkpoint
from microscaled import rewrite
from parity import Oracle, assert_exact, generate, random_prompts
from reference import load_reference
from shunter import _core
from shunter.bench import driver

ALIKE = {"deepseek_v3": {"n_shared_experts": 1}, "qwen3_5_moe": {"shared_expert_intermediate_size": 256}}


def load(folder: Path, device: str = "cpu", dtype: str = "float32") -> _core.Engine:
    return driver.load(folder, device=device, dtype=dtype, max_num_seqs=8, kv_cache_memory_bytes=64 << 20)


@pytest.mark.parametrize(("family", "storage"), [("deepseek_v3", "fp8"), ("qwen3_5_moe", "bf16")])
def test_float32_is_exact(tmp_path: Path, family: str, storage: str) -> None:
    folder = write_checkpoint(tmp_path, family, storage=storage, **ALIKE[family])
    engine = load(folder)
    assert_exact(generate(engine, random_prompts(engine, (1, 7, 65)), 4), load_reference(folder))


def test_float32_gives_the_same_bits_in_fused_and_grouped_steps(tmp_path: Path) -> None:
    folder = write_checkpoint(tmp_path, "qwen3_5_moe", **ALIKE["qwen3_5_moe"])
    runs = []
    for others in ((), (9,) * 6):
        engine = load(folder)
        answer = generate(engine, random_prompts(engine, (3, *others)), 8)[0]
        runs.append([output.logprob for output in answer.outputs])
    assert runs[0] == runs[1]


def test_the_largest_top_k_leaves_it_no_place_among_the_choices(tmp_path: Path) -> None:
    sizes = {"n_routed_experts": 48, "num_experts_per_tok": 32, "topk_group": 3}
    folder = write_checkpoint(tmp_path, "deepseek_v3", **sizes)
    engine = driver.load(
        folder, device="cpu", dtype="float32", tensor_parallel_size=2, kv_cache_memory_bytes=64 << 20
    )
    assert_exact(generate(engine, random_prompts(engine, (7,)), 2), load_reference(folder))


@pytest.mark.parametrize("in_bf16", ["nothing", "shared_expert.down_proj"])
def test_it_may_have_a_format_of_its_own(tmp_path: Path, in_bf16: str) -> None:
    folder = write_checkpoint(tmp_path / "model", "qwen3_5_moe", fused_experts=False, **ALIKE["qwen3_5_moe"])
    decoded = rewrite(folder, "nvfp4", exceptions={in_bf16: None})
    engine = load(folder)
    assert_exact(generate(engine, random_prompts(engine, (1, 7, 65)), 4), load_reference(decoded))


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["bf16", "fp8"])
@pytest.mark.parametrize("family", ALIKE)
def test_bfloat16_is_as_close_as_transformers(tmp_path: Path, family: str, storage: str) -> None:
    folder = write_checkpoint(tmp_path, family, storage=storage, **ALIKE[family])
    engine = load(folder, "cuda", "bfloat16")
    answers = generate(engine, random_prompts(engine, (1, 7, 58, 64, 65, 200)), 16)
    Oracle(folder, "cuda").assert_close(answers, f"{family} {storage}", storage == "fp8")
