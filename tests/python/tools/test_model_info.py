"""The engine's description of a model is all that the planner and the benchmarks know of its family."""

import ast
import json
import math
from pathlib import Path

import pytest

import shunter
from checkpoints import FAMILIES, SPARSE_FAMILIES, family_config, with_vision
from plans import layout_of, planned, write_config
from shunter._core import InvalidInput
from shunter.bench import driver
from shunter.bench.floors import step_work, uniformly_touched
from shunter.model_info.configs import each_kind_of_layer, first_layers, read_config, undamped
from shunter.model_info.facts import BlockKind, ModelInfo, WeightRole
from shunter.model_info.formats import Format
from shunter.model_info.presets import BLOCK_FP8, PRESETS
from shunter.model_info.settings import Features, Layout
from shunter.plan.search.model import Model
from tensor_shapes import tensor_shapes

PACKAGE = Path(shunter.__file__).parent
SMALL_ENGINE = {"device": "cpu", "cpu_threads": 1, "max_num_seqs": 2, "max_num_batched_tokens": 16}


@pytest.mark.parametrize("family", FAMILIES | SPARSE_FAMILIES)
def test_the_layers_hold_exactly_the_matrices_of_the_checkpoint(family):
    config = family_config(family)
    shapes = tensor_shapes(config, False)
    for index, layer in enumerate(ModelInfo.of(config).layers):
        stored = [shape for name, shape in shapes.items() if f"model.layers.{index}." in name]
        described = [*layer.attention.weights, *layer.mlp.weights]
        assert sum(one.elements for one in described) == sum(math.prod(s) for s in stored if len(s) > 1)


@pytest.mark.parametrize("family", FAMILIES | SPARSE_FAMILIES)
def test_a_family_is_planned_with_the_memory_that_the_engine_takes(family, tmp_path):
    config = family_config(family) | BLOCK_FP8
    folder, model = write_config(tmp_path, config), ModelInfo.of(config)
    engine = driver.load(config, kv_cache_memory_bytes=5 * model.page_bytes, **SMALL_ENGINE)
    info = engine.info()
    engine.close()
    assert info.kv_cache_tokens == 5 * model.page_tokens
    assert model.kv_bytes_per_token * model.page_tokens == model.page_bytes

    plan = planned(folder, "--gpus", 2, "--traffic", "500:100")
    assert layout_of(plan, 1, 1)["weight_bytes"] == info.weight_bytes
    assert plan["best"]["requests_per_second"] > 0


@pytest.mark.parametrize("family", FAMILIES | SPARSE_FAMILIES)
def test_a_familys_floor_reads_each_weight_once_when_every_expert_is_touched(family):
    config = family_config(family)
    model = ModelInfo.of(config)
    work = step_work(model, 1, 1000, 0, uniformly_touched(model, 1, 1000))
    state_bytes = 2 * 4 * sum(layer.attention.state_elements for layer in model.layers)
    stored = sum(math.prod(shape) for shape in tensor_shapes(config, False).values() if len(shape) > 1)
    looked_up = 0 if config["tie_word_embeddings"] else config["vocab_size"] * config["hidden_size"]
    # A convolution's few weights are held in float32.
    assert work.bytes - state_bytes == pytest.approx(2 * (stored - looked_up), rel=0.005)


@pytest.mark.parametrize("family", FAMILIES | SPARSE_FAMILIES)
def test_a_family_can_be_cut_for_the_benchmarks_check(family):
    config = family_config(family, num_hidden_layers=7, layer_types=None)
    whole = ModelInfo.of(config)
    assert set(ModelInfo.of(each_kind_of_layer(config)).blocks) == set(whole.blocks)
    assert ModelInfo.of(first_layers(undamped(config), 5)).layers == whole.layers[:5]


@pytest.mark.parametrize("family", FAMILIES | SPARSE_FAMILIES)
def test_a_shortened_model_needs_the_same_scratch_memory(family, tmp_path):
    folder = write_config(tmp_path, family_config(family, num_hidden_layers=7, layer_types=None))
    model = Model.read(str(folder), Features(num_speculative_tokens=1))
    assert len(model.shortened.layers) < 7
    for layout in filter(model.info.fits, (Layout(1, 1), Layout(2, 1), Layout(1, 2))):
        whole, shortened = model.info.shard(layout), model.shortened.shard(layout)
        assert shortened.scratch_bytes(300, 9) == whole.scratch_bytes(300, 9)


@pytest.mark.parametrize(("tokens", "context"), [(1, 1000), (1, 65536), (3, 2049), (9000, 9000), (500, 7200)])
def test_a_floor_counts_the_indexers_keys_and_only_the_chosen_tokens(tokens, context):
    chosen, keys = ModelInfo.of(first_layers(PRESETS["deepseek-v3.2-fp8"], 1)).layers[0].attention.reads
    seen = range(context - tokens + 1, context + 1)
    assert (chosen.entry_bytes, keys.entry_bytes, keys.multiplies_in_fp8) == (2 * 576, 128 + 4, True)
    assert chosen.entries(context, tokens) == min(context, 2048 + tokens - 1)
    assert keys.entries(context, tokens) == (context if context > 2048 else 0)
    assert keys.macs(context, tokens) == sum(64 * 128 * count for count in seen if count > 2048)
    assert chosen.macs(context, tokens) == sum(128 * 1088 * min(count, 2048) for count in seen)
    # Up to some length, attending to all tokens in the expanded form and masking takes less arithmetic.
    cheaper = sum(128 * min(320 * count, 1088 * 2048) for count in seen)
    assert chosen.macs(context, tokens, may_expand=True) == pytest.approx(cheaper)


def test_only_layers_with_an_indexer_cache_its_keys():
    layers = ModelInfo.of(first_layers(PRESETS["glm-5.2-fp8"], 7)).layers
    assert [layer.attention.kv_bytes_per_token - 2 * 576 for layer in layers] == [132] * 3 + [0] * 3 + [132]


def test_a_multimodal_config_is_cut_inside_its_language_model(tmp_path):
    nested, _ = with_vision(family_config("qwen3_5"), {})
    cut = undamped(first_layers(read_config(write_config(tmp_path, nested)), 2))
    model, tied = ModelInfo.of(cut), ModelInfo.of(first_layers(nested, 2))
    assert [layer.attention.kind for layer in model.layers] == [BlockKind.GDN, BlockKind.GQA]
    assert model.weight_bytes - tied.weight_bytes == model.head.nbytes


def test_a_config_that_is_read_keeps_modelopts_format(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert ModelInfo.of(read_config(write_config(tmp_path, family_config("qwen3")))).format is Format.NVFP4


def test_a_shard_has_its_part_of_the_heads_and_experts():
    whole = ModelInfo.of(family_config("deepseek_v3"), Features("fp8", num_speculative_tokens=1))
    shard = whole.shard(Layout(2, 2))
    assert [layer.mlp.kind for layer in shard.layers] == [BlockKind.DENSE, BlockKind.MOE]
    assert (shard.shape.experts, shard.local_experts) == (12, 3)
    attention = shard.layers[0].attention
    assert (attention.kind, attention.kv_bytes_per_token) == (BlockKind.MLA, 512 + 2 * 64)
    assert 2 * attention.macs_per_pair == whole.layers[0].attention.macs_per_pair
    # With several DP ranks, each rank holds the whole shared expert.
    assert shard.moe.projections == whole.moe.projections
    assert [(one.outputs, one.inputs) for one in shard.moe.with_role(WeightRole.GATING)] == [(12, 256)]
    assert shard.draft_layers == shard.layers[1:]
    assert sum(one.elements for one in shard.draft_input) == 2 * 256 * 256


def test_a_weight_has_the_format_that_it_is_held_in():
    """MLA's key projection is read transposed, which microscaled groups do not allow."""
    attention = ModelInfo.of(family_config("deepseek_v3"), quantization="mxfp8").layers[0].attention
    assert sorted(one.format for one in attention.projections) == [Format.BF16] + [Format.MXFP8] * 4


def test_only_a_config_that_counts_drafting_layers_has_its_own():
    has_own = {name: ModelInfo.of(first_layers(PRESETS[name], 1)).has_own_draft_layer for name in PRESETS}
    assert {name.split("-")[0] for name, has in has_own.items() if has} == {"deepseek", "glm", "qwen3.5"}
    assert not ModelInfo.of(PRESETS["qwen3.5-35b-fp8"] | {"mtp_num_hidden_layers": 0}).has_own_draft_layer


def test_impossible_questions_are_refused():
    model = ModelInfo.of(family_config("qwen3_moe"))
    assert not model.fits(Layout(3, 1))
    with pytest.raises(InvalidInput, match="tensor_parallel_size is 3"):
        model.shard(Layout(3, 1))
    with pytest.raises(InvalidInput, match="not a layout"):
        model.fits(Layout(0, 1))
    with pytest.raises(InvalidInput, match="cannot decode 9 sequences"):
        model.scratch_bytes(8, 9)
    assert model.scratch_bytes(512, 8) > model.scratch_bytes(8, 8) > 0


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"head_dim": 96}),
        ("qwen3_moe", {"num_experts": 513}),
        ("qwen3_moe", {"num_attention_heads": 17}),
        ("qwen3_moe", {"num_experts": 64, "num_experts_per_tok": 33}),
        ("qwen3_moe", {"vocab_size": 400_001}),
        ("deepseek_v3", {"kv_lora_rank": 256}),
        ("deepseek_v32", {"index_n_heads": 48}),
        ("glm_moe_dsa", {"index_topk": 2049}),
        ("qwen3_5", {"linear_key_head_dim": 64}),
    ],
)
def test_the_planner_and_the_gpu_refuse_the_same_shapes(family, change, on_gpu, tmp_path):
    config = family_config(family, **change)
    with pytest.raises(InvalidInput, match="CUDA back end"):
        driver.load(config, device="cuda") if on_gpu else Model.read(str(write_config(tmp_path, config)))


def strings_in(file):
    tree = ast.parse(file.read_text())
    return {
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def test_the_planner_and_the_benchmarks_name_no_family_and_no_config_key():
    configs = [*PRESETS.values(), *map(family_config, FAMILIES)]
    forbidden = {*FAMILIES, *(config["model_type"] for config in configs)}
    forbidden |= {key for config in configs for key in config} | {"text_config"}
    files = [*PACKAGE.glob("plan/**/*.py"), *PACKAGE.glob("bench/**/*.py"), PACKAGE / "model_info/facts.py"]
    assert len(files) > 40
    assert {file.name: named for file in files if (named := strings_in(file) & forbidden)} == {}
