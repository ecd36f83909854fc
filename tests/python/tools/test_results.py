"""The results file, and the script that merges runs into it and writes the documentation's tables."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shunter import InvalidInput, results
from shunter.bench.cli import suite
from shunter.bench.floors import Work
from shunter.bench.report import Machine, Peer, Result, as_json
from shunter.plan.calibration import CASES, Use

ROOT = Path(__file__).parents[3]
FILE = "python/shunter/results/results.jsonl"
H200 = Machine("cuda", "NVIDIA H200", 4321e9)
DECODE, EXPERTS = "engine/qwen3-30b-fp8/decode-1", "experts/qwen3-235b-fp8/8x1"


def line(case, us, *peers, machine=H200):
    return as_json(case, Result(machine, us * 1e-6, Work(1e6), 0, tokens=1, peers=peers))


def rows(*lines):
    return results.parse(lines, "a run")


def update(root, *arguments):
    command = [sys.executable, root / "scripts/update_results.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    for folder in ("docs", "scripts", Path(FILE).parent):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_tables_the_readme_and_the_fit_agree_with_the_results_file():
    done = update(ROOT, "--check")
    assert done.returncode == 0, done.stderr


def test_every_row_says_how_it_was_measured():
    in_suite = {case.name for case in suite.CASES}
    others = {case: row for case, row in results.RECORDED.items() if case not in in_suite}
    assert [case for case, row in others.items() if not row.keys() & {"command", "source"}] == []
    assert {case.name for case in CASES if case.use is Use.FITTED} <= in_suite


def test_a_partial_run_changes_the_file_the_fit_and_the_pages(checkout):
    slower = round(results.RECORDED[DECODE]["us"] * 1.1)
    (run := checkout / "run.jsonl").write_text(f"Leaving out 3 GPU cases\n{line(DECODE, slower)}\n")
    assert update(checkout, run).returncode == 0

    after = results.read(checkout / FILE)
    assert {case for case, row in after.items() if row != results.RECORDED[case]} == {
        DECODE,
        "planner/efficiencies",
    }
    assert after["planner/efficiencies"]["kernel_us"] > results.RECORDED["planner/efficiencies"]["kernel_us"]
    assert f"context 1,024 | {1e6 / slower:.0f} |" in (checkout / "README.md").read_text()
    page = (checkout / "docs/operators/performance.md").read_text()
    assert f"| Decode, batch 1 | {slower:,} |" in page
    assert "(4,321 to " in page
    assert "† marks a peer's time from an earlier run" in page


@pytest.mark.parametrize(
    ("speed_up", "verdict"),
    [
        (0.8, "**vLLM is still faster** for Qwen3-30B-A3B at decode of 64 streams (0.80). Shunter is"),
        (1.249, "under 1.25 times as fast, for Qwen3-30B-A3B at decode of 64 streams (1.24)."),
        (1.25, "vLLM is faster in no measured case. Shunter is at least 1.25 times as fast in all."),
    ],
    ids=["lost", "close", "ahead"],
)
def test_a_run_over_http_is_set_beside_vllms_recorded_times(checkout, speed_up, verdict):
    vllm = {
        case: row["earlier_peers"]
        for case, row in results.RECORDED.items()
        if "vLLM" in row.get("earlier_peers", {})
    }
    times = {case: peers["vLLM"]["us"] / 2 for case, peers in vllm.items()}
    times["side/qwen3-30b/decode-64"] *= 2 / speed_up
    times["side/another/load"] = 1
    lines = [json.dumps({"case": case, "device": H200.name, "us": us}) for case, us in times.items()]
    (run := checkout / "run.jsonl").write_text("\n".join(lines))
    assert update(checkout, run).returncode == 0

    after = results.read(checkout / FILE)
    assert {case: after[case]["earlier_peers"] for case in vllm} == vllm
    assert all("source" in after[case] for case in times)
    for page in ("README.md", "docs/operators/performance.md"):
        assert verdict in " ".join((checkout / page).read_text().split())


def test_a_figure_that_was_edited_by_hand_fails_the_check(checkout):
    readme = checkout / "README.md"
    readme.write_text(edited := readme.read_text().replace("context 1,024 | ", "context 1,024 | 1", 1))
    done = update(checkout, "--check")
    assert (done.returncode, readme.read_text()) == (1, edited)
    assert "out of date: README.md." in done.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no results"),
        (line(EXPERTS, 40) + "\n" + line(DECODE, 2000)[:30], "line 2, is not JSON"),
        (line(DECODE, 2000, machine=Machine("cuda", "NVIDIA H100", 3e12)), "measured on NVIDIA H100"),
    ],
    ids=["empty", "cut-short", "another-gpu"],
)
def test_a_bad_run_changes_nothing(checkout, text, cause):
    (run := checkout / "run.jsonl").write_text(text)
    done = update(checkout, run)
    assert done.returncode == 1
    assert cause in done.stderr
    assert (checkout / FILE).read_text() == (ROOT / FILE).read_text()


@pytest.mark.parametrize(
    "row", [{"us": 1}, {"case": "a", "device": "b", "us": 0}, {"case": "a", "device": "b", "us": "1"}]
)
def test_a_row_needs_a_name_a_device_and_a_real_time(row):
    with pytest.raises(InvalidInput, match="a run, line 1"):
        rows(json.dumps(row))


def test_a_peer_that_did_not_run_again_keeps_the_time_that_it_was_compared_with():
    first = rows(line(EXPERTS, 40, Peer("A", 50, "1"), Peer("B", 80, "2")))
    second = results.merged(first, rows(line(EXPERTS, 30, Peer("B", 70, "3"))))
    earlier = {"us": 50, "version": "1", "beside_us": 40, "device": H200.name}
    assert (second[EXPERTS]["peers"], second[EXPERTS]["earlier_peers"]) == ({"B": 70}, {"A": earlier})
    third = results.merged(second, rows(line(EXPERTS, 20, Peer("A", 45, "4"), Peer("B", 60, "3"))))
    assert "earlier_peers" not in third[EXPERTS]


def test_a_case_outside_the_suite_keeps_its_command():
    case = "engine/deepseek-v3-fp8/12-layers/decode-1"
    after = results.merged(results.RECORDED, rows(line(case, 2500)))
    assert (after[case]["us"], after[case]["command"]) == (2500, results.RECORDED[case]["command"])
    assert list(after) == list(results.RECORDED)
