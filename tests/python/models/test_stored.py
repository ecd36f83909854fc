"""Checkpoints from earlier releases of `shunter quantize` still load, and give the same output."""

import json
from pathlib import Path

import pytest

from shunter.bench import driver

RELEASES = sorted((Path(__file__).parents[2] / "stored").glob("format-*"))


@pytest.mark.parametrize("form", ["fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_a_stored_checkpoint_gives_its_recorded_answer(capfd, form):
    assert RELEASES
    for release in RELEASES:
        expected = json.loads((release / "expected.json").read_text())
        tokens = expected[form]["token_ids"]
        engine = driver.load(release / form, device="cpu", dtype="float32", kv_cache_memory_bytes=1 << 20)
        request = driver.request(expected["prompt"], max_tokens=len(tokens), temperature=0)
        [outputs] = driver.complete(engine, [request])
        assert [output.token for output in outputs] == tokens
        total = sum(output.logprob for output in outputs)
        assert total == pytest.approx(expected[form]["cumulative_logprob"], abs=1e-3)
    assert "unknown keys" not in capfd.readouterr().err
