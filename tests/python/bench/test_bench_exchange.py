"""The exchange's benchmarks, on the CPU. Their speed is not judged here, since tests share the machine."""

import json

import pytest

from commands import run
from nodes import run_nodes

HIDDEN, TOKENS, TOP_K = 256, 16, 4
SMALL = ("--hidden", HIDDEN, "--tokens", TOKENS, "--top-k", TOP_K, "--experts", 16, "--ranks", 4)


def bench(*arguments):
    return run("bench", "exchange", "--device", "cpu", *SMALL, *arguments)


def row_of(*arguments):
    done = bench(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("mode", ["decode", "prefill"])
def test_a_step_is_checked_and_timed(mode):
    row = row_of(f"--{mode}", "--ranks-per-node", 2)
    assert row["case"] == f"ep/{mode}-step/4x{TOKENS}"
    assert row["us"] > row["floor_us"] > 0
    assert 0 < row["check_error"] < 1 / 256
    assert row["placement"] == "4 ranks on the CPU"


@pytest.mark.parametrize(
    ("arguments", "placement"),
    [
        (("exchange", *SMALL, "--ranks-per-node", 2, "--transport", "tcp"), ", in groups of 2 over tcp"),
        (("all-reduce", "--ranks", 4, "--hidden", HIDDEN, "--norm"), ""),
    ],
)
def test_the_ranks_are_dealt_to_the_nodes_that_there_are(arguments, placement):
    first, second = run_nodes(2, "bench", *arguments, "--device", "cpu", "--json")
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), (first, second)
    row = json.loads(first.stdout)
    assert row["placement"] == "4 ranks on the CPU of 2 nodes" + placement
    assert row["us"] > 0
    assert 0 < row["check_error"] < 1 / 128


def test_the_halves_add_up():
    row = row_of("--measure", "halves", "--ranks-per-node", 2)
    halves = [us for name, us in row.items() if name.endswith("_us")]
    assert len(halves) == 4
    assert min(halves) > 0
    assert row["us"] == pytest.approx(sum(halves), rel=1e-4)


def test_the_proxy_is_timed():
    assert row_of("--measure", "proxy", "--ranks-per-node", 2)["us"] > 0


def test_traffic_counts_one_write_each_way_for_each_link():
    decode = row_of("--measure", "traffic", "--ranks-per-node", 2)
    prefill = row_of("--measure", "traffic", "--ranks-per-node", 2, "--prefill")
    assert (decode["writes"], prefill["writes"]) == (4, 2)
    returned_mb = TOKENS * TOP_K / 2 * HIDDEN * 2 / 1e6  # Half of the experts are on the other node.
    assert returned_mb < decode["written_mb"] < 2 * returned_mb
    assert prefill["written_mb"] < decode["written_mb"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--top-k", 17), "a token cannot choose 17 of 16 experts"),
        (("--measure", "halves", "--prefill"), "cannot be timed alone"),
        (("--hidden", 100), "100"),
        (("--measure", "proxy", "--nnodes", 2), "runs in one process"),
    ],
)
def test_a_bad_shape_is_refused(arguments, message):
    done = bench(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
