"""`shunter bench` on Qwen3.5, with drafts, and over a slow link."""

import json
from dataclasses import replace

import pytest

from checkpoints import write_checkpoint
from commands import run
from shunter.bench import driver
from shunter.bench.cli import suite
from shunter.bench.engine.check import EngineCheck
from shunter.bench.engine.overlap import MODES, Overlap, OverlapResult, StepTimes
from shunter.bench.engine.steps import EngineBench
from shunter.bench.floors import step_work, uniformly_touched
from shunter.bench.report import CheckFailed, Machine, as_json
from shunter.bench.workloads import QWEN_SAMPLING, Decode, Prefill
from shunter.model_info.configs import each_kind_of_layer, first_layers
from shunter.model_info.facts import ModelInfo
from shunter.model_info.presets import PRESETS
from shunter.model_info.settings import Features

H200 = Machine("cuda", "NVIDIA H200", 4670e9)
LAPTOP = Machine("cpu", "a CPU", 20e9)
LINEAR, FULL = "linear_attention", "full_attention"
QWEN3_5 = "qwen3.5-35b-fp8"
NARROW = {
    "vocab_size": 2000,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts": 32,
}
SMALL_OVERLAP = Overlap("deepseek-v3-fp8", (3,), 1000, layers=1, shrink=64, context=2, steps=4)


def floor_us(features, batch=1, context=1024):
    model = ModelInfo.of(PRESETS[QWEN3_5], features)
    return H200.floor(step_work(model, batch, 1, context, uniformly_touched(model, batch)))[0] * 1e6


def test_floors_of_qwen3_5_on_an_h200():
    assert floor_us(Features()) == pytest.approx(770, rel=0.02)
    assert floor_us(Features(num_speculative_tokens=1)) / 1.8 == pytest.approx(680, rel=0.02)


def test_only_full_attention_reads_more_as_the_context_grows():
    for dtype, channel_bytes in (("auto", 2), ("fp8", 1)):
        growth = floor_us(Features(dtype), context=2024) - floor_us(Features(dtype))
        assert growth == pytest.approx(1000 * 10 * 2 * 2 * 256 * channel_bytes / 4670e3)


def test_each_decoding_sequence_reads_its_state():
    model = ModelInfo.of(PRESETS[QWEN3_5])
    one, two = (step_work(model, batch, 1, context=0, experts_touched=0).bytes for batch in (1, 2))
    assert two - one == 30 * 32 * 128 * 128 * 4


def attention_kinds(config):
    return [layer.attention.kind for layer in ModelInfo.of(config).layers]


UNUSUAL = {
    "late-experts": PRESETS["qwen3-30b-fp8"] | {"decoder_sparse_step": 4},
    "late-dense": PRESETS["qwen3-30b-fp8"] | {"mlp_only_layers": [47]},
    "late-linear": PRESETS[QWEN3_5] | {"layer_types": [FULL] * 39 + [LINEAR]},
}


@pytest.mark.parametrize("name", PRESETS | UNUSUAL)
def test_the_check_has_every_kind_of_layer(name):
    config = (PRESETS | UNUSUAL)[name]
    whole, checked = ModelInfo.of(config), ModelInfo.of(each_kind_of_layer(config))
    assert set(checked.blocks) == set(whole.blocks)
    layers = {"deepseek-v4-flash": 4, "deepseek-v4-pro": 3}.get(name, 2)  # V4 has more kinds of layer.
    assert (len(checked.layers), checked.shape) == (layers, whole.shape)


def test_the_check_keeps_more_layers_if_no_setting_brings_a_kind_forward():
    config = {key: value for key, value in PRESETS[QWEN3_5].items() if key != "full_attention_interval"}
    assert attention_kinds(each_kind_of_layer(config)) == ["gdn"] * 3 + ["gqa"]


@pytest.mark.parametrize(
    "fault",
    [{"moe_intermediate_size": 256}, {"num_hidden_layers": 1, "layer_types": [FULL]}],
    ids=["other-experts", "a-lost-layer"],
)
@pytest.mark.parametrize(
    "preset", ["deepseek-v3-fp8", "kimi-k2-fp8", "qwen3-30b-fp8", "qwen3-30b-bf16", QWEN3_5]
)
def test_the_check_catches_another_model(monkeypatch, preset, fault):
    sizes = {name: size for name, size in NARROW.items() if name in PRESETS[preset]}
    config = PRESETS[preset] | sizes | {"intermediate_size": 256}
    if "kv_lora_rank" in config:
        config |= {"num_key_value_heads": 2, "q_lora_rank": 128, "n_routed_experts": 32}
    EngineCheck(config, "cpu", 4).decode(4)
    load = driver.load

    def load_wrongly(model, **settings):
        return load(model if "dtype" in settings else model | fault, **settings)

    monkeypatch.setattr(driver, "load", load_wrongly)
    with pytest.raises(CheckFailed, match="differ from the CPU's"):
        EngineCheck(config, "cpu", 4).decode(4)


def test_a_model_that_is_cut_short_keeps_full_attention():
    assert attention_kinds(first_layers(PRESETS[QWEN3_5], 2)) == ["gdn", "gqa"]
    assert attention_kinds(first_layers(PRESETS[QWEN3_5], 5)) == ["gdn"] * 3 + ["gqa", "gdn"]


def test_the_suites_cases_run_on_a_narrow_model(monkeypatch):
    monkeypatch.setitem(PRESETS, QWEN3_5, PRESETS[QWEN3_5] | NARROW)
    forced, load = [], driver.load

    def watched_load(model, **settings):
        forced.append(settings.get("synthetic_acceptance_rate"))
        return load(model, **settings)

    monkeypatch.setattr(driver, "load", watched_load)
    cases = [replace(case, device="cpu") for case in suite.matching(f"engine/{QWEN3_5}/decode-1")]
    plain, drafted = (json.loads(as_json("", measure())) for _, measure in suite.plan(cases, peers=False))
    assert forced == [None] * 5 + [0.8], "only the timed engine may accept drafts at random"
    assert "acceptance_rate" not in plain
    assert drafted["acceptance_rate"] == pytest.approx(0.8, abs=0.08)
    assert drafted["tokens_a_step"] == pytest.approx(1 + drafted["acceptance_rate"], abs=0.01)
    assert drafted["us"] == pytest.approx(drafted["step_us"] / drafted["tokens_a_step"], rel=0.01)
    assert drafted["share_of_uniform_routing"] == pytest.approx(1, abs=0.1)


def test_skewed_steps_reach_fewer_experts_and_filters_reach_the_sampler(monkeypatch):
    sampled, request = set(), driver.request

    def watched_request(prompt, **settings):
        sampled.add((settings.get("temperature"), settings.get("top_k"), settings.get("top_p")))
        return request(prompt, **settings)

    monkeypatch.setattr(driver, "request", watched_request)
    even = [Decode(6, 40, QWEN_SAMPLING), Prefill(6)]
    skewed = [Decode(6, 40, skew=3), Prefill(6, skew=3)]
    bench = EngineBench(LAPTOP, PRESETS[QWEN3_5] | NARROW, even + skewed)
    shares = [bench.measure(work).details["share_of_uniform_routing"] for work in even + skewed]
    assert min(shares[:2]) > 0.9
    assert max(shares[2:]) < 0.8
    assert (0.6, 20, 0.95) in sampled


def test_a_suite_case_can_cut_its_preset_short(monkeypatch):
    monkeypatch.setitem(PRESETS, QWEN3_5, PRESETS[QWEN3_5] | NARROW)
    cases = [suite.Case("", Decode(1, 40), QWEN3_5, "cpu", layers=layers) for layers in (2, None)]
    touched = [
        json.loads(as_json("", measure()))["experts_touched"] for _, measure in suite.plan(cases, peers=False)
    ]
    assert touched == pytest.approx([2 * 8, 4 * 8], rel=0.1)


def test_a_published_config_is_timed_with_drafts_and_an_fp8_cache(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_5_moe", storage="fp8", **NARROW | {"num_hidden_layers": 3})
    flags = ["--num-speculative-tokens", 3, "--synthetic-acceptance-rate", 1, "--kv-cache-dtype", "fp8"]
    shapes = ["--batch", 2, "--context", 200, "--prefill", 100]
    done = run("bench", "engine", folder, "--dummy", *shapes, *flags, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    decode, prefill = map(json.loads, done.stdout.splitlines())
    assert decode["case"].endswith("/decode-2-fp8-kv-mtp")
    assert (decode["tokens_a_step"], decode["acceptance_rate"]) == (4, 1)
    assert prefill["us"] > prefill["floor_us"]


@pytest.mark.parametrize("preset", ["deepseek-v3-fp8", QWEN3_5])
def test_overlap_times_every_mode_and_batch(preset):
    shapes = ["--shrink", 64, "--batch", 2, "--batch", 3, "--steps", 4, "--delay-us", 5000, "--rounds", 1]
    done = run("bench", "overlap", preset, *shapes, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["steps"]
    assert [(row["batch"], row["mode"]) for row in rows] == [(n, mode) for n in (2, 3) for mode in MODES]
    # In each of two layers, tokens go out and come back.
    assert all(row["delayed_us"] > 4 * 5000 for row in rows)


def test_the_share_hidden_is_of_what_the_delay_costs_without_overlap():
    times = dict(zip(MODES, [StepTimes(1, 5), StepTimes(1, 4), StepTimes(3, 4)], strict=True))
    result = OverlapResult("a CPU", 100, {8: times}, check_error=0)
    rows = json.loads(result.as_json("a/case"))["steps"]
    assert [(row["share_hidden"], row["speed_up"]) for row in rows] == [(0, 1), (0.25, 1.25), (0.75, 1.25)]
    assert result.as_text("a/case").splitlines()[-2].split()[-2:] == ["75%", "1.25x"]


@pytest.mark.parametrize(
    ("dtype", "cause"), [("float32", "changed the tokens"), ("bfloat16", "moved log-prob")]
)
def test_overlap_fails_if_a_mode_changes_the_output(monkeypatch, dtype, cause):
    load = driver.load

    def load_wrongly(model, **settings):
        return load(model | {"n_shared_experts": 0} if settings["enable_dbo"] else model, **settings)

    monkeypatch.setattr(driver, "load", load_wrongly)
    with pytest.raises(CheckFailed, match=f"micro-batches, at a batch of 3, {cause}"):
        replace(SMALL_OVERLAP, dtype=dtype).measure(LAPTOP)


def test_overlap_needs_a_model_with_shared_experts():
    done = run("bench", "overlap", "qwen3-30b-fp8", "--device", "cpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert "must be one of qwen3.5-35b-fp8" in done.stderr
