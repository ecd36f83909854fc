"""The planner against measurements, published figures and the engine itself."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plans import TINY
from shunter._core import InvalidInput, Role
from shunter.bench import driver
from shunter.model_info.presets import PRESETS, QWEN3_5_35B, Features, Format, Layout
from shunter.plan.calibration import fit, table_rows
from shunter.plan.cost.efficiencies import MEASURED, Efficiencies
from shunter.plan.cost.hardware import CONNECTX_7, EFA, GIB, Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import COMBINE, DISPATCH, Routes, published_kernel_seconds
from shunter.plan.cost.memory import GRAPH_BYTES, MOST_KV_TOKENS, Limits, divide, wire_bytes
from shunter.plan.cost.step import Step, StepTimer
from shunter.plan.measured import CASES, Use
from shunter.plan.search.layouts import accepts
from shunter.plan.search.model import spelled_out
from shunter.plan.share import Share

DEEPSEEK = spelled_out(PRESETS["deepseek-v3-fp8"])


@pytest.mark.parametrize("case", [c for c in CASES if c.use is not Use.SHARED_GPU], ids=lambda c: c.name)
def test_a_one_gpu_case_is_predicted_within_a_fifth(case):
    assert abs(case.error(MEASURED)) <= 0.2


def test_ranks_that_share_a_gpu_are_predicted_within_a_fifth_when_all_are_busy():
    # A lone busy replica gets more than its part of the bandwidth.
    cases = [case for case in CASES if case.use is Use.SHARED_GPU and "1 x 8, prefill" not in case.name]
    assert max(abs(case.error(MEASURED)) for case in cases) <= 0.2


def test_the_table_is_the_fit_and_owes_nothing_to_held_out_cases():
    spoiled = [case if case.use is Use.FITTED else replace(case, us=1) for case in CASES]
    fitted = fit(spoiled, Efficiencies(0.7, 0.5, 0.7, 0.5, 2, 5))
    assert asdict(fitted) == pytest.approx(asdict(MEASURED), rel=0.01)


def test_the_manual_shows_the_present_errors():
    manual = (Path(__file__).parents[3] / "docs/operators/plan.md").read_text()
    assert [row for row in table_rows(MEASURED) if row not in manual] == []


@pytest.mark.parametrize(
    ("network", "ranks", "published_us"),
    [
        (EFA, 32, (229, 335)),
        (EFA, 64, (267, 391)),
        (CONNECTX_7, 32, (154, 266)),
        (CONNECTX_7, 64, (188, 309)),
    ],
)
def test_wider_exchanges_follow_from_ep16(network, ranks, published_us):
    predicted_us = [published_kernel_seconds(network, way, ranks) * 1e6 for way in (DISPATCH, COMBINE)]
    assert predicted_us == pytest.approx(published_us, rel=0.25)
    # Shunter's own exchange, as a step counts it.
    cluster = Cluster.named("h200", ranks, "efa" if network is EFA else "connectx-7")
    timer = StepTimer(Share.of(DEEPSEEK, Layout(1, ranks), Features()), cluster, Kernels(cluster.gpu))
    own_us = [(trip.busy + trip.waiting) * 1e6 for trip in timer.trips(Step(128, 1024))]
    assert own_us == pytest.approx(published_us, rel=0.25)


@pytest.mark.parametrize(
    ("ranks", "tokens", "bulk", "written_mb", "buffers_mb"),
    [  # From docs/libraries/expert-exchange.md.
        (16, 128, False, 10.4, 148),
        (32, 128, False, 16.2, 413),
        (64, 128, False, 19.3, 534),
        (16, 4096, False, 336, 4723),
        (16, 4096, True, 89.4, 90),
    ],
)
def test_the_exchange_moves_and_holds_the_bytes_that_were_counted(
    ranks, tokens, bulk, written_mb, buffers_mb
):
    routes = Routes(tokens, 7168, 256, 8, ranks, 8, Format.FP8, bulk)
    written = routes.network_bytes(DISPATCH) + routes.network_bytes(COMBINE)
    assert written / 1e6 == pytest.approx(written_mb, rel=0.02)
    share = Share.of(DEEPSEEK, Layout(1, ranks), Features())
    assert wire_bytes(share, 8, tokens, Format.FP8, bulk=bulk) / 1e6 == pytest.approx(buffers_mb, rel=0.02)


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

    share = Share.of(spelled_out(PRESETS[preset]), layout, features)
    memory = divide(0, share, Cluster.named("h200", 8), Limits(Role.decode, 64, 1024))
    assert memory.weights == pytest.approx(needs["weights"], rel=0.003)
    assert share.kv_bytes_per_token * MOST_KV_TOKENS == pytest.approx(needs["KV"], rel=0.001)
    assert memory.state == pytest.approx(needs.get("recurrent", 0), rel=0.04)
    assert memory.working - GRAPH_BYTES == pytest.approx(needs["working"], abs=0.25 * GIB)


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
    assert accepts(spelled_out(config), layout) == ("max_model_len" in str(refusal.value)), refusal.value
