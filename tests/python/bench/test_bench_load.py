"""The suite's load cases, on a small model and the CPU."""

import json

import pytest

from shunter.bench.engine import load
from shunter.bench.engine.random_checkpoint import write_checkpoint
from shunter.bench.report import CheckFailed, Machine
from shunter.model_info.presets import PRESETS
from shunter.model_info.settings import Layout

SMALL = PRESETS["qwen3-30b-bf16"] | {
    "num_hidden_layers": 1,
    "vocab_size": 512,
    "num_attention_heads": 4,
    "num_experts": 2,
    "num_experts_per_tok": 2,
}
CPU = Machine("cpu", "CPU", 1)


def test_a_load_is_timed_until_the_weights_are_in_place():
    row = json.loads(load.Load(SMALL, Layout(1, 2)).measure(CPU).as_json("load"))
    assert 0 < row["us"] <= row["ready_us"]
    assert row["bytes"] == pytest.approx(2 * 2048 * (2 * 512 + 4 * 512 + 6 * 768), rel=0.01)


def test_an_expert_that_differs_from_its_file_fails_the_check(tmp_path, monkeypatch):
    check = load._check

    def check_without_an_expert(folder, *rest):
        with (folder / "model-00001.safetensors").open("r+b") as file:
            file.seek(1 << 20)
            file.write(bytes(3 << 20))
        return check(folder, *rest)

    monkeypatch.setattr(load, "_check", check_without_an_expert)
    with pytest.raises(CheckFailed, match="log-probabilities differ"):
        load.Load(SMALL).measure_folder(CPU, tmp_path, write_checkpoint(SMALL, tmp_path))
