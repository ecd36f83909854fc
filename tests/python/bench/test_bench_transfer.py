"""The transfer benchmarks. Their speed is not judged here, since tests share the machine."""

import json

import pytest

from commands import run


def rows_of(*arguments):
    done = run("bench", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_each_case_of_the_suite_runs_beside_its_peer():
    rows = rows_of("suite", "transfer/")
    sizes = {"tcp/write-256KiB": 256 << 10, "shm/paged-16KiB": 256 * 16 << 10, "local/scatter-63": 63 * 64}
    assert [row["case"] for row in rows] == [f"transfer/{name}" for name in sizes]
    for row, nbytes in zip(rows, sizes.values(), strict=True):
        assert row["gb_s"] == pytest.approx(nbytes / row["us"] / 1e3, abs=1e-4, rel=0.01)
        assert min(row["us"], row["peer_us"]) > nbytes / 1e6  # No core copies 1 TB/s.


def test_a_provider_without_a_bare_loop_shows_no_peer():
    done = run("bench", "transfer", "--provider", "local", "--size", 1000, "--pages", 5, "--depth", 3)
    assert done.stdout.startswith("transfer/local/paged-5x1000B on "), done.stderr
    assert "peer" not in done.stdout


def test_a_shape_that_is_too_large_is_refused():
    done = run("bench", "transfer", "--size", 1 << 30)
    assert (done.returncode, done.stdout) == (1, "")
    assert "64 slots of 1073741824 bytes are over the limit" in done.stderr
