"""Compares DeepSeek-V4 with transformers: its settings, its layouts, and its caches under every schedule."""

import json
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepseek_v4 import V4, write_v4
from parity import Oracle, assert_exact, assert_same_tokens, errors, generate, random_prompts, scores
from reference import load_reference
from schedules import PAGE, SCHEDULES
from serving import COMPLETIONS, deploy
from shunter import InvalidInput
from shunter.bench import driver
from shunter.model_info.facts import ModelInfo
from shunter.model_info.presets import PRESETS

# Decoding completes the first entry of 4 tokens, fills the window, and completes the first entry of 128. The
# longest prompt has two of those, and more entries of 4 than the indexer keeps.
LENGTHS = (1, 2, 36, 124, 270)
NEW_TOKENS = 8
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Only the CPU takes these sizes, which make it quick.
NARROW = {"head_dim": 48, "qk_rope_head_dim": 16, "index_head_dim": 32, "q_lora_rank": 80, "o_lora_rank": 96}
FULL_WIDTH_RATIOS = {"deepseek-v4-flash": [0, 4, 128], "deepseek-v4-pro": [128, 4]}
LAYOUTS = {
    "1x1": {},
    "4x1": {"tensor_parallel_size": 4},  # Two ranks share each output group.
    "1x4": {"data_parallel_size": 4},
    "2x2-micro-batches": {
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
        "enable_dbo": True,
        "dbo_decode_token_threshold": 2,
    },
}


def load(folder, device="cpu", **options):
    settings = {"dtype": "float32" if device == "cpu" else "bfloat16", "max_num_seqs": 8}
    return driver.load(folder, device=device, **settings | {"kv_cache_memory_bytes": 8 << 20} | options)


def answers_of(engine, new_tokens=NEW_TOKENS):
    return generate(engine, random_prompts(engine, LENGTHS), new_tokens)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return write_v4(tmp_path_factory.mktemp("narrow"), drafts=True, **NARROW)


@pytest.fixture(scope="module")
def reference(narrow):
    return load_reference(narrow)


@pytest.fixture(scope="module")
def expected(narrow, reference):
    answers = answers_of(load(narrow))
    assert_exact(answers, reference)
    return answers


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The folder for a storage type, with the head sizes that CUDA takes."""
    return cache(lambda storage: write_v4(tmp_path_factory.mktemp(storage), storage, drafts=True))


@pytest.fixture(scope="module")
def oracle(wide):
    return cache(lambda storage, device: Oracle(wide(storage), device))


@pytest.mark.parametrize("layout", ["1x1", "4x1"])
def test_the_published_formats_are_exact_in_float32(wide, oracle, layout):
    assert_exact(answers_of(load(wide("fp8"), **LAYOUTS[layout])), oracle("fp8", "cpu").exact)


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_no_layout_changes_a_token(narrow, expected, layout):
    assert_same_tokens(answers_of(load(narrow, **LAYOUTS[layout])), expected)


@pytest.mark.parametrize(
    ("storage", "layout", "device"),
    [("fp8", "1x1", "cpu")]
    + [pytest.param(s, layout, "cuda", marks=pytest.mark.gpu) for s in ("bf16", "fp8") for layout in LAYOUTS],
)
def test_bfloat16_is_as_close_as_transformers(wide, oracle, storage, layout, device):
    answers = answers_of(load(wide(storage), device, dtype="bfloat16", **LAYOUTS[layout]), 24)
    rounds_inputs = storage == "fp8" and device == "cuda"
    oracle(storage, device).assert_close(answers, f"{storage} {layout} {device}", rounds_inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_is_as_close_as_transformers_with_one(wide, oracle, device):
    engine = load(wide("fp8"), device, dtype="bfloat16", kv_cache_dtype="fp8")
    oracle("fp8", device).assert_close(answers_of(engine, 24), device, device == "cuda", fp8_cache=True)


@pytest.mark.parametrize("layout", ["1x1", "2x2-micro-batches"])
def test_an_fp8_cache_does_not_saturate(tmp_path, layout):
    """One channel of the compressed entries is far beyond FP8's range. With TP, the cache's scale is undone
    after the all-reduce."""
    folder = write_v4(tmp_path, **NARROW)
    tensors = load_file(folder / "model.safetensors")
    for layer in (1, 2):
        tensors[f"layers.{layer}.attn.compressor.norm.weight"][0] = 1024
        for head in range(V4["num_attention_heads"]):  # That channel is in no query, and counts for less.
            tensors[f"layers.{layer}.attn.wq_b.weight"][head * NARROW["head_dim"]] = 0
        tensors[f"layers.{layer}.attn.wo_a.weight"][:, :: NARROW["head_dim"]] /= 64
    save_file(tensors, folder / "model.safetensors")
    answers = answers_of(load(folder, kv_cache_dtype="fp8", **LAYOUTS[layout]))
    model = load_reference(folder)
    unrounded, rounded = (errors(answers, scores(model, answers, fp8_cache)) for fp8_cache in (False, True))
    # Under so large a scale some channels are subnormal, which the reference does not imitate.
    assert torch.cat(rounded).median() < torch.cat(unrounded).median() / 3


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_caches_are_exact_under_any_schedule(narrow, reference, schedule, drafts):
    """The MTP layer is random, so nearly every draft is rejected after it has entered the caches."""
    assert_exact(schedule(partial(load, narrow, num_speculative_tokens=drafts)), reference)


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_caches_are_close_on_a_gpu_under_any_schedule(wide, oracle, schedule, drafts):
    answers = schedule(partial(load, wide("bf16"), "cuda", num_speculative_tokens=drafts))
    oracle("bf16", "cuda").assert_close(answers, schedule.__name__)


def test_the_most_drafts_change_no_token(narrow, expected):
    assert_same_tokens(answers_of(load(narrow, num_speculative_tokens=7)), expected)


@pytest.mark.parametrize("pages", [3, 4])
def test_a_prefix_resumes_in_the_middle_and_at_the_end_of_a_run_of_128(narrow, reference, pages):
    engine = load(narrow)
    shared, tail = random_prompts(engine, [pages * PAGE, 140])
    generate(engine, [[*shared, 0]], 1)
    answers = generate(engine, [shared + tail, [*shared, 1]], 4)
    assert [answer.outputs[0].cached_tokens for answer in answers] == [pages * PAGE] * 2
    assert_exact(answers, reference)


def test_a_hand_off_changes_no_token(narrow, expected):
    flags = ("--dtype", "float32")
    with deploy(narrow, (*flags, "-tp", 2, "--max-num-batched-tokens", 100), (*flags, "-dp", 4)) as pair:
        greedy = expected[::2]
        body = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body |= {"prompt": [answer.prompt for answer in greedy], "return_token_ids": True}
        choices = pair.router.post(COMPLETIONS, body)["choices"]
        assert pair.prefiller.metric("handoff_bytes_total") > 0
    for choice, answer in zip(choices, greedy, strict=True):
        assert choice["token_ids"] == answer.tokens
        logprobs = [output.logprob for output in answer.outputs]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"compress_ratios": [128, 4, 4, 0], "o_groups": 1, "sliding_window": 1},
        {"o_groups": 8, "sliding_window": 200, "rope_scaling": None, "rms_norm_eps": 0.1},
        {"rope_scaling": V4["rope_scaling"] | {"attention_factor": 1.2}, "index_topk": 1000},
        {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.05, "num_hash_layers": 0, "swiglu_limit": 0.3},
    ],
    ids="-".join,
)
def test_settings_are_obeyed(tmp_path, settings):
    folder = write_v4(tmp_path, **NARROW | settings)
    assert_exact(answers_of(load(folder), 2), load_reference(folder))


@pytest.mark.parametrize("device", DEVICES)
def test_a_routing_table_may_name_an_expert_twice(tmp_path, device):
    """transformers starts with a table of zeros. A rank of the all-to-all has room for each expert once."""
    folder = write_v4(tmp_path, n_routed_experts=4, **NARROW if device == "cpu" else {})
    tensors = load_file(folder / "model.safetensors")
    tensors["layers.0.ffn.gate.tid2eid"] %= 2
    save_file(tensors, folder / "model.safetensors")
    oracle = Oracle(folder, device)
    for layout in ("1x1", "1x4"):
        engine = load(folder, device, **LAYOUTS[layout])
        answers = generate(engine, random_prompts(engine, (1, 9, 40)), 24 if device == "cuda" else 3)
        if device == "cpu":
            assert_exact(answers, oracle.exact)
        else:
            oracle.assert_close(answers, layout)


def test_a_checkpoint_saved_by_transformers_gives_the_same_tokens(tmp_path, reference, expected):
    """It has other keys for the layers' types and for RoPE, and other names for some tensors."""
    reference.save_pretrained(tmp_path)
    assert "compress_ratios" not in json.loads((tmp_path / "config.json").read_text())
    assert_same_tokens(answers_of(load(tmp_path)), expected)


@pytest.mark.parametrize(
    "fault",
    [
        {"model_type": "deepseek_v41"},
        {"compress_ratios": [0, 2, 1, 0]},
        {"compress_ratios": [0, 4]},
        {"compress_ratios": [0, 4, 128], "layer_types": ["sliding_attention"] * 3},
        {"compress_rates": {"compressed_sparse_attention": 8}},
        {"layer_types": ["full_attention"] * 3},
        {"kv_source_layer_ids": [1]},
        {"index_source_layer_ids": [1]},
        {"candidate_topk_blocks": 2048},
        {"engram_layer_ids": [1]},
        {"num_key_value_heads": 2},
        {"o_groups": 3},
        {"sliding_window": None},
        {"compress_rope_theta": None},
        {"qk_rope_head_dim": 32, "partial_rotary_factor": 0.125},
        {"index_head_dim": 32},
        {"scoring_func": "sigmoid"},
        {"norm_topk_prob": False},
        {"n_shared_experts": 2},
        {"swiglu_limit": 0},
        {"hc_mult": 9},
        {"hc_sinkhorn_iters": 0},
        {"mlp_layer_types": ["hash_moe", "moe", "hash_moe"]},
        {"num_hash_layers": 2, "mlp_layer_types": ["hash_moe", "moe", "moe"]},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_a_setting_that_would_be_misread_is_refused(fault):
    with pytest.raises(InvalidInput, match=rf"config\.json: {next(iter(fault))}"):
        load(V4 | fault)


def test_a_release_with_dspark_runs_but_does_not_draft_with_it(tmp_path):
    folder = write_v4(tmp_path, drafts=True, dspark_target_layer_ids=[1, 2], **NARROW)
    engine = load(folder)
    assert len(generate(engine, random_prompts(engine, [3]), 2)[0].tokens) == 2
    with pytest.raises(InvalidInput, match=r"dspark_target_layer_ids .* not with DSpark"):
        load(folder, num_speculative_tokens=1)


def test_a_tp_size_that_would_split_output_groups_unevenly_is_refused():
    with pytest.raises(InvalidInput, match=r"12 heads in 4 output groups.* one of 1, 2, 4$"):
        load(V4 | {"num_attention_heads": 12, "o_groups": 4}, tensor_parallel_size=3)


def test_only_compressed_entries_grow_with_the_context():
    # A page has 16 entries and 16 FP8 keys with their scales at 4:1, and room for one entry at 128:1.
    page_bytes = 21 * 16 * (1024 + 128 + 4) + 20 * 1024
    assert ModelInfo.of(PRESETS["deepseek-v4-flash"]).kv_bytes_per_token == pytest.approx(
        page_bytes / PAGE, 0.02
    )


@pytest.fixture
def attention_in_pieces(monkeypatch):
    """transformers would hold the scores of all of a long prompt's tokens at once."""
    from transformers.models.deepseek_v4 import modeling_deepseek_v4

    attend = modeling_deepseek_v4.eager_attention_forward

    def in_pieces(module, queries, keys, values, mask, **options):
        pieces = zip(queries.split(256, 2), mask.split(256, 2), strict=True)
        return torch.cat(
            [attend(module, part, keys, values, own, **options)[0] for part, own in pieces], 1
        ), None

    monkeypatch.setattr(modeling_deepseek_v4, "eager_attention_forward", in_pieces)


@pytest.mark.gpu
@pytest.mark.usefixtures("attention_in_pieces")
@pytest.mark.parametrize("preset", FULL_WIDTH_RATIOS)
def test_each_kind_of_layer_at_full_width(tmp_path, preset):
    """The indexer drops a third of the long prompt's entries. transformers is slow with many experts."""
    ratios = FULL_WIDTH_RATIOS[preset]
    config = PRESETS[preset] | {"num_hidden_layers": len(ratios), "compress_ratios": ratios}
    config |= {"num_hash_layers": 1, "n_routed_experts": 8, "vocab_size": 8192}
    folder = write_v4(tmp_path, "fp8", device="cuda", **config)
    context = 6 * config["index_topk"]
    engine = load(
        folder, "cuda", max_num_seqs=64, max_num_batched_tokens=2000, kv_cache_memory_bytes=64 << 20
    )
    alone = generate(engine, random_prompts(engine, [context - 6]), 32)
    together = generate(engine, random_prompts(engine, [250] * 64, 1), 16)
    oracle = Oracle(folder, "cuda")
    oracle.assert_close(alone, f"{preset}, {context} tokens", rounds_inputs=True)
    oracle.assert_close(together, f"{preset}, 64 requests", rounds_inputs=True)
    del oracle
    torch.cuda.empty_cache()
