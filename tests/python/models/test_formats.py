"""Compares MXFP8, MXFP4 and NVFP4 checkpoints with transformers, on independently dequantised weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import family_config, write_checkpoint
from drafting import write_speculator
from microscaled import COMPRESSED_TENSORS, MODELOPT, SCHEMES, config_group, declaration, declare, rewrite
from parity import Oracle, assert_exact, assert_same_tokens, generate, random_prompts
from reference import load_reference
from shunter import _core
from shunter.bench import driver

TP2, TP4 = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 4}
# At TP 4 a rank has 48 columns of o_proj and 96 or 112 of the dense MLP, so shards split scale groups.
NARROW = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "mlp_only_layers": [1],
    "intermediate_size": 416,
}
# These widths are not multiples of a scale tile or of a vector load.
RAGGED = {"hidden_size": 160, "moe_intermediate_size": 96}
CASES = {
    **{f"{scheme}-ragged": ("qwen3_moe", scheme, RAGGED, {}) for scheme in SCHEMES},
    "mla": ("deepseek_v3", "mxfp4", {}, {}),
    "mla-4x1": ("deepseek_v3", "modelopt", {}, TP4),
    "mla-2x2": ("deepseek_v3", "mxfp8", {}, TP2 | {"data_parallel_size": 2}),
    "gdn-4x1": ("qwen3_5_moe", "nvfp4", {"fused_experts": False}, TP4),
    "fused-experts": ("qwen3_5_moe", "modelopt", {"moe_intermediate_size": 96}, {"data_parallel_size": 2}),
    "granite": ("granitemoe", "mxfp4", {}, TP2),
    "llama": ("llama", "mxfp8", {}, {"tensor_parallel_size": 3}),
}
CPU_CASES = CASES | {
    "split-groups": ("qwen3_moe", "mxfp4", NARROW, TP4),
    "split-nvfp4": ("qwen3_moe", "modelopt", NARROW, TP4),
    "width-16": ("qwen3_moe", "nvfp4", {"moe_intermediate_size": 48}, {}),
}


def load(model, **options):
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "kv_cache_memory_bytes": 16 << 20}
    return driver.load(model, **settings | options)


def answers_of(model, lengths=(1, 7, 65), **options):
    engine = load(model, **options)
    return generate(engine, random_prompts(engine, lengths), 4)


@pytest.mark.parametrize("case", CPU_CASES)
def test_float32_is_exact(tmp_path, case):
    family, scheme, sizes, layout = CPU_CASES[case]
    folder = write_checkpoint(tmp_path / "model", family, **sizes)
    decoded = rewrite(folder, scheme, shards=3)
    assert_exact(answers_of(folder, **layout), load_reference(decoded))


@pytest.mark.parametrize(
    ("case", "device"),
    [("mla-4x1", "cpu"), *(pytest.param(case, "cuda", marks=pytest.mark.gpu) for case in CASES)],
)
def test_bfloat16_is_as_close_as_transformers(tmp_path, case, device):
    family, scheme, sizes, layout = CASES[case]
    folder = write_checkpoint(tmp_path / "model", family, **sizes)
    decoded = rewrite(folder, scheme)
    lengths = (1, 7, 58, 65, 200) if device == "cuda" else (7, 58)
    answers = answers_of(folder, lengths, device=device, dtype="bfloat16", **layout)
    Oracle(decoded, device).assert_close(answers, f"{case} {device}")


def test_each_tensor_has_a_format_of_its_own(tmp_path):
    folder = write_checkpoint(
        tmp_path / "model", "qwen3_5_moe", fused_experts=False, tie_word_embeddings=False
    )
    exceptions = {
        "k_proj|experts.3.down_proj": None,
        "in_proj_z|o_proj|lm_head": "mxfp8",
        "in_proj_[ab]|mlp.gate.weight|shared_expert": "mxfp4",
    }
    decoded = rewrite(folder, "nvfp4", exceptions=exceptions)
    groups = {scheme: config_group(scheme) | {"format": name} for scheme, name in COMPRESSED_TENSORS.items()}
    declare(
        folder, {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    )
    assert_exact(answers_of(folder), load_reference(decoded))


def respell_scales(name, tensor):
    if name.endswith("_global_scale"):
        return tensor.reshape(())
    if name.endswith("_scale_2"):
        return tensor.reshape(1)
    return (
        tensor.view(torch.float8_e8m0fnu)
        if name.endswith("_scale") and tensor.dtype == torch.uint8
        else tensor
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_other_scale_shapes_and_dtypes_give_the_same_values(tmp_path, scheme):
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=1, **RAGGED)
    rewrite(folder, scheme)
    expected = answers_of(folder)
    tensors = load_file(folder / "model.safetensors")
    save_file({name: respell_scales(name, t) for name, t in tensors.items()}, folder / "model.safetensors")
    if scheme == "modelopt":
        (folder / "hf_quant_config.json").unlink()
        declare(folder, {"quant_method": "modelopt"} | MODELOPT)
    assert_same_tokens(answers_of(folder), expected)


@pytest.mark.parametrize(("family", "scheme"), [("deepseek_v3", "modelopt"), ("qwen3_5_moe", "mxfp4")])
def test_a_quantised_mtp_layer_drafts_like_its_dequantised_weights(tmp_path, family, scheme):
    folder = write_speculator(tmp_path / "model", family).folder
    accepted = []
    for model in (rewrite(folder, scheme), folder):
        engine = load(model, num_speculative_tokens=1)
        generate(engine, random_prompts(engine, (5, 9)), 24)
        accepted.append(list(engine.stats().accepted_by_position))
    assert accepted[0] == accepted[1]
    assert accepted[0][0] > 0


@pytest.mark.parametrize("quantization", ["fp8", "int4", *COMPRESSED_TENSORS])
def test_quantising_while_loading_gives_the_same_values_in_every_layout(tmp_path, quantization):
    # The dense layer is large enough that one rank quantises it on several threads.
    sizes = NARROW | {"num_hidden_layers": 1, "mlp_only_layers": [0], "intermediate_size": 2080}
    folder = write_checkpoint(tmp_path, **sizes)
    whole = answers_of(folder, quantization=quantization)
    assert_same_tokens(answers_of(folder, quantization=quantization, **TP4), whole)
    assert 1e-3 < (whole[0].claims()[1][0, 1:] - answers_of(folder)[0].claims()[1][0, 1:]).abs().mean() < 0.3


def test_a_checkpoint_in_the_requested_format_is_not_requantised(tmp_path):
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=1, **RAGGED)
    rewrite(folder, "modelopt", exceptions={"self_attn": None})
    assert_same_tokens(answers_of(folder, quantization="nvfp4"), answers_of(folder))


@pytest.mark.parametrize("scheme", COMPRESSED_TENSORS)
def test_weights_stay_packed(tmp_path, scheme):
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    kept = [load(folder, quantization=scheme).info().weight_bytes]
    rewrite(folder, scheme)
    declare(folder, declaration(scheme))
    kept += [load(folder, load_format=source).info().weight_bytes for source in ("auto", "dummy")]
    # NVFP4's per-row scale adds 2% at these widths.
    assert kept == pytest.approx([(folder / "model.safetensors").stat().st_size] * 3, rel=0.03)


@pytest.mark.parametrize("scheme", COMPRESSED_TENSORS)
def test_dummy_weights_are_the_same_in_every_layout(scheme):
    config = family_config(
        "qwen3_5_moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    )
    whole = answers_of(config | {"quantization_config": declaration(scheme)})
    assert_same_tokens(answers_of(config, quantization=scheme, **TP4), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", COMPRESSED_TENSORS)
def test_dummy_weights_are_the_same_on_both_back_ends(scheme):
    config = family_config("qwen3", hidden_size=416)
    on_cpu, on_gpu = (
        torch.stack(
            [answer.claims()[1][0, 1:] for answer in answers_of(config, quantization=scheme, **options)]
        )
        for options in ({}, {"device": "cuda", "dtype": "bfloat16"})
    )
    assert (on_cpu - on_gpu).abs().max() < 0.05


@pytest.mark.parametrize(
    ("stored", "quantization"), [("bf16", ""), ("fp8", ""), ("nvfp4", ""), ("fp8", "mxfp8")]
)
def test_ranks_that_read_only_their_columns_of_wide_rows_have_the_same_weights(
    tmp_path, stored, quantization
):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 16640, "num_hidden_layers": 1}
    folder = write_checkpoint(
        tmp_path / "model", "llama", storage="fp8" if stored == "fp8" else "bf16", **sizes
    )
    if stored == "nvfp4":
        rewrite(folder, stored)
    layouts = [{"quantization": quantization} | layout for layout in ({}, TP2)]
    assert_same_tokens(*(answers_of(folder, (7,), **layout) for layout in layouts))
    one, two = (
        load(folder, role=_core.Role.prefill, transport="local", **layout).info() for layout in layouts
    )
    assert one.handoff_settings == two.handoff_settings
