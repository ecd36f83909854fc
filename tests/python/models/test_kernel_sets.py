"""Whole models on chosen kernels: a forced GEMM, or Blackwell's set, with a stand-in for CUTLASS."""

import re

import pytest
import torch

from checkpoints import write_checkpoint
from microscaled import declaration, declare, rewrite
from parity import Oracle, generate, random_prompts
from shunter import InvalidInput
from shunter.bench import driver

DP2 = {"data_parallel_size": 2}
CASES = [
    ("blackwell", "qwen3_moe", "bf16", {}),
    ("blackwell", "qwen3_5_moe", "fp8", {}),
    ("blackwell", "deepseek_v3", "fp8", DP2),
    ("blackwell", "qwen3_moe", "mxfp8", DP2),
    ("blackwell", "deepseek_v3", "mxfp8", {"tensor_parallel_size": 2}),
    ("blackwell", "qwen3_moe", "mxfp4", DP2),
    ("blackwell", "deepseek_v3", "nvfp4", DP2),
    ("portable", "deepseek_v3", "fp8", DP2),
    ("portable", "qwen3_moe", "nvfp4", {}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("kernels", "family", "form", "layout"), CASES)
def test_a_model_is_as_close_as_transformers(tmp_path, monkeypatch, kernels, family, form, layout):
    monkeypatch.setenv("SHUNTER_KERNELS", kernels)
    folder = write_checkpoint(tmp_path / "model", family, storage="fp8" if form == "fp8" else "bf16")
    decoded = folder if form in ("bf16", "fp8") else rewrite(folder, form)
    if decoded != folder:
        declare(folder, declaration(form, activations=True))
    engine = driver.load(folder, device="cuda", max_num_seqs=8, kv_cache_memory_bytes=16 << 20, **layout)
    answers = generate(engine, random_prompts(engine, (1, 7, 58, 65, 200)), 6)
    rounds_inputs = kernels == "blackwell" and form != "bf16"
    Oracle(decoded, "cuda").assert_close(answers, f"{kernels} {family} {form}", rounds_inputs, form=form)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "form", "layout"),
    [("qwen3_moe", "mxfp4", DP2), ("deepseek_v3", "nvfp4", DP2), ("qwen3_moe", "mxfp8", {})],
)
def test_blackwell_rounds_no_activations_of_a_weights_only_checkpoint(
    tmp_path, monkeypatch, capfd, family, form, layout
):
    monkeypatch.setenv("SHUNTER_KERNELS", "blackwell")
    folder = write_checkpoint(tmp_path / "model", family)
    decoded = rewrite(folder, form)
    engine = driver.load(folder, device="cuda", max_num_seqs=8, kv_cache_memory_bytes=16 << 20, **layout)
    assert capfd.readouterr().err.count(f"does not declare {form} activations") == 1
    answers = generate(engine, random_prompts(engine, (1, 7, 58, 200, 400)), 6)
    Oracle(decoded, "cuda").assert_close(answers, f"weight-only {family} {form}")


def test_an_unknown_set_is_refused(random_model, monkeypatch):
    monkeypatch.setenv("SHUNTER_KERNELS", "ampere")
    with pytest.raises(InvalidInput, match="native, portable or blackwell, not 'ampere'"):
        driver.load(random_model, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "form"),
    [
        ("mma", "fp8"),
        ("sm90", "fp8"),
        ("sm90", "bf16"),
        ("sm90_swap_ab", "fp8"),
        ("sm90_microscaled", "mxfp4"),
    ],
)
def test_a_forced_gemm_is_logged_and_as_close_as_transformers(tmp_path, monkeypatch, capfd, kernel, form):
    if torch.cuda.get_device_capability()[0] != 9 and kernel != "mma":
        pytest.skip("this kernel needs a Hopper GPU")
    monkeypatch.setenv("SHUNTER_GEMM", kernel)
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", storage="fp8" if form == "fp8" else "bf16")
    decoded = folder if form in ("bf16", "fp8") else rewrite(folder, form)
    engine = driver.load(folder, device="cuda", max_num_seqs=8, kv_cache_memory_bytes=16 << 20)
    answers = generate(engine, random_prompts(engine, (1, 7, 58, 200)), 6)
    used = set(re.findall(r"GEMM of .*: (\w+)$", capfd.readouterr().err, re.MULTILINE))
    # Left to itself, the selector gives a few tokens to the fused GEMV.
    assert kernel in used
    assert "fused_gemv" not in used
    Oracle(decoded, "cuda").assert_close(answers, f"{kernel} {form}", form == "fp8" and kernel != "mma")


@pytest.mark.gpu
def test_an_unknown_gemm_is_refused(random_model, monkeypatch):
    monkeypatch.setenv("SHUNTER_GEMM", "cublas")
    with pytest.raises(InvalidInput, match=r"SHUNTER_GEMM must be one of router_gemv, .*, not 'cublas'"):
        driver.load(random_model, device="cuda", kv_cache_memory_bytes=16 << 20)
