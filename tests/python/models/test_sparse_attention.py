"""Compares DeepSeek-V3.2 and GLM-5 with transformers, at contexts of several times their top k."""

import json
import shutil
from functools import cache, partial

import pytest
import torch

from checkpoints import SPARSE_FAMILIES, family_config, write_checkpoint, write_json
from drafting import DraftReference, is_accepted, is_rejected, write_speculator
from parity import (
    FLOAT32_TOLERANCE,
    assert_exact,
    assert_same_tokens,
    errors,
    generate,
    random_prompts,
    rounded_to_fp8,
    scores,
)
from reference import load_reference
from schedules import SCHEDULES
from serving import COMPLETIONS, deploy
from shunter import InvalidInput
from shunter.bench import driver
from shunter.model_info.configs import each_kind_of_layer
from shunter.model_info.presets import DEEPSEEK_V3_2, GLM_5_2
from sparse_oracle import SparseOracle

# One passes the top k while it decodes, and one a page's end. With these prompts no two scores at a cut are
# within 30 times float32's rounding of each other, so every CPU makes transformers' choice.
LENGTHS = (1, 35, 58, 140)
NEW_TOKENS = 12
TWO_NODES = {"data_parallel_size": 2, "ranks_per_node": 1, "transport": "local"}
LAYOUTS = {
    "1x1": {},
    "4x1": {"tensor_parallel_size": 4},
    "1x4": {"data_parallel_size": 4},
    "micro-batches": TWO_NODES | {"enable_dbo": True, "dbo_decode_token_threshold": 2},
}

gpu = pytest.mark.gpu
every_family = pytest.mark.parametrize("family", SPARSE_FAMILIES)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(
        lambda family, storage="bf16": write_speculator(tmp_path_factory.mktemp(family), family, storage)
    )


@pytest.fixture(scope="module")
def plain_answers(model):
    return cache(lambda family: answers_of(model(family).engine(0)))


@pytest.fixture(scope="module")
def oracle(model):
    return cache(lambda family, storage, device: SparseOracle(model(family, storage).folder, device))


def answers_of(engine, lengths=LENGTHS, new_tokens=NEW_TOKENS):
    return generate(engine, random_prompts(engine, lengths), new_tokens)


def assert_as_if_alone(answers, engine):
    """In float32, a token's log-probabilities depend only on the tokens before it, to the last bit."""
    for answer in answers:
        request = driver.request(answer.prompt + answer.tokens[:-1], max_tokens=1, top_logprobs=5)
        [[alone]] = driver.complete(engine, [request])
        assert alone.top_logprobs == answer.outputs[-1].top_logprobs[:5]


@every_family
def test_float32_is_exact(model, plain_answers, family):
    assert_exact(plain_answers(family), load_reference(model(family).folder))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v32", {"index_n_heads": 24, "index_head_dim": 64, "index_topk": 7}),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "full"]}),
        ("glm_moe_dsa", {"index_topk_pattern": "FSS"}),
        ("glm_moe_dsa", {"index_topk_pattern": ["full", "shared", "full"], "qk_rope_head_dim": 32}),
        ("glm_moe_dsa", {"index_skip_topk_offset": 1}),
        ("glm_moe_dsa", {"mlp_layer_types": ["sparse", "dense", "sparse"], "first_k_dense_replace": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_settings_are_obeyed_with_fp8_weights(tmp_path, family, settings):
    folder = write_checkpoint(tmp_path, family, storage="fp8", **settings)
    engine = driver.load(folder, device="cpu", dtype="float32", kv_cache_memory_bytes=8 << 20, max_num_seqs=2)
    assert_exact(answers_of(engine, [50], 4), load_reference(folder))


def test_a_config_can_choose_the_other_familys_rotation(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v32")
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"model_type": "glm_moe_dsa"})
    reference = load_reference(folder)
    write_json(folder / "config.json", config | {"indexer_rope_interleave": True})
    engine = driver.load(folder, device="cpu", dtype="float32", kv_cache_memory_bytes=8 << 20, max_num_seqs=2)
    assert_exact(answers_of(engine, [50], 4), reference)


def test_an_fp8_cache_rounds_only_the_latents(model):
    glm = model("glm_moe_dsa")
    answers = answers_of(glm.engine(0, kv_cache_dtype="fp8"), LENGTHS[:3])
    reference = load_reference(glm.folder)
    unrounded = torch.cat(errors(answers, scores(reference, answers)))
    # transformers caches these families' expanded keys and values, so its cache cannot do the rounding.
    for layer in reference.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, out: rounded_to_fp8(out, 1.0))
    rounded = torch.cat(errors(answers, scores(reference, answers)))
    assert rounded.median() < unrounded.median() / 10


@pytest.mark.parametrize(
    "fault",
    [
        {"indexer_types": ["shared", "full", "full"]},
        {"indexer_types": ["full", "full"]},
        {"indexer_types": ["full", "none", "full"]},
        {"index_topk_pattern": "FSX"},
        {"index_skip_topk_offset": 0},
        {"mlp_layer_types": ["dense", "hash_moe", "sparse"]},
        {"layer_types": ["full_attention"] * 3},
        {"moe_router_dtype": "bfloat16"},
        {"index_head_dim": 96},
        {"index_head_dim": 32},
        {"index_topk": 0},
        {"q_lora_rank": None},
        {"index_topk": 40, "model_type": "deepseek_v3"},
    ],
    ids=str,
)
def test_a_setting_that_would_be_misread_is_refused(fault):
    with pytest.raises(InvalidInput, match=rf"config.json: {next(iter(fault))}\S* is"):
        driver.load(family_config("glm_moe_dsa", **fault), device="cpu")


@pytest.mark.parametrize("layout", [name for name, options in LAYOUTS.items() if options])
@every_family
def test_no_layout_changes_a_token(model, plain_answers, family, layout):
    assert_same_tokens(answers_of(model(family).engine(0, **LAYOUTS[layout])), plain_answers(family))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("family", "drafts"), [("deepseek_v32", 0), ("glm_moe_dsa", 2)])
def test_no_schedule_changes_a_token(model, family, drafts, schedule):
    answers = schedule(partial(model(family).engine, drafts))
    assert_as_if_alone(answers[-3:], model(family).engine(0, enable_prefix_caching=False))


@pytest.mark.parametrize(("family", "layout"), [("deepseek_v32", "1x1"), ("glm_moe_dsa", "micro-batches")])
def test_drafts_are_exact_and_change_no_token(model, plain_answers, family, layout):
    answers = answers_of(model(family).engine(3, **LAYOUTS[layout]))
    assert_same_tokens(answers, plain_answers(family))
    outputs = [output for answer in answers for output in answer.outputs]
    assert any(map(is_accepted, outputs))
    assert any(map(is_rejected, outputs))
    reference = DraftReference(model(family))
    for answer in answers[:3]:
        tokens, logprobs = zip(*(output.draft for output in answer.outputs if output.draft), strict=True)
        expected = reference.logprobs(answer).gather(1, torch.tensor(tokens)[:, None])[:, 0]
        assert logprobs == pytest.approx(expected.tolist(), abs=FLOAT32_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("glm_moe_dsa", "cpu"),
        pytest.param("deepseek_v32", "cpu", marks=pytest.mark.soak),
        *(pytest.param(family, "cuda", marks=gpu) for family in SPARSE_FAMILIES),
    ],
)
def test_a_decoder_gets_the_indexers_cache_from_a_prefiller(model, family, device):
    dtype = "float32" if device == "cpu" else "bfloat16"
    lengths = [140] * (4 if device == "cpu" else 32)
    expected = answers_of(model(family).engine(0), lengths, 1)
    flags = ("--dtype", dtype, "--kv-cache-memory-bytes", 16 << 20, "--max-num-seqs", 8)
    body = {"prompt": [one.prompt for one in expected], "max_tokens": 1, "temperature": 0, "logprobs": 20}
    with deploy(model(family).folder, (*flags, "-tp", 2), (*flags, "-dp", 4), device) as pair:
        choices = pair.router.post(COMPLETIONS, body)["choices"]
    # The decoder runs each prompt's last token itself.
    best = [choice["logprobs"]["token_logprobs"][0] for choice in choices]
    wanted = [one.outputs[0].top_logprobs[0][1] for one in expected]
    if device == "cpu":
        assert best == pytest.approx(wanted, abs=FLOAT32_TOLERANCE)
        return
    # Rounding changes a choice now and then, so the yardstick is one GPU engine's error against float32.
    alone = [
        one.outputs[0].top_logprobs[0][1] for one in answers_of(model(family).engine(0, device), lengths, 1)
    ]
    handed, own = ((torch.tensor(run) - torch.tensor(wanted)).abs().median() for run in (best, alone))
    assert handed <= 3 * own


@pytest.mark.parametrize(
    ("family", "storage", "device", "layout", "drafts"),
    [
        ("deepseek_v32", "bf16", "cpu", "1x1", 0),
        ("glm_moe_dsa", "fp8", "cpu", "4x1", 0),
        *(
            pytest.param(family, storage, "cuda", layout, drafts, marks=gpu)
            for family in SPARSE_FAMILIES
            for storage in ("bf16", "fp8")
            for layout, drafts in (("1x1", 0), ("1x1", 3), ("4x1", 1), ("1x4", 0), ("micro-batches", 2))
        ),
    ],
)
def test_bfloat16_is_as_close_as_transformers(model, oracle, family, storage, device, layout, drafts):
    engine = model(family, storage).engine(drafts, device, dtype="bfloat16", **LAYOUTS[layout])
    answers = answers_of(engine, (*LENGTHS, 300 if device == "cuda" else 90), 24)
    rounds_inputs = storage == "fp8" and device == "cuda"
    judge = oracle(family, storage, device)
    judge.assert_close(answers, f"{family} {storage} {device} {layout}", rounds_inputs)
    if not rounds_inputs and layout == "1x1":
        with judge.choosing_the_worst(), pytest.raises(AssertionError):
            judge.assert_close(answers, "with a planted fault")


@gpu
@pytest.mark.parametrize(
    ("kernels", "options"), [("portable", {}), ("blackwell", {}), ("native", {"max_num_batched_tokens": 100})]
)
@every_family
def test_a_conversation_on_any_kernels_is_as_close_as_transformers(
    model, oracle, monkeypatch, family, kernels, options
):
    monkeypatch.setenv("SHUNTER_KERNELS", kernels)
    engine = model(family).engine(0, "cuda", **options)
    prefix, *turns = random_prompts(engine, [320, 5, 130, 40])
    answers = generate(engine, [[*prefix, 0]], 24)
    answers += generate(engine, [prefix + turn for turn in turns], 24)
    assert engine.stats().cached_prompt_tokens == len(turns) * len(prefix)
    oracle(family, "bf16", "cuda").assert_close(answers, f"{family} on {kernels} kernels")


@gpu
@pytest.mark.parametrize("storage", ["bf16", "fp8"])
@pytest.mark.parametrize("preset", [DEEPSEEK_V3_2, GLM_5_2], ids=lambda preset: preset["model_type"])
def test_full_width_is_as_close_as_transformers(tmp_path, preset, storage):
    """A dense layer and one with experts. GLM's second layer takes the choice of its first."""
    config = each_kind_of_layer(preset) | {
        "n_routed_experts": 16,
        "vocab_size": 8192,
        "rope_scaling": preset.get("rope_scaling"),
    }
    folder = write_checkpoint(
        tmp_path / "model", config["model_type"], storage=storage, device="cuda", **config
    )
    engine = driver.load(
        folder, device="cuda", max_num_seqs=4, max_num_batched_tokens=2500, kv_cache_memory_bytes=64 << 20
    )
    answers = answers_of(engine, (2040, 3000, 3600), 24)
    engine.close()
    judge = SparseOracle(folder, "cuda")
    shutil.rmtree(folder)  # It takes gigabytes.
    judge.assert_close(answers, f"{config['model_type']} {storage} at full width", storage == "fp8")
    if storage == "bf16":
        with judge.choosing_the_worst(), pytest.raises(AssertionError):
            judge.assert_close(answers, "with a planted fault")
