"""`shunter bench`, on shapes small enough for any machine."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from checkpoints import write_checkpoint
from commands import run
from shunter import InvalidInput, _core
from shunter.bench import driver
from shunter.bench.cli import suite
from shunter.bench.engine.check import EngineCheck
from shunter.bench.engine.http import Streams
from shunter.bench.engine.steps import EngineBench
from shunter.bench.floors import Work, step_work, uniformly_touched
from shunter.bench.ops.kernels import Attention, Experts, Projection, SparseAttention
from shunter.bench.peers import beside_peers
from shunter.bench.report import CheckFailed, Machine, Peer, Result, as_json, as_text
from shunter.bench.workloads import Decode
from shunter.model_info.facts import ModelInfo
from shunter.model_info.formats import Format
from shunter.model_info.presets import PRESETS

H200 = Machine("cuda", "NVIDIA H200", 4670e9)
LAPTOP = Machine("cpu", "a CPU", 20e9)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def bench(*arguments, status=0):
    done = run("bench", *arguments)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), storage="fp8", num_hidden_layers=3)


@pytest.fixture(scope="module")
def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "work"),
    [
        (Projection(3, 2048, 1000, Format.FP8), Work(2048 * 1000, fp8_flops=2 * 3 * 2048 * 1000)),
        (Experts(5, 2, 512, 384, Format.BF16), Work(5 * 3 * 512 * 384 * 2, bf16_flops=10 * 6 * 512 * 384)),
        (Projection(7, 1056, 1001, Format.MXFP8), Work(1089 * 1001, bf16_flops=2 * 7 * 1056 * 1001)),
        (Projection(2, 2080, 1000, Format.MXFP4), Work(1105 * 1000, bf16_flops=2 * 2 * 2080 * 1000)),
        (Experts(5, 2, 1024, 416, Format.NVFP4), Work(5 * 3 * 576 * 416, bf16_flops=10 * 6 * 1024 * 416)),
        (
            Experts(6, 9, 512, 384, Format.BF16, skew=2),
            Work(6 * 3 * 512 * 384 * 2, bf16_flops=54 * 6 * 512 * 384),
        ),
        (Attention(3, 900, 1, 4, 2, 128), Work(3 * 900 * 1024, bf16_flops=3 * 900 * 4 * 512)),
        (Attention(1, 4000, 2, 4, 4, 128), Work(4000 * 2048, bf16_flops=(3999 + 4000) * 4 * 512)),
        (
            SparseAttention(2, 3000, 1, 4, 1024),
            Work(2 * (1024 * 1152 + 4 * 2176), bf16_flops=2 * 4 * 1024 * 2176),
        ),
        (
            SparseAttention(4, 900, 2, 2, 500, window=128, fp8=True),
            Work(4 * (1029 * 512 + 2 * 2 * 2048), bf16_flops=8 * 2 * 628 * 2048),
        ),
    ],
    ids=[
        "projection",
        "experts",
        "mxfp8",
        "mxfp4",
        "nvfp4",
        "skewed",
        "decode",
        "two-tokens",
        "sparse",
        "windowed",
    ],
)
def test_an_op_is_checked_and_its_work_counted(case, work, device):
    result = case.measure(Machine(device, "any", 1))
    assert result.work == work
    assert 0 < result.check_error < 0.01
    assert result.seconds > work.bytes / 10e12


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Projection(1, 100, 8, Format.BF16), "multiple of 16, not 100"),
        (Projection(1, 48, 8, Format.NVFP4), "multiple of 32, not 48"),
        (Experts(2, 3, 64, 32, Format.BF16, skew=float("nan")), "skew must be from 0 to 8, but is nan"),
        (Attention(1, 8, 9, 4, 2, 64), "9 new tokens do not fit in a context of 8"),
        (Attention(1, 8, 1, 4, 3, 64), "4 heads cannot share 3"),
        (SparseAttention(1, 8, 1, 4, 9), "cannot choose 9 of 8 rows"),
        (Experts(1 << 20, 1, 1 << 20, 1 << 10, Format.FP8), "needs .* bytes, but .* free"),
    ],
)
def test_an_impossible_shape_is_refused(case, cause):
    with pytest.raises(InvalidInput, match=cause):
        case.measure(LAPTOP)


def test_skew_moves_rows_between_experts_and_leaves_none_idle():
    source = random.Random(0)
    for _ in range(200):
        experts, each = source.randint(1, 300), source.randint(1, 500)
        assert Experts(experts, each, 16, 16, Format.BF16).rows() == [each] * experts
        rows = Experts(experts, each, 16, 16, Format.BF16, skew=source.uniform(0, 8)).rows()
        assert (len(rows), sum(rows)) == (experts, experts * each)
        assert min(rows) > 0
    assert sorted(Experts(3, 23, 16, 16, Format.BF16, skew=1).rows()) == [1 + 12, 1 + 18, 1 + 36]


def test_floors_of_qwen3_30b_on_an_h200():
    model = ModelInfo.of(PRESETS["qwen3-30b-fp8"])
    for batch, us in ((1, 743), (64, 7800)):
        work = step_work(model, batch, 1, 1024, uniformly_touched(model, batch))
        assert H200.floor(work) == (pytest.approx(us * 1e-6, rel=0.02), "memory")
    assert H200.floor(step_work(model, 1, 6000, 6000, 48 * 128)) == (
        pytest.approx(0.041, rel=0.02),
        "arithmetic",
    )


def test_a_row_has_its_floor_and_its_hardware_and_no_peer_that_did_not_run():
    row = json.loads(as_json("a/case", Result(H200, 50e-6, Work(4670e9 * 25e-6), check_error=0.003)))
    assert (row["case"], row["us"], row["floor_us"]) == ("a/case", 50, 25)
    assert (row["device"], row["bandwidth_gb_s"]) == ("NVIDIA H200", 4670)
    assert not [key for key in row if "peer" in key]


@pytest.mark.parametrize("case", [Attention(1, 64, 64, 4, 2, 64), Experts(2, 3, 64, 32, Format.BF16)])
def test_a_live_peer_is_timed(case):
    row = json.loads(as_json("a/case", beside_peers(case, LAPTOP)))
    assert row["peer_us"] > 0
    assert row["peer_versions"] == {row["peer"]: f"torch {torch.__version__}"}


def test_the_fastest_of_several_peers_is_the_one_to_beat():
    result = Result(H200, 50e-6, Work(1), 0, peers=(Peer("slow", 90, "1.0"), Peer("fast", 60, "2.0")))
    row = json.loads(as_json("a/case", result))
    assert (row["peer"], row["peer_us"], row["peers"]) == ("fast", 60, {"slow": 90, "fast": 60})
    assert "60.0 us  fast (2.0)" in as_text("a/case", result)


def test_transformers_is_timed_beside_a_model(config):
    work = Decode(2, 40)
    (peer,) = EngineBench(LAPTOP, config, [work], peers=True).measure(work).peers
    assert peer.name == "transformers in BF16"
    assert peer.us > 100


def test_streams_over_http_are_timed_for_each_output_token(config):
    result = Streams(4, 30, 50).measure(LAPTOP, config)
    assert result.details["share_of_uniform_routing"] == pytest.approx(1, abs=0.15)
    # So small a model can outrun the server, which then sends tokens together, with no time between them.
    assert result.seconds * 4 > result.details["median_ms_between_tokens"] / 1e3 / 2
    assert (
        result.work.bytes
        < step_work(ModelInfo.of(config), 4, 1, 80, result.details["experts_touched"]).bytes / 2
    )


def test_a_server_that_cannot_start_says_why(config):
    with pytest.raises(CheckFailed, match=r"the server did not start: .*max.model.len"):
        Streams(1, 1 << 19, 1).measure(LAPTOP, config)


def test_a_sweep_leaves_out_what_is_too_large_and_is_drawn(folder, tmp_path):
    shapes = ["--batch", 1, "--batch", 3, "--context", 40, "--context", 100, "--most-tokens", 200]
    lines = bench("engine", folder, *shapes, "--plot", tmp_path / "sweep.svg", "--json").stdout.splitlines()
    names = [json.loads(line)["case"].rpartition("/")[2] for line in lines]
    assert names == ["decode-1-at-40", "decode-3-at-40", "decode-1-at-100"]
    assert "Context of 100" in (tmp_path / "sweep.svg").read_text()
    assert "every batch would hold more" in bench("engine", folder, "--most-tokens", 9, status=1).stderr


def test_a_sweep_is_drawn_though_a_point_fails(folder, tmp_path):
    bench("engine", folder, "--context", 40, "--context", 100_000, "--plot", tmp_path / "sweep.svg", status=1)
    assert "Context of 40" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--most-tokens", 9, "--prefill", 20], "--plot draws decode steps"),
        (["--peers", "--data-parallel-size", 2], "transformers on one rank"),
    ],
)
def test_a_refused_sweep_leaves_no_file(folder, tmp_path, flags, message):
    assert message in bench("engine", folder, "--plot", tmp_path / "sweep.png", *flags, status=1).stderr
    assert not (tmp_path / "sweep.png").exists()


def test_engine_cases_of_a_folder(folder):
    shapes = ["--batch", 1, "--batch", 3, "--context", 100, "--prefill", 200]
    rows = [json.loads(line) for line in bench("engine", folder, *shapes, "--json").stdout.splitlines()]
    assert [row["case"].rpartition("/")[2] for row in rows] == ["decode-1", "decode-3", "prefill-200"]
    assert rows[0]["experts_touched"] == pytest.approx(3 * 3, rel=0.1)
    assert 100 <= rows[1]["mean_context"] < 120
    assert rows[2]["tokens_per_second"] == pytest.approx(200e6 / rows[2]["us"], rel=0.01)


def test_engine_cases_on_several_ranks(folder):
    layout = ["--tensor-parallel-size", 2, "--data-parallel-size", 2]
    row = json.loads(bench("engine", folder, "--batch", 4, "--context", 50, *layout, "--json").stdout)
    assert row["case"].endswith("/2x2/decode-4")
    assert row["tokens_per_second"] == pytest.approx(4e6 / row["us"], rel=0.01)


@pytest.mark.parametrize("flags", [["--tokens", 3], ["--tokens", 600, "--norm"]])
def test_an_all_reduce_is_checked_and_timed(flags):
    row = json.loads(bench("all-reduce", "--hidden", 1024, *flags, "--json").stdout)
    assert row["us"] > row["floor_us"] > 0
    assert 0 < row["check_error"] < 1 / 128


def test_routing_that_favours_few_experts_fails(config, monkeypatch):
    monkeypatch.setattr(EngineCheck, "decode", lambda check, batch: 0)
    monkeypatch.setattr(driver, "random_prompt", lambda engine, length, source: [7] * length)
    request = driver.request
    same_token = {"logit_bias": {7: 100}}
    monkeypatch.setattr(
        driver, "request", lambda prompt, **settings: request(prompt, **same_token | settings)
    )
    with pytest.raises(CheckFailed, match="under 90% of uniform"):
        EngineBench(LAPTOP, config, [Decode(4, 64)]).measure(Decode(4, 64))


def test_a_failed_case_prints_its_cause_and_no_time():
    done = bench("projection", "--inputs", 100, "--json", status=1)
    assert done.stdout == ""
    assert "multiple of 16" in done.stderr


def test_patterns_choose_cases():
    assert [case.name for case in suite.matching("engine/*-mtp")] == ["engine/qwen3.5-35b-fp8/decode-1-mtp"]
    assert "cpu/granite-1b-bf16/decode-1" in bench("suite", "nothing", status=1).stderr


def test_the_suite_times_the_default_model_on_the_cpu():
    (row,) = map(json.loads, bench("suite", "cpu/", "--json").stdout.splitlines())
    assert row["device"] == _core.measure_bandwidth("cpu").device_name
    assert row["floor_us"] * row["bandwidth_gb_s"] * 1e3 == pytest.approx(0.865e9, rel=0.03)


def test_a_request_that_fails_fails_its_case():
    failed = SimpleNamespace(request=0, finish="error", error="its logits are not finite")
    engine = SimpleNamespace(submit=lambda requests: [0], poll=lambda seconds: [failed])
    with pytest.raises(CheckFailed, match="its logits are not finite"):
        driver.complete(engine, [driver.request([1])])
