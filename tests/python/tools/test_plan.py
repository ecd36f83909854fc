"""`shunter plan`: its choices, its commands and its errors."""

import json
import math
import shlex
from collections import Counter
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import failure
from plans import COMMANDS, TINY, layout_of, planned, printed, write_config
from shunter import _core
from shunter._core import InvalidInput
from shunter.generation.options import EngineOptions
from shunter.model_info.facts import ModelInfo
from shunter.model_info.presets import PRESETS, QWEN3_5_35B, QWEN3_235B
from shunter.model_info.settings import Layout
from shunter.plan.cost.hardware import Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.step import Step, StepTimer
from shunter.plan.search.traffic import RequestClass, Traffic

MTP = '{"method": "mtp", "num_speculative_tokens": 2}'
QWEN = "qwen3-235b-fp8"
RACK = (
    "qwen3-235b-mxfp8",
    "--gpu",
    "gb200",
    "--gpus",
    72,
    "--traffic",
    "6000:1000",
    "--min-decode-speed",
    50,
)


def parsed(line):
    """The command's name, its parameters as typer reads them, and the GPUs that it is limited to."""
    words = shlex.split(line)
    devices = words.pop(0).removeprefix("CUDA_VISIBLE_DEVICES=").split(",") if "=" in words[0] else None
    assert words[0] == "shunter"
    return words[1], COMMANDS[words[1]].make_context(words[1], words[2:]).params, devices


def test_kimi_k2_needs_two_hosts_to_be_data_parallel():
    cluster = ("--gpu", "h200", "--gpu-memory-utilization", "0.905")  # TP 8 then barely fits one host.
    eight, sixteen = (planned("kimi-k2-fp8", *cluster, "--gpus", gpus) for gpus in (8, 16))
    replicated = [layout for layout in eight["layouts"] if layout["data_parallel_size"] > 1]
    assert layout_of(eight, 1, 8) in replicated
    assert not any(layout["fits"] or layout["decode"] or layout["kv_cache_tokens"] for layout in replicated)
    assert "may not start" in eight["caveats"][-1]
    assert layout_of(sixteen, 1, 16)["fits"]
    assert layout_of(sixteen, 1, 16)["kv_cache_tokens"] > 10**7
    assert "may not start" not in sixteen["caveats"][-1]


def test_a_rack_gains_much_from_ep16_and_little_beyond():
    plan = planned(*RACK)
    ep8, ep16, ep32 = (
        layout_of(plan, 1, ranks)["decode"]["tokens_per_second_per_gpu"] for ranks in (8, 16, 32)
    )
    assert ep16 > 1.15 * ep8
    assert ep32 < 1.1 * ep16
    # At 50 tokens a second, six decoders of EP8 divide the rack better.
    decoder = planned(*RACK[:-1], 80)["best"]["servers"][-1]
    assert (decoder["role"], decoder["tensor_parallel_size"], decoder["data_parallel_size"]) == (
        "decode",
        1,
        16,
    )
    assert "scaled from Hopper's" in " ".join(plan["caveats"])


def test_a_tensor_parallel_group_stays_within_peer_memory():
    def widest(plan):
        return max(layout["tensor_parallel_size"] for layout in plan["layouts"])

    assert (widest(planned("kimi-k2-fp8", "--gpu", "h200", "--gpus", 16)), widest(planned(*RACK))) == (8, 32)


def test_the_fabric_matters_only_between_hosts():
    efa, connectx = (
        planned(QWEN, "--gpus", 16, "--fabric", fabric, "--min-decode-speed", 25)
        for fabric in ("efa", "connectx-7")
    )
    speed = "tokens_per_second_per_gpu"
    assert layout_of(efa, 1, 8)["decode"][speed] == layout_of(connectx, 1, 8)["decode"][speed]
    assert layout_of(efa, 1, 16)["decode"][speed] < 0.95 * layout_of(connectx, 1, 16)["decode"][speed]


def test_micro_batches_pay_only_where_the_link_outlasts_the_weights():
    cluster = Cluster.named("h200", 32, "efa")
    model = ModelInfo.of(PRESETS["deepseek-v3-fp8"])
    seconds = StepTimer(model.shard(Layout(1, 32)), cluster, Kernels(cluster.gpu)).seconds
    assert seconds(Step(256, 1024, micro_batched=True)) < 0.8 * seconds(Step(256, 1024))
    seconds = StepTimer(model.shard(Layout(1, 8)), cluster, Kernels(cluster.gpu)).seconds
    assert seconds(Step(256, 1024, micro_batched=True)) > 1.1 * seconds(Step(256, 1024))


def test_serving_flags_change_the_prediction():
    def decoder(*flags):
        plan = planned("qwen3.5-35b-fp8", "--gpus", 1, "--min-decode-speed", 1000, *flags)
        return layout_of(plan, 1, 1)["decode"]

    plain, speed = decoder(), "tokens_per_second_per_user"
    assert (plain["meets_goals"], plain["replicas"], plain["max_num_seqs"]) == (False, None, 1)
    assert decoder("--kv-cache-dtype", "fp8")["kv_cache_tokens"] == pytest.approx(
        2 * plain["kv_cache_tokens"], 1e-3
    )
    assert decoder("--gpu-memory-utilization", 0.5)["kv_cache_tokens"] < plain["kv_cache_tokens"] / 2
    assert decoder("--quantization", "nvfp4")["kv_cache_tokens"] > 1.1 * plain["kv_cache_tokens"]
    drafting = ("--speculative-config", MTP)
    assert decoder(*drafting)[speed] > plain[speed] > decoder(*drafting, "--acceptance-rate", 0)[speed]


@pytest.mark.parametrize(("algorithm", "is_faster"), [("NVFP4", True), ("W4A16_NVFP4", False)])
def test_blackwell_is_planned_with_4_bit_activations_only_if_they_are_declared(
    tmp_path, algorithm, is_faster
):
    def prefill_speed(config, name, *flags):
        (tmp_path / name).mkdir()
        plan = planned(write_config(tmp_path / name, config), "--gpu", "b200", "--gpus", 1, *flags)
        return layout_of(plan, 1, 1)["prefill"]["tokens_per_second_per_gpu"]

    declared = prefill_speed(QWEN3_5_35B | {"quantization_config": {"quant_algo": algorithm}}, "declared")
    assert (declared > prefill_speed(QWEN3_5_35B, "plain", "--quantization", "nvfp4")) == is_faster


def test_a_limit_on_prefill_time_moves_prefillers_to_tensor_parallelism():
    def prefiller(*flags):
        return planned(QWEN, "--gpus", 16, *flags)["best"]["servers"][0]

    assert prefiller()["data_parallel_size"] > 1
    hurried = prefiller("--max-prefill-seconds", 0.08)
    assert (hurried["role"], hurried["data_parallel_size"]) == ("prefill", 1)


def test_a_mix_is_weighted_by_where_its_tokens_are():
    traffic = Traffic([RequestClass.parse("1000:100:3"), RequestClass.parse("9000:900")])
    assert (traffic.input_tokens, traffic.output_tokens, traffic.longest) == (3000, 300, 9900)
    assert traffic.decode_context == pytest.approx((300 * 1050 + 900 * 9450) / 1200)
    assert traffic.prompt_context == pytest.approx((3000 * 500 + 9000 * 4500) / 12000)


def test_a_request_rate_takes_only_the_gpus_that_it_needs():
    most = planned(QWEN, "--gpus", 16)["best"]
    some = planned(QWEN, "--gpus", 16, "--request-rate", most["requests_per_second"] / 5)["best"]
    assert some["serves_request_rate"]
    assert some["gpus"] <= 8 < most["gpus"]
    assert "short of --request-rate" in printed(QWEN, "--request-rate", most["requests_per_second"])


def check_commands(plan):
    """They parse, start the servers that were chosen, and give each its own GPUs and port."""
    best, per_host = plan["best"], 4 if plan["gpu"] == "gb200" else 8
    taken, started, urls, routed = Counter(), Counter(), set(), set()
    for command in best["commands"]:
        name, flags, devices = parsed(command["command"])
        if name == "route":
            routed = {(role, url) for role in ("prefill", "decode") for url in flags[role]}
            continue
        devices = devices or [str(device) for device in range(per_host)]
        layout = flags["tensor_parallel_size"], flags["data_parallel_size"]
        assert len(devices) * (flags["nnodes"] or 1) == math.prod(layout)
        assert max(map(int, devices)) < per_host
        taken.update((command["host"], resource) for resource in (*devices, flags["port"]))
        assert int(command["host"][4:]) - (flags["node_rank"] or 0) == int(
            (flags["master_addr"] or command["host"])[4:]
        )
        if not flags["node_rank"]:
            started[flags["role"] or "combined", *layout] += 1
            address = command["host"] if flags["host"] == "0.0.0.0" else flags["host"]
            urls |= {(flags["role"], f"http://{address}:{flags['port']}")} if flags["role"] else set()
    assert max(taken.values()) == 1
    assert urls == routed
    assert started == {tuple(server.values())[:3]: server["replicas"] for server in best["servers"]}


@settings(max_examples=10)
@given(
    model=st.sampled_from(["qwen3-30b-bf16", QWEN, "qwen3.5-122b-fp8", "deepseek-v3-fp8"]),
    gpu=st.sampled_from([("h100", "efa"), ("h200", "connectx-7"), ("gb200", "nvl72"), ("gb200", "efa")]),
    gpus=st.sampled_from([3, 8, 12, 16]),
    kinds=st.lists(st.tuples(st.integers(1, 30000), st.integers(1, 4000)), min_size=1, max_size=2),
    speed=st.sampled_from([0, 20, 60]),
    mode=st.sampled_from(["auto", "disaggregated"]),
)
def test_any_plan_keeps_its_promises(model, gpu, gpus, kinds, speed, mode):
    mix = [word for prompt, answer in kinds for word in ("--traffic", f"{prompt}:{answer}")]
    where = ("--gpu", gpu[0], "--fabric", gpu[1], "--gpus", gpus)
    plan = planned(model, *where, *mix, "--min-decode-speed", speed, "--mode", mode)
    able = {"prefill": [], "decode": [], "combined": []}
    for layout in plan["layouts"]:
        assert layout["gpus"] == layout["tensor_parallel_size"] * layout["data_parallel_size"] <= gpus
        assert layout["fits"] == (layout["least_bytes"] <= plan["allowed_bytes"])
        for role in able:
            if (point := layout[role]) and point["meets_goals"]:
                assert point["kv_cache_tokens"] / layout["data_parallel_size"] >= max(map(sum, kinds))
                assert role == "prefill" or point["tokens_per_second_per_user"] >= speed
                able[role].append((layout["gpus"], point["requests_per_second"]))

    # Every way to fill the GPUs.
    rates = [gpus // size * rate for size, rate in able["combined"] if mode == "auto"]
    rates += [
        min(count * prefilled, (gpus - count * prefiller) // decoder * decoded)
        for prefiller, prefilled in able["prefill"]
        for decoder, decoded in able["decode"]
        for count in range(1, gpus)
    ]
    best = plan["best"] or {"requests_per_second": 0, "gpus": 0}
    assert best["requests_per_second"] == pytest.approx(max([0, *rates]), rel=2e-3)
    assert best["gpus"] <= gpus
    if plan["best"]:
        check_commands(plan)


def test_commands_for_a_rack_span_hosts_without_a_network():
    plan = planned(*RACK)
    check_commands(plan)
    assert "--ranks-per-node" not in json.dumps(plan)


def test_commands_carry_the_flags_that_the_prediction_assumed():
    chosen = ("--kv-cache-dtype", "fp8", "--speculative-config", MTP, "--gpu-memory-utilization", 0.95)
    where = ("--gpu", "h100", "--gpus", 32, "--fabric", "efa", "--mode", "disaggregated")
    plan = planned("deepseek-v3-fp8", *where, *chosen, "--traffic", "500:2000", "--min-decode-speed", 10)
    check_commands(plan)
    servers = [
        flags
        for name, flags, _ in (parsed(one["command"]) for one in plan["best"]["commands"])
        if name == "serve"
    ]
    assert any(flags["enable_dbo"] for flags in servers)
    for flags in servers:
        point = layout_of(plan, flags["tensor_parallel_size"], flags["data_parallel_size"])[flags["role"]]
        assert (flags["max_num_seqs"], bool(flags["enable_dbo"])) == (
            point["max_num_seqs"],
            point["enable_dbo"],
        )
        assert not flags["enable_dbo"] or flags["dbo_decode_token_threshold"] <= 3 * flags["max_num_seqs"]
        assert (flags["kv_cache_dtype"], flags["gpu_memory_utilization"], flags["transport"]) == (
            "fp8",
            0.95,
            "efa-direct",
        )
        assert json.loads(flags["speculative_config"]) == json.loads(MTP)


def test_the_engine_starts_with_a_printed_command(tmp_path):
    (folder := tmp_path / "a model's folder").mkdir()
    plan = planned(write_config(folder, TINY), "--gpus", 2, "--mode", "combined")
    _, flags, _ = parsed(plan["best"]["commands"][0]["command"])
    flags |= {"device": "cpu", "load_format": "dummy", "kv_cache_memory_bytes": 2**20, "nics": None}
    options = EngineOptions(**{field.name: flags[field.name] for field in fields(EngineOptions)})
    engine = _core.Engine(options.for_engine(Path(flags["model"])))
    info = engine.info()
    engine.close()
    layout = layout_of(plan, info.tensor_parallel_size, info.data_parallel_size)
    assert info.max_num_seqs == layout["combined"]["max_num_seqs"]
    assert info.weight_bytes == layout["weight_bytes"]


def test_the_text_is_labelled_and_has_every_layout_and_command():
    text, plan = printed(QWEN, "--gpus", 16), planned(QWEN, "--gpus", 16)
    assert text.startswith("Prediction for")
    assert plan["prediction"] is True
    rows = [line.split()[:3] for line in text.splitlines() if " | " in line][2:]
    assert rows == [
        [str(one["tensor_parallel_size"]), str(one["data_parallel_size"]), "yes" if one["fits"] else "no"]
        for one in plan["layouts"]
    ]
    assert all(one["command"] in text for one in plan["best"]["commands"])
    assert "SHUNTER_CLUSTER_SECRET" in printed(QWEN, "--gpus", 16, "--mode", "combined")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["kimi-k2-fp8", "--gpus", 4], "No layout fits"),
        ([QWEN, "--gpus", 4, "--min-decode-speed", 5000], "easier goals"),
        (["qwen3-30b-fp8", "--gpus", 1, "--mode", "disaggregated"], "--mode auto"),
    ],
)
def test_without_a_deployment_it_says_why(arguments, advice):
    assert advice in printed(*arguments).splitlines()[-1]


def test_the_plot_has_a_curve_for_each_layout_that_fits(tmp_path):
    printed(QWEN, "--gpus", 4, "--plot", tmp_path / "plan.svg")
    drawing = (tmp_path / "plan.svg").read_text()
    assert all(label in drawing for label in ("Prediction for", "TP 4, DP 1", "TP 1, DP 4", "Best"))
    assert "TP 1, DP 1" not in drawing


def test_each_layout_has_a_colour_of_its_own_in_both_panels(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    printed(QWEN, "--gpus", 16, "--plot", tmp_path / "plan.png")
    curves = [line for axes in figures[0].axes for line in axes.lines if line.get_label().startswith("TP")]
    labels, colours = {line.get_label() for line in curves}, {line.get_color() for line in curves}
    assert len(curves) > len(labels) > 3
    assert len({(line.get_label(), line.get_color()) for line in curves}) == len(labels) == len(colours)


def test_published_spellings_give_the_same_plan(tmp_path):
    def layouts(name, config, beside=None):
        (folder := tmp_path / name).mkdir()
        if beside:
            (folder / "hf_quant_config.json").write_text(json.dumps(beside))
        return planned(write_config(folder, config), "--gpus", 2)["layouts"]

    modelopt = {"quantization": {"quant_algo": "NVFP4"}}
    stray = {"kv_lora_rank": "none", "decoder_sparse_step": None, "rope_scaling": None}
    assert layouts("a", QWEN3_235B | stray, modelopt) == planned("qwen3-235b-nvfp4", "--gpus", 2)["layouts"]
    nested = {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_35B | {"head_dim": None}}
    assert layouts("b", nested) == layouts("c", QWEN3_5_35B)


def test_a_dense_model_is_only_split_by_tensor(tmp_path):
    plan = planned(write_config(tmp_path, TINY | {"model_type": "llama", "intermediate_size": 256}))
    assert [(one["tensor_parallel_size"], one["gpus"]) for one in plan["layouts"]] == [(1, 1), (2, 2), (4, 4)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", "a100"], "'a100', but must be one of h100, h200, b200, gb200"),
        (["--gpus", 0], "--gpus must be from 1"),
        (["--fabric", "myrinet"], "'myrinet'"),
        (["--fabric", "nvl72"], "needs --gpu gb200"),
        (["--gpu", "gb200", "--gpus", 73], "rack has 72"),
        (["--traffic", "2000"], "INPUT:OUTPUT"),
        (["--traffic", "1:2:3:4"], "INPUT:OUTPUT"),
        (["--traffic", "2000:0"], "output tokens"),
        (["--traffic", "2000:5:nan"], "weight"),
        (["--traffic", "40000:1000"], "allows at most 40,960"),
        (["--request-rate", "inf"], "--request-rate"),
        (["--min-decode-speed", -1], "--min-decode-speed"),
        (["--max-prefill-seconds", 0], "--max-prefill-seconds"),
        (["--gpu-memory-utilization", 90], "--gpu-memory-utilization"),
        (["--kv-cache-dtype", "int4"], "'int4'"),
        (["--quantization", "awq"], '"awq"'),
        (["--quantization", "bf16"], "must be one of fp8, mxfp8, mxfp4, nvfp4"),
        (["--quantization", ""], "--quantization is empty"),
        (["--speculative-config", MTP], "no MTP layer"),
        (["--speculative-config", '{"method": "mtp", "synthetic_acceptance_rate": 1}'], "--acceptance-rate"),
        (["--acceptance-rate", 0.5], "without --speculative-config"),
        (["--plot", "plan.doc"], "--plot must end in"),
    ],
)
def test_a_bad_flag_is_named(flags, cause, tmp_path):
    with pytest.raises(InvalidInput, match=cause):
        printed(write_config(tmp_path, TINY), *flags)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mixtral"}, "model_type"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": -3}, "num_hidden_layers"),
        ({"num_attention_heads": "4"}, "num_attention_heads"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method"),
        ({"head_dim": 96}, "head_dim of 64, 128 or 256, but this model has 96"),
        ({"num_experts": 1024}, "expert count of at most 512, but this model has 1024"),
        ({"num_attention_heads": 128}, "KV heads of at most 16, but this model has 32"),
    ],
)
def test_a_bad_config_is_named(change, cause, tmp_path):
    with pytest.raises(InvalidInput, match=cause):
        printed(write_config(tmp_path, TINY | change))


def test_an_error_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": ')
    assert "config.json" in failure("plan", tmp_path)


def test_every_flag_is_documented():
    manual = (Path(__file__).parents[3] / "docs/operators/plan.md").read_text()
    flags = [
        name for parameter in COMMANDS["plan"].params for name in parameter.opts if name.startswith("--")
    ]
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


@pytest.mark.parametrize("preset", ["deepseek-v4-flash", "kimi-k2.5-int4"])
def test_the_smallest_server_fits_and_one_gpu_fewer_does_not(preset):
    smallest = planned(preset, "--gpus", 1)["smallest"]
    gpus, easy = smallest["gpus"], ("--min-decode-speed", 0.1, "--mode", "combined")
    assert planned(preset, "--gpus", gpus, *easy)["best"]["gpus"] == gpus > 1
    assert planned(preset, "--gpus", gpus - 1, *easy)["best"] is None


def test_sparse_attention_costs_less_than_dense_only_on_long_contexts():
    cluster = Cluster.named("h200", 1)
    dense, sparse = (
        StepTimer(ModelInfo.of(PRESETS[name]), cluster, Kernels(cluster.gpu))
        for name in ("deepseek-v3-fp8", "deepseek-v3.2-fp8")
    )

    def ratios(context):
        steps = Step(64, context), Step(prompt_tokens=1000, prompt_context=context)
        return [sparse.seconds(step) / dense.seconds(step) for step in steps]

    assert all(1 < ratio < 1.2 for ratio in ratios(1000))
    assert all(ratio < 0.8 for ratio in ratios(120_000))
