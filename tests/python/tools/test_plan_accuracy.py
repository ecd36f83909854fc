"""The planner against measurements, published figures and the engine itself."""

import re
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plans import TINY
from shunter._core import InvalidInput, Role
from shunter.bench import driver
from shunter.model_info.facts import ModelInfo
from shunter.model_info.formats import Format
from shunter.model_info.presets import BLOCK_FP8, PRESETS, QWEN3_5_35B, microscaled
from shunter.model_info.settings import Features, Layout
from shunter.plan.calibration import CASES, Use, fit
from shunter.plan.cost.efficiencies import Efficiencies
from shunter.plan.cost.hardware import GIB, GPUS, Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import COMBINE, DISPATCH, Routing, dispatch_format
from shunter.plan.cost.memory import GRAPH_BYTES, MAX_KV_TOKENS, Limits, divide, wire_bytes
from shunter.results import RECORDED

MEASURED = Efficiencies.recorded()


@pytest.fixture(scope="module")
def deepseek():
    return ModelInfo.of(PRESETS["deepseek-v3-fp8"])


@pytest.mark.parametrize("case", [c for c in CASES if c.use is not Use.SHARED_GPU], ids=lambda c: c.name)
def test_a_one_gpu_case_is_predicted_within_a_fifth(case):
    assert abs(case.error(MEASURED)) <= 0.2


def test_ranks_that_share_a_gpu_are_predicted_within_a_fifth():
    cases = [case for case in CASES if case.use is Use.SHARED_GPU]
    assert max(abs(case.error(MEASURED)) for case in cases) <= 0.2


def test_the_recorded_efficiencies_are_the_fit_and_owe_nothing_to_held_out_cases(monkeypatch):
    for case in CASES:
        if case.use is not Use.FITTED:
            monkeypatch.setitem(RECORDED, case.name, {"us": 1})
    assert asdict(fit(CASES)) == pytest.approx(asdict(MEASURED), rel=0.01)


@pytest.mark.parametrize(
    ("case", "ranks", "tokens"),
    [
        ("ep/traffic-16", 16, 128),
        ("ep/traffic-32", 32, 128),
        ("ep/traffic-64", 64, 128),
        ("ep/decode-traffic/16x4096", 16, 4096),
        ("ep/prefill-traffic/16x4096", 16, 4096),
    ],
)
def test_the_exchange_moves_and_holds_the_bytes_that_were_counted(deepseek, case, ranks, tokens):
    counted, prefill_mode = RECORDED[case], "prefill" in case
    routing = Routing(tokens, 7168, 256, 8, ranks, 8, Format.FP8, prefill_mode)
    written = routing.network_bytes(DISPATCH) + routing.network_bytes(COMBINE)
    assert written / 1e6 == pytest.approx(counted["written_mb"], rel=0.02)
    held = wire_bytes(deepseek.shard(Layout(1, ranks)), 8, tokens, Format.FP8, prefill_mode=prefill_mode)
    assert held / 1e6 == pytest.approx(counted["wire_buffers_mb"], rel=0.02)


@pytest.mark.parametrize(
    ("change", "gpu", "expected"),
    [
        ({}, "b200", Format.BF16),
        (BLOCK_FP8, "h200", Format.FP8),
        (BLOCK_FP8, "b200", Format.FP8),
        (microscaled(Format.NVFP4), "h200", Format.BF16),
        (microscaled(Format.NVFP4), "b200", Format.NVFP4),
        (microscaled(Format.NVFP4) | {"hidden_size": 192}, "b200", Format.BF16),
        ({"quantization_config": {"quant_algo": "W4A16_NVFP4"}}, "b200", Format.BF16),
    ],
)
def test_tokens_travel_in_the_format_that_the_experts_multiply(change, gpu, expected):
    shard = ModelInfo.of(TINY | change).shard(Layout(1, 2))
    assert dispatch_format(shard, Kernels(GPUS[gpu], weight_only=shard.weight_only)) == expected


@pytest.mark.parametrize(
    ("preset", "layout", "features"),
    [
        ("kimi-k2-fp8", Layout(1, 8), Features()),
        ("deepseek-v3-fp8", Layout(4, 2), Features("fp8", num_speculative_tokens=1)),
        ("qwen3-235b-nvfp4", Layout(8, 1), Features()),
        ("qwen3.5-397b-fp8", Layout(2, 4), Features(num_speculative_tokens=2)),
    ],
)
def test_memory_is_what_the_engine_asks_for(preset, layout, features):
    """Eight of the largest caches take terabytes, so the engine refuses and lists its needs."""
    limits = {"max_num_seqs": 64, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**50}
    limits |= {"device": "cpu", "cpu_threads": 1, "enable_prefix_caching": False}
    with pytest.raises(InvalidInput, match="does not fit") as refusal:
        driver.load(PRESETS[preset], **limits, **asdict(layout), **asdict(features))
    found = re.findall(r"([\d.]+) ([GM])iB of (\w+)", str(refusal.value))
    needs = {part: float(amount) * (GIB if unit == "G" else 2**20) for amount, unit, part in found}

    shard = ModelInfo.of(PRESETS[preset], features).shard(layout)
    memory = divide(
        0, shard, Cluster.named("h200", 8), Limits(Role.decode, 64, 1024), shard.scratch_bytes(1024, 64)
    )
    assert memory.weights == pytest.approx(needs["weights"], rel=0.001)
    assert shard.kv_bytes_per_token * MAX_KV_TOKENS == pytest.approx(needs["KV"], rel=0.001)
    # The planner always counts two snapshots, and this engine has no prefix caching.
    assert memory.state - 2 * shard.state_bytes == pytest.approx(needs.get("recurrent", 0), rel=0.005)
    graph_bytes = GRAPH_BYTES * (1.5 if shard.drafts else 1)  # A CPU has no graphs.
    assert memory.working - graph_bytes == pytest.approx(needs["working"], abs=0.25 * GIB)


@settings(max_examples=40)
@given(
    kv_heads=st.sampled_from([1, 2, 3, 4]),
    ratio=st.sampled_from([1, 2, 3]),
    experts=st.sampled_from([2, 6, 12]),
    hybrid=st.booleans(),
    width=st.sampled_from([32, 128]),
    layout=st.builds(Layout, st.sampled_from([1, 2, 3, 4, 6]), st.integers(1, 2)),
)
def test_it_accepts_the_layouts_that_the_engine_does(kv_heads, ratio, experts, hybrid, width, layout):
    sizes = {"num_attention_heads": kv_heads * ratio, "num_key_value_heads": kv_heads, "num_experts": experts}
    config = TINY | sizes | {"mlp_only_layers": [0], "intermediate_size": width}
    if hybrid:
        linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 12}
        small = {key: TINY[key] for key in ("vocab_size", "hidden_size", "num_experts_per_tok")}
        config = QWEN3_5_35B | small | sizes | linear | {"num_hidden_layers": 4}
        config["shared_expert_intermediate_size"] = width
    # The context is checked after the layout, and before anything loads.
    with pytest.raises(InvalidInput) as refusal:
        driver.load(
            config,
            device="cpu",
            cpu_threads=1,
            max_num_batched_tokens=8,
            max_model_len=2**30,
            **asdict(layout),
        )
    assert ModelInfo.of(config).fits(layout) == ("max_model_len" in str(refusal.value)), refusal.value
