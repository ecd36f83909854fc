"""INT4, per-channel and per-tensor FP8, ModelOpt's mixed precision, and Kimi-K2.5."""

import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import family_config, write_checkpoint, write_json
from deepseek_v4 import write_v4
from int4 import ALL_INT4, EXPERTS_IN_INT4, WEIGHTS, dequantized_int4, to_int4
from microscaled import declare
from parity import Oracle, assert_exact, assert_same_tokens, generate, random_prompts
from published_formats import fp8_declaration, publish
from reference import load_reference
from shunter import InvalidInput, _core
from shunter.bench import driver
from shunter.model_info.facts import ModelInfo

TP2, TP4, DP2 = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 4}, {"data_parallel_size": 2}
# These widths are not multiples of a scale tile, of a block or of a vector load.
RAGGED = {"hidden_size": 160, "moe_intermediate_size": 96, "num_hidden_layers": 1}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "tie_word_embeddings": False,
}
# At TP 4 a rank has 64 columns of o_proj and 96 or 112 channels of the MLP, which start inside blocks.
NARROW = {"head_dim": 64, "num_hidden_layers": 1, "mlp_only_layers": [0], "intermediate_size": 416}
# As NVIDIA publishes Qwen3.6.
MIXED = {"_attn.(in_proj_qkv|in_proj_z|.*_proj)": "tensor", "lm_head": "modelopt"}
CASES = {
    "int4-ragged": ("qwen3_moe", "int4", RAGGED, {}, {}),
    "int4-mla-4x1": ("deepseek_v3", "int4", {}, TP4, {}),
    "int4-fused-experts": ("qwen3_5_moe", "int4", HYBRID, DP2, {}),
    "block": ("qwen3_moe", "block", {"num_hidden_layers": 1}, TP2, {}),
    "channel-ragged": ("qwen3_moe", "channel", RAGGED, {}, {"k_proj|experts.3.up": "tensor"}),
    "channel-mla-2x2": ("deepseek_v3", "channel", {}, TP2 | DP2, {}),
    "channel-fused-experts": ("qwen3_5_moe", "channel", HYBRID, {}, {"lm_head|expert_gate": "channel"}),
    "channel-split-blocks": ("qwen3_moe", "channel", NARROW, TP4, {"o_proj|up_proj": "tensor"}),
    "tensor-mla-4x1": ("deepseek_v3", "tensor", {}, TP4, {}),
    "tensor-fused-experts": ("qwen3_5_moe", "tensor", HYBRID | {"moe_intermediate_size": 96}, {}, {}),
    "mixed-precision": ("qwen3_5_moe", "modelopt", HYBRID | {"fused_experts": False}, TP2, MIXED),
}
SMALL = {"hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
MODULE = "model.layers.0.mlp.experts.5.up_proj."


def load(model, **options):
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "kv_cache_memory_bytes": 16 << 20}
    return driver.load(model, **settings | options)


def answers_of(model, lengths=(1, 33), **options):
    engine = load(model, **options)
    return generate(engine, random_prompts(engine, lengths), 4)


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_float32_is_exact(tmp_path, case):
    family, scheme, sizes, layout, exceptions = CASES[case]
    folder = write_checkpoint(tmp_path / "model", family, **sizes)
    decoded = publish(folder, scheme, exceptions=exceptions, shards=3)
    assert_exact(answers_of(folder, **layout), load_reference(decoded))


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["native", "portable", "blackwell"])
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_is_as_close_as_transformers(tmp_path, monkeypatch, case, kernels):
    monkeypatch.setenv("SHUNTER_KERNELS", kernels)
    family, scheme, sizes, layout, exceptions = CASES[case]
    folder = write_checkpoint(tmp_path / "model", family, **sizes)
    decoded = publish(folder, scheme, exceptions=exceptions)
    answers = answers_of(folder, (1, 7, 58, 65, 200), device="cuda", dtype="bfloat16", **layout)
    Oracle(decoded, "cuda").assert_close(answers, f"{case} {kernels}", rounds_inputs=scheme != "int4")


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("kimi"), "deepseek_v3", storage="int4", spelling="kimi_k25"
    )


@pytest.mark.parametrize("layout", [{}, TP4, {"data_parallel_size": 4}], ids=["1x1", "4x1", "1x4"])
def test_kimi_k25_is_exact_and_has_no_unknown_key(kimi, capfd, layout):
    answers = answers_of(kimi, **layout)
    assert capfd.readouterr().err == ""
    assert_exact(answers, load_reference(kimi))


@pytest.mark.parametrize("original_format", [True, False])
def test_kimi_k25_loads_as_transformers_saves_it(tmp_path, capfd, original_format):
    from transformers import Kimi_K25Config, Kimi_K25ForConditionalGeneration

    text = write_checkpoint(tmp_path / "text", "deepseek_v3")
    language_model = load_reference(text)
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Kimi_K25Config(
        text_config=language_model.config,
        vision_config=vision,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    model = Kimi_K25ForConditionalGeneration(config)
    model.model.language_model, model.lm_head = language_model.model, language_model.lm_head
    model.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    capfd.readouterr()
    answers = answers_of(tmp_path / "saved")
    assert capfd.readouterr().err == ""
    assert_same_tokens(answers, answers_of(text))


def test_kimi_k25_stays_packed_and_dummy_weights_take_the_same_memory(kimi):
    stored, dummy = (load(kimi, load_format=source).info().weight_bytes for source in ("auto", "dummy"))
    assert stored == dummy
    assert all(one.nbytes == one.elements * 4.5 / 8 for one in ModelInfo.of(kimi).moe.experts)
    assert_same_tokens(answers_of(kimi, quantization="int4"), answers_of(kimi))
    with pytest.raises(InvalidInput, match="quantization is nvfp4, but the checkpoint is already in int4"):
        load(kimi, quantization="nvfp4")


def formats_in(config, quantization):
    info = ModelInfo.of(config | {"quantization_config": quantization})
    layer = info.layers[-1]
    weights = (layer.attention.projections[0], layer.mlp.experts[0], layer.mlp.projections[0], info.head)
    return [str(weight.format) + "-only" * weight.weight_only for weight in weights]


def test_a_plan_gives_each_module_its_declared_format():
    config = family_config("qwen3_5_moe", head_dim=128, **HYBRID)
    layer = "model.language_model.layers.1"
    modules = {f"{layer}.self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qkvo"}
    modules |= {name: {"quant_algo": "W4A16_NVFP4"} for name in (f"{layer}.mlp.experts", "lm_head")}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": modules}
    globbed = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [f"{layer}.self_attn*"]}
    v4 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["mlp.gate"]}
    assert formats_in(config, mixed) == ["fp8", "nvfp4-only", "bf16", "nvfp4-only"]
    assert formats_in(config, globbed) == ["bf16", "nvfp4", "nvfp4", "bf16"]
    assert formats_in(config, EXPERTS_IN_INT4) == ["bf16", "int4-only", "bf16", "bf16"]
    assert formats_in(config | {"expert_dtype": "fp4"}, v4) == ["fp8", "mxfp4-only", "fp8", "bf16"]
    assert formats_in(config, fp8_declaration("channel", activations=False)) == [*["fp8-only"] * 3, "bf16"]


def test_a_pattern_of_modules_can_neither_hang_nor_refuse_a_plan(capfd):
    patterns = ["re:(.*)*(.*)*(.*)*!", "re:(?<!x)self_attn", "re:" + "(" * 100_000]
    assert (
        formats_in(family_config("qwen3_5_moe", **HYBRID), ALL_INT4 | {"ignore": patterns})[0] == "int4-only"
    )
    assert "ignore the pattern of modules re:(?<!x)self_attn" in capfd.readouterr().err


@pytest.mark.parametrize("declaration", [ALL_INT4, fp8_declaration("channel")], ids=["int4", "channel"])
def test_dummy_weights_are_the_same_in_every_layout(declaration):
    config = family_config("qwen3_moe", num_hidden_layers=1) | {"quantization_config": declaration}
    assert_same_tokens(answers_of(config, **TP4), answers_of(config))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for scheme in ("int4", "channel", "tensor"):
        publish(write_checkpoint(root / scheme, **SMALL), scheme)
    return root


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda scheme: shutil.copytree(originals / scheme, tmp_path / "model")


@pytest.mark.parametrize("scheme", ["int4", "channel", "tensor"])
def test_servers_that_hand_off_hash_all_tensors_alike_in_any_layout(copy_of, scheme):
    def settings(**layout):
        return load(folder, role=_core.Role.prefill, transport="local", **layout).info().handoff_settings

    folder = copy_of(scheme)
    original = settings()
    assert settings(**DP2) == original
    edit(folder, lambda tensors: tensors[MODULE + "weight_scale"].mul_(2))
    assert settings() != original


def test_int4_scales_may_be_negative_and_in_other_types(copy_of, capfd):
    def respell(tensors):
        for name in [name for name in tensors if name.endswith("_scale")]:
            tensors[name] = tensors[name].float() * (torch.arange(tensors[name].shape[1]) % 2 * 2 - 1)

    folder = copy_of("int4")
    edit(folder, respell)
    answers = answers_of(folder)
    assert "has type F32: INT4's scales are rounded to BF16" in capfd.readouterr().err
    assert_exact(answers, load_reference(folder))


def test_each_int4_tensor_may_have_any_whole_number_of_groups(copy_of):
    def regroup(tensors):
        for index, (name, weight) in enumerate(dequantized_int4(tensors).items()):
            if name not in tensors:
                tensors |= to_int4(name, weight, group=(32, 64, weight.shape[1])[index % 3])

    folder = copy_of("int4")
    edit(folder, regroup)
    assert_exact(answers_of(folder), load_reference(folder))


def with_element(value):
    return lambda t: t.index_put((torch.tensor(9), torch.tensor(t.shape[1] - 1)), t.new_tensor(value))


@pytest.mark.parametrize(
    ("scheme", "suffix", "change", "message"),
    [
        (
            "int4",
            "weight_scale",
            with_element(math.nan),
            "has NaN at row 9, column 3, but an INT4 scale must",
        ),
        ("int4", "weight_scale", with_element(-(2.0**34)), "has -1.71799e+10 at row 9, column 3"),
        (
            "int4",
            "weight_scale",
            lambda t: t.repeat(1, 2),
            "has shape [64, 8], but config.json implies [64, 4]",
        ),
        ("int4", "weight_scale", lambda t: t.to(torch.uint8), "has type U8, but must be BF16, F16 or F32"),
        (
            "int4",
            "weight_packed",
            lambda t: t.repeat(1, 2),
            "has shape [64, 32], but config.json implies [64, 16]",
        ),
        ("int4", "weight_zero_point", lambda _: torch.ones(8, 4, dtype=torch.int32), "is unexpected"),
        ("int4", "weight_g_idx", lambda _: torch.ones(128, dtype=torch.int32), "is unexpected"),
        ("channel", "weight_scale", with_element(-1.0), "has -1 at row 9, column 0"),
        ("channel", "weight_scale", lambda t: t[:32], "has shape [32, 1]"),
        ("tensor", "weight_scale", lambda t: t * math.inf, "has inf at row 0, column 0"),
        ("tensor", "weight_scale", lambda t: t.repeat(2), "has shape [2]"),
    ],
)
def test_a_broken_tensor_is_named(copy_of, scheme, suffix, change, message):
    folder = copy_of(scheme)
    edit(folder, lambda tensors: tensors.update({MODULE + suffix: change(tensors.get(MODULE + suffix))}))
    with pytest.raises(InvalidInput, match=re.escape(f"model.safetensors: {MODULE}{suffix} {message}")):
        load(folder)


def test_deepseek_v4_stays_packed_and_its_table_of_experts_is_checked(tmp_path):
    folder = write_v4(tmp_path, "fp8")
    assert load(folder).info().weight_bytes == load(folder, load_format="dummy").info().weight_bytes
    assert ModelInfo.of(folder).moe.experts[0].format == "mxfp4"
    name = "layers.0.ffn.gate.tid2eid"
    edit(folder, lambda tensors: tensors[name][9, 1].fill_(1000))
    with pytest.raises(InvalidInput, match=re.escape(f"{name} has 1000 at row 9, column 1")):
        load(folder)


def int4_with(**changes):
    return ALL_INT4 | {"config_groups": {"all": {"weights": WEIGHTS | changes}}}


def fp8_with(**changes):
    declared = fp8_declaration("block")
    declared["config_groups"]["all"]["weights"] |= changes
    return declared


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (int4_with(symmetric=False), "weights.symmetric is false, but Shunter has no zero points"),
        (int4_with(actorder="group"), 'weights.actorder is "group"'),
        (int4_with(actorder=True), "weights.actorder is true"),
        (int4_with(num_bits=8), "weights.num_bits is 8, but must be 4"),
        (int4_with(group_size=16), "weights.group_size is 16, but must be a power of two of at least 32"),
        (int4_with(strategy="tensor"), 'weights.strategy is "tensor"'),
        (fp8_with(block_structure=[64, 64]), "weights.block_structure is [64,64]"),
        (fp8_with(strategy="group"), 'weights.strategy is "group"'),
        (fp8_with(type="int"), 'weights.type is "int"'),
        ({"quant_method": "fp8", "expert_dtype": "int4"}, 'expert_dtype is "int4"'),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}},
            'quantized_layers.lm_head.quant_algo is "W4A8_AWQ"',
        ),
    ],
)
def test_a_scheme_with_other_arithmetic_is_refused_by_its_key(copy_of, quantization, message):
    folder = copy_of("int4")
    declare(folder, quantization)
    with pytest.raises(InvalidInput, match=re.escape(message)):
        load(folder)


def test_kimi_k25_refuses_another_language_model(kimi, tmp_path):
    config = json.loads((kimi / "config.json").read_text())
    config["text_config"]["model_type"] = "kimi_linear"
    write_json(tmp_path / "config.json", config)
    with pytest.raises(InvalidInput, match=re.escape('text_config.model_type is "kimi_linear"')):
        ModelInfo.of(tmp_path)


def test_int4_scales_that_could_cover_a_partial_group_are_refused(tmp_path):
    def regroup(tensors):
        tensors[MODULE + "weight_scale"] = tensors[MODULE + "weight_scale"][:, :2]  # 128 + 64, or 96 + 96

    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", **SMALL | {"hidden_size": 192})
    publish(folder, "int4")
    edit(folder, regroup)
    with pytest.raises(InvalidInput, match=r"weight_scale has shape"):
        answers_of(folder)
