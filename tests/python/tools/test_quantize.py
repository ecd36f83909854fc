"""What `shunter quantize` writes, as the engine and other programs read it."""

import hashlib
import json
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
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from checkpoints import family_config, save_checkpoint, to_fp8, write_checkpoint
from commands import run
from deepseek_v4 import write_v4
from drafting import write_speculator
from parity import assert_exact, generate, random_prompts
from reference import as_held_in_memory, build_model, load_reference, read_settings, read_tensors
from shunter import _core
from shunter.bench import driver
from shunter.quantize import plan
from shunter.quantize.convert import convert
from shunter.quantize.formats import Format
from tensor_shapes import tensor_shapes

MICROSCALED = [Format.mxfp8, Format.mxfp4, Format.nvfp4]
TYPICAL_ERRORS = {"fp8": 0.0265, "mxfp8": 0.0266, "mxfp4": 0.112, "nvfp4": 0.095}  # Of normal weights.
FEW_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}


def stored_tensors(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def decoded_by_shunter(folder, target):
    tensors = stored_tensors(folder)
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        weight = name.removesuffix("_scale")
        values = tensors.pop(weight if target == "mxfp8" else f"{weight}_packed")
        raw = [tensor.view(torch.uint8).numpy().tobytes() for tensor in (values, tensors.pop(name))]
        columns = values.shape[1] * (1 if target == "mxfp8" else 2)
        data = _core.decode_rows(*raw, "U8", columns, target, float(tensors.pop(f"{weight}_global_scale", 1)))
        tensors[weight] = torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, columns)
    return tensors


def write_fused_fp8(folder):
    tensors = stored_tensors(write_checkpoint(folder, storage="fp8", num_hidden_layers=1, **FEW_EXPERTS))
    scales = {
        name.removesuffix("_scale_inv"): tensors.pop(name) for name in list(tensors) if "_scale" in name
    }
    fused = as_held_in_memory(tensors) | {
        f"{name}_scale_inv": t for name, t in as_held_in_memory(scales).items()
    }
    save_file(fused, folder / "fused")
    (folder / "fused").replace(folder / "model.safetensors")
    return folder


def answers_of(folder, **options):
    engine = driver.load(folder, device="cpu", dtype="float32", cpu_threads=1, **options)
    return generate(engine, random_prompts(engine, [9]), 3)


def claims_of(folder, **options):
    return [(output.top_logprobs, output.draft) for output in answers_of(folder, **options)[0].outputs]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), num_hidden_layers=1, **FEW_EXPERTS)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """With the options that make the engine read all of each."""
    root = tmp_path_factory.mktemp("sources")
    drafts = {"num_speculative_tokens": 1}
    small = {"num_hidden_layers": 2, "num_experts_per_tok": 2}
    qwen = small | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
    deepseek = small | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
    granite = small | {"num_local_experts": 3, "intermediate_size": 160}  # Gate and up part inside a block.
    return {
        "fused": (write_speculator(root / "a", "qwen3_5_moe", num_experts=3, **qwen).folder, drafts),
        "block_fp8": (write_speculator(root / "b", "deepseek_v3", "fp8", **deepseek).folder, drafts),
        "granite": (write_checkpoint(root / "c", "granitemoe", storage="f32", **granite), {}),
        "fused_fp8": (write_fused_fp8(root / "e"), {}),
        "dense": (write_checkpoint(root / "d", "llama", storage="f16", shards=3), {}),
    }


@pytest.mark.parametrize("target", Format)
@pytest.mark.parametrize("kind", ["fused", "block_fp8", "fused_fp8", "granite", "dense"])
def test_it_gives_the_values_that_quantising_while_loading_does(sources, kind, target, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "CHUNK_VALUES", 1 << 15)
    folder, options = sources[kind]
    convert(str(folder), tmp_path, target, shard_bytes=1 << 20)
    assert claims_of(tmp_path, **options) == claims_of(folder, quantization=target.value, **options)


@pytest.mark.parametrize("target", [Format.fp8, Format.int4])
def test_deepseek_v4_keeps_its_compressors_and_its_table_of_experts(target, tmp_path):
    folder, output = write_v4(tmp_path / "source"), tmp_path / "output"
    convert(str(folder), output, target)
    assert claims_of(output) == claims_of(folder, quantization=target.value)
    before, after = stored_tensors(folder), stored_tensors(output)
    kept = [name for name in before if "compressor" in name or name.endswith("tid2eid")]
    assert kept
    assert all(torch.equal(before[name], after[name]) for name in kept)


@pytest.mark.parametrize("target", MICROSCALED)
def test_compressed_tensors_reads_the_same_values(sources, target, tmp_path):
    folder = sources["fused"][0]
    convert(str(folder), tmp_path, target)
    theirs = CompressedTensorsDequantizer(tmp_path).validate(stored_tensors(tmp_path))
    ours = decoded_by_shunter(tmp_path, target)
    assert theirs.keys() == ours.keys()
    for name, tensor in ours.items():
        # It decodes to BF16, which holds all of MX's values but rounds NVFP4's.
        torch.testing.assert_close(
            theirs[name].float(), tensor.float(), atol=0, rtol=2**-7 * (target == "nvfp4")
        )

    original = as_held_in_memory(stored_tensors(folder))
    held = as_held_in_memory(ours)
    assert held.keys() == original.keys()
    for name, tensor in original.items():
        error = float((held[name].float() - tensor.float()).norm() / tensor.float().norm())
        quantised = "proj" in name and not any(part in name for part in ("visual", "in_proj_a", "in_proj_b"))
        assert error == pytest.approx(TYPICAL_ERRORS[target] if quantised else 0, rel=0.1), name


@pytest.mark.parametrize("target", MICROSCALED)
def test_the_engine_serves_what_compressed_tensors_writes(sources, target, tmp_path):
    folder = sources["dense"][0]
    model = load_reference(folder)
    scheme = preset_name_to_scheme(f"{target.upper()}A16", ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]), show_progress=False
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.unflatten(1, (-1, scheme.weights.group_size))
            if target == "nvfp4":
                module.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
            outer = getattr(module, "weight_global_scale", None)
            module.weight_scale.data = calculate_qparams(
                groups.amin(2), groups.amax(2), scheme.weights, outer
            )[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    compressor.update_config(tmp_path)

    assert len(stored_tensors(tmp_path)) > len(stored_tensors(folder))
    expected = build_model(read_settings(folder), decoded_by_shunter(tmp_path, target), torch.float32, "cpu")
    assert_exact(answers_of(tmp_path), expected)


def test_an_fp8_head_is_decoded_for_a_format_that_cannot_declare_it(source, tmp_path):
    tensors = stored_tensors(source)
    tensors["lm_head.weight"], tensors["lm_head.weight_scale_inv"] = to_fp8(
        tensors["lm_head.weight"].float(), None
    )
    folder = save_checkpoint(tmp_path / "source", read_settings(source), tensors, "fp8")
    convert(str(folder), tmp_path / "out", Format.mxfp8)
    written = stored_tensors(tmp_path / "out")
    assert "lm_head.weight_scale_inv" not in written
    assert torch.equal(written["lm_head.weight"], read_tensors(folder)["lm_head.weight"].bfloat16())


def test_projections_that_vllm_joins_share_a_global_scale(source, tmp_path):
    convert(str(source), tmp_path, Format.nvfp4)
    weights, written = stored_tensors(source), stored_tensors(tmp_path)
    attention = [f"self_attn.{part}_proj" for part in "qkv"]
    experts = [[f"mlp.experts.{index}.{part}_proj" for part in ("gate", "up")] for index in range(3)]
    for group in (attention, *experts, ["self_attn.o_proj"]):
        names = [f"model.layers.0.{module}.weight" for module in group]
        peak = max(float(weights[name].abs().max()) for name in names)
        assert [float(written[f"{name}_global_scale"]) for name in names] == pytest.approx(
            [448 * 6 / peak] * len(names)
        )


def test_the_command_reports_the_true_error_and_copies_small_files(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "LICENSE").write_text("Free.")
    (folder / "pytorch_model.bin").write_text("Stale.")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    output = tmp_path / "new" / "fp8"
    report = json.loads(run("quantize", folder, output, "--format", "fp8", "--json").stdout)

    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    copied = {"LICENSE", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    made = {"config.json", "model.safetensors.index.json", "model-00001-of-00001.safetensors"}
    assert {path.name for path in output.iterdir()} == copied | made
    assert all((output / name).read_bytes() == before[folder / name] for name in copied)
    declared = json.loads((output / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.0.mlp.gate"} <= set(declared["modules_to_not_convert"])

    exact, rounded = read_tensors(folder), read_tensors(output)
    weights = torch.cat([exact[name].flatten() for name in exact if "_proj" in name]).double()
    errors = torch.cat([rounded[name].flatten() for name in exact if "_proj" in name]) - weights
    [layer] = report["layers"]
    assert (layer["layer"], layer["weights"]) == ("model.layers.0", len(weights))
    assert layer["relative_error"] == pytest.approx(float(errors.norm() / weights.norm()))
    assert layer["relative_error"] < layer["worst_relative_error"] < 1.1 * TYPICAL_ERRORS["fp8"]


def test_stochastic_rounding_does_not_depend_on_how_the_work_is_cut(source, tmp_path, monkeypatch):
    flags = ("--format", "nvfp4", "--rounding", "stochastic", "--seed", 5)
    assert "model.layers.0" in run("quantize", source, tmp_path / "whole", *flags).stdout
    monkeypatch.setattr(plan, "CHUNK_VALUES", 1)
    convert(str(source), tmp_path / "cut", Format.nvfp4, seed=5)
    whole, cut = (next((tmp_path / name).glob("*.safetensors")).read_bytes() for name in ("whole", "cut"))
    assert whole == cut


# Checkpoints outlive releases. If one of these changes, keep the engine reading the old layout too.
GOLDEN = {
    ("fp8", None): "bfe4cb3d273ad6db",
    ("fp8", 7): "158f839f87869c28",
    ("mxfp8", None): "9d1b5a9193d4de73",
    ("mxfp8", 7): "66173a6bc154a54a",
    ("mxfp4", None): "fff2c8319e512796",
    ("mxfp4", 7): "d4e7f98e724a5c81",
    ("nvfp4", None): "b0a8d6433eafd90f",
    ("nvfp4", 7): "7db6c333a43e6ef8",
    ("int4", None): "82a369a402984504",
    ("int4", 7): "824a2ff9fad36188",
}


@pytest.mark.parametrize(("target", "seed"), GOLDEN)
def test_the_bytes_stay_the_same(target, seed, tmp_path):
    config = family_config(
        "qwen3_moe", hidden_size=64, moe_intermediate_size=64, num_hidden_layers=1, **FEW_EXPERTS
    )
    tensors = {}
    for name, shape in tensor_shapes(config, fused_experts=True).items():
        # Unlike a library's generators, this one is the same in every release.
        draws = hashlib.shake_128(name.encode()).digest(2 * torch.Size(shape).numel())
        tensors[name] = (torch.frombuffer(bytearray(draws), dtype=torch.int16) / 2**18).bfloat16().view(shape)
    convert(
        str(save_checkpoint(tmp_path / "source", config, tensors)),
        tmp_path / "out",
        Format(target),
        seed=seed,
    )
    declared = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    files = sorted((tmp_path / "out").glob("model*"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files) + json.dumps(declared).encode())
    assert digest.hexdigest()[:16] == GOLDEN[target, seed]


def test_deepseeks_encoder_goes_along(tmp_path):
    folder = write_checkpoint(tmp_path / "source", num_hidden_layers=1)
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv32.py").write_text("WORDS = 'kept'")
    run("quantize", folder, tmp_path / "out", "--format", "fp8")
    assert (tmp_path / "out/encoding/encoding_dsv32.py").read_text() == "WORDS = 'kept'"
