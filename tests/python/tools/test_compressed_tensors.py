"""Holds INT4 and the kinds of FP8 against the compressed-tensors package, as writer and as reader."""

import shutil

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from checkpoints import write_checkpoint
from int4 import dequantized_int4
from parity import assert_exact, assert_same_tokens, generate, random_prompts
from reference import build_model, load_reference, read_settings
from shunter import InvalidInput
from shunter.bench import driver
from shunter.quantize.convert import convert
from shunter.quantize.formats import Format

# Its presets, and what is changed in their weights.
SCHEMES = {
    "int4-32": ("W4A16", {"group_size": 32}),
    "int4-128": ("W4A16", {"actorder": "weight"}),
    "int4-channel": ("W4A16", {"strategy": "channel", "group_size": None}),
    "fp8-block": ("FP8_BLOCK", {}),
    "fp8-channel": ("FP8_DYNAMIC", {}),
    "fp8-tensor": ("FP8", {}),
}


def answers_of(folder, **options):
    engine = driver.load(
        folder, device="cpu", dtype="float32", kv_cache_memory_bytes=8 << 20, max_num_seqs=1, **options
    )
    return generate(engine, random_prompts(engine, [9]), 3)


def stored_tensors(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), "qwen3", num_hidden_layers=1)


def compress(source, folder, scheme):
    """Writes what llm-compressor would, and returns the package's own reading of it in float32."""
    preset, changes = SCHEMES[scheme]
    group = preset_name_to_scheme(preset, ["Linear"])
    weights = group.weights = type(group.weights)(**group.weights.model_dump() | changes)
    model = load_reference(source, torch.bfloat16)
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            shape = module.weight_scale.shape
            rows, columns = shape if len(shape) == 2 else (1, 1)
            parts = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scales = calculate_qparams(parts.amin((1, 3)), parts.amax((1, 3)), weights)[0]
            module.weight_scale.data = scales.view(shape)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    shutil.copy(source / "config.json", folder)
    compressor.update_config(folder)
    for module in model.modules():
        if hasattr(module, "weight_scale"):  # It multiplies in the type of the scales.
            module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    return {name: t.float() for name, t in model.state_dict().items() if name.endswith(".weight")}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_engine_serves_what_it_writes(source, tmp_path, capfd, scheme):
    decoded = compress(source, tmp_path / "model", scheme)
    capfd.readouterr()
    answers = answers_of(tmp_path / "model", tensor_parallel_size=3)
    assert capfd.readouterr().err == ""
    assert_exact(answers, build_model(read_settings(source), decoded, torch.float32, "cpu"))


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "fp8-tensor"])
def test_its_fp8_can_be_quantised_further(source, tmp_path, scheme):
    compress(source, tmp_path / "fp8", scheme)
    convert(str(tmp_path / "fp8"), tmp_path / "int4", Format.int4)
    assert_same_tokens(answers_of(tmp_path / "int4"), answers_of(tmp_path / "fp8", quantization="int4"))
    assert_same_tokens(
        answers_of(tmp_path / "fp8", quantization="fp8"), expected := answers_of(tmp_path / "fp8")
    )
    if scheme == "fp8-block":
        convert(str(tmp_path / "fp8"), tmp_path / "again", Format.fp8)
        assert_same_tokens(answers_of(tmp_path / "again"), expected)
    else:
        with pytest.raises(InvalidInput, match="is already FP8"):
            convert(str(tmp_path / "fp8"), tmp_path / "again", Format.fp8)


@pytest.mark.parametrize(("seed", "typical_error"), [(None, 0.092), (3, 0.135)])
def test_it_reads_the_int4_that_shunter_writes(source, tmp_path, seed, typical_error):
    convert(str(source), tmp_path, Format.int4, seed=seed)
    theirs = CompressedTensorsDequantizer(tmp_path).validate(stored_tensors(tmp_path))
    ours, original = dequantized_int4(stored_tensors(tmp_path)), stored_tensors(source)
    assert theirs.keys() == ours.keys() == original.keys()
    assert all(torch.equal(theirs[name], ours[name].bfloat16()) for name in ours)

    weights, rounded = (
        torch.cat([one[name].flatten() for name in ours if "_proj" in name]) for one in (original, ours)
    )
    errors = rounded - weights
    assert float(errors.norm() / weights.float().norm()) == pytest.approx(typical_error, rel=0.05)
    if seed is not None:
        assert abs(float(errors.mean())) < 4 * float(errors.std()) / len(errors) ** 0.5
