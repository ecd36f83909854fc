"""The error for a bad MXFP8, MXFP4 or NVFP4 checkpoint names the fault, the file and the tensor."""

import functools
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import family_config, write_checkpoint, write_json
from microscaled import MODELOPT, config_group, declaration, declare, rewrite
from shunter import InvalidInput
from shunter.bench import driver

SMALL = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
MODULE = "model.layers.0.mlp.experts.5.up_proj."


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @functools.cache
    def original(scheme):
        folder = tmp_path_factory.mktemp(scheme) / "model"
        write_checkpoint(folder, storage="fp8" if scheme == "fp8" else "bf16", **SMALL)
        if scheme not in ("bf16", "fp8"):
            rewrite(folder, scheme)
        return folder

    return original


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda scheme: shutil.copytree(originals(scheme), tmp_path / "model")


def assert_refused(model, message, **options):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        driver.load(model, device="cpu", max_num_seqs=1, kv_cache_memory_bytes=1 << 20, **options)


def change(folder, suffix, edit):
    tensors = load_file(folder / "model.safetensors")
    if (changed := edit(tensors.pop(MODULE + suffix, None))) is not None:
        tensors[MODULE + suffix] = changed.contiguous()
    save_file(tensors, folder / "model.safetensors")


def with_code(code):
    def edit(tensor):
        tensor.view(torch.uint8)[9, 1] = code
        return tensor

    return edit


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


def removed(_tensor):
    return None


@pytest.mark.parametrize(
    ("scheme", "suffix", "edit", "message"),
    [
        ("mxfp8", "weight", with_code(0xFF), "has NaN at row 9, column 1"),
        ("mxfp8", "weight_scale", with_code(255), "has NaN at row 9, column 1"),
        ("mxfp8", "weight_scale", removed, "is missing"),
        ("mxfp8", "weight_scale", torch.Tensor.float, "has type F32, but in mxfp8 must be U8 or F8_E8M0"),
        (
            "mxfp4",
            "weight_scale",
            with_code(161),
            "has 2^34 at row 9, column 1, but an MX scale must be at most",
        ),
        ("mxfp4", "weight_scale", torch.t, "has shape [2, 32], but config.json implies [32, 2]"),
        (
            "mxfp4",
            "weight_packed",
            lambda t: t[:, :16],
            "has shape [32, 16], but config.json implies [32, 32]",
        ),
        ("mxfp4", "weight_packed", torch.Tensor.half, "has type F16, but must be U8"),
        ("mxfp4", "weight_zero_point", lambda _: torch.ones(32, 2), "is unexpected"),
        ("nvfp4", "weight_scale", with_code(0x7F), "has NaN at row 9, column 1"),
        ("nvfp4", "weight_scale", with_code(0xB8), "has -1 at row 9, column 1"),
        ("nvfp4", "weight_global_scale", filled(0), "is 0, but must be finite and far enough above 0"),
        ("nvfp4", "weight_global_scale", filled(math.inf), "is inf"),
        ("nvfp4", "weight_global_scale", removed, "is missing"),
        ("nvfp4", "weight_global_scale", lambda t: t.repeat(2), "has shape [2]"),
        ("modelopt", "weight_scale_2", filled(math.nan), "is NaN"),
        ("modelopt", "weight_scale_2", filled(-2), "is -2"),
        ("modelopt", "weight_scale_2", removed, "is missing"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(64), "is unexpected"),
        ("fp8", "weight_scale_inv", filled(math.inf), "has inf at row 0, column 0"),
        ("bf16", "weight", lambda t: t.to(torch.uint8), "has type U8, but must be BF16, F16 or F32"),
    ],
)
def test_a_broken_tensor_is_named(copy_of, scheme, suffix, edit, message):
    folder = copy_of(scheme)
    change(folder, suffix, edit)
    assert_refused(folder, f"model.safetensors: {MODULE}{suffix} {message}")


def with_weights(**changes):
    group = {"weights": config_group("mxfp4")["weights"] | changes}
    return declaration("mxfp4") | {"config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (
            declaration("mxfp4") | {"format": "int-quantized"},
            'format is "int-quantized", but Shunter supports',
        ),
        (declaration("mxfp4") | {"format": "mixed-precision"}, 'format is "mixed-precision"'),
        (with_weights(group_size=16), "config_groups.group_0.weights.group_size is 16, but must be 32"),
        (with_weights(symmetric=False), "config_groups.group_0.weights.symmetric is false"),
        (declaration("mxfp4") | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
    ],
)
def test_an_unknown_scheme_is_named(copy_of, quantization, message):
    folder = copy_of("mxfp4")
    declare(folder, quantization)
    assert_refused(folder, f"config.json: quantization_config.{message}")


def test_an_unknown_scheme_in_hf_quant_config_is_named(copy_of):
    folder = copy_of("modelopt")
    write_json(folder / "hf_quant_config.json", {"quantization": MODELOPT | {"quant_algo": "INT4_AWQ"}})
    assert_refused(folder, 'hf_quant_config.json: quantization.quant_algo is "INT4_AWQ"')


def test_gate_and_up_must_share_a_format(copy_of):
    folder = copy_of("bf16")
    rewrite(folder, "nvfp4", exceptions={"up_proj": "mxfp4"})
    assert_refused(
        folder, "gate_proj has type nvfp4, but is multiplied together with up_proj, which has type mxfp4"
    )


def test_groups_must_divide_a_row(tmp_path):
    sizes = SMALL | {"moe_intermediate_size": 48}
    message = "down_proj.weight has rows of 48 values, which the groups of 32 in mxfp4 do not divide"
    folder = write_checkpoint(tmp_path / "model", **sizes)
    assert_refused(folder, message, quantization="mxfp4")
    assert_refused(family_config("qwen3_moe", **sizes), message, quantization="mxfp4")
    rewrite(folder, "mxfp4", exceptions={"down_proj": None})
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.experts.0.down_proj.weight"] = torch.zeros(64, 24, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    assert_refused(folder, message)


@pytest.mark.parametrize("quantization", ["fp8", "mxfp4", "nvfp4"])
def test_a_weight_that_is_not_finite_cannot_be_quantised(copy_of, quantization):
    folder = copy_of("bf16")
    change(
        folder, "weight", lambda t: t.index_put((torch.tensor(9), torch.tensor(33)), t.new_tensor(math.nan))
    )
    assert_refused(
        folder, f"model.safetensors: {MODULE}weight has NaN at row 9, column 33", quantization=quantization
    )


def test_a_microscaled_checkpoint_is_not_quantised_again(copy_of):
    folder = copy_of("mxfp8")
    assert_refused(
        folder, "quantization is nvfp4, but the checkpoint is already in mxfp8", quantization="nvfp4"
    )
    assert_refused(folder, 'quantization is "awq", but must be one of fp8, mxfp8', quantization="awq")
    declare(folder, None)
    assert_refused(
        folder, "q_proj.weight is in mxfp8, which cannot be quantised again to fp8", quantization="fp8"
    )
