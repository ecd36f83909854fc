"""Tests checkpoints that transformers has saved again, as it does for a fine-tuned or pruned model."""

import json

import pytest
import transformers
from safetensors import safe_open

from checkpoints import FAMILIES, SPARSE_FAMILIES, write_checkpoint
from parity import assert_same_tokens, generate, random_prompts
from shunter.bench import driver
from shunter.plan.search.model import Model
from shunter.quantize.convert import convert
from shunter.quantize.formats import Format


def answers_of(folder, **options):
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 2, "kv_cache_memory_bytes": 8 << 20}
    engine = driver.load(folder, **settings | options)
    return generate(engine, random_prompts(engine, (9,)), 3)


@pytest.mark.parametrize("family", FAMILIES | SPARSE_FAMILIES)
def test_every_key_that_transformers_writes_is_known(tmp_path, capfd, family):
    folder = write_checkpoint(tmp_path, family)
    transformers.AutoConfig.from_pretrained(folder).to_json_file(folder / "config.json", use_diff=False)
    capfd.readouterr()
    answers_of(folder)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_saved_as_a_causal_model_loads_converts_and_plans(tmp_path, family):
    original, saved = write_checkpoint(tmp_path / "original", family), tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(original, dtype="float32").save_pretrained(saved)
    assert json.loads((saved / "config.json").read_text())["model_type"] == f"{family}_text"
    with safe_open(saved / "model.safetensors", "pt") as file:
        assert "model.language_model.embed_tokens.weight" in set(file.keys())

    assert_same_tokens(answers_of(saved), answers_of(original))
    convert(str(saved), tmp_path / "converted", Format.mxfp8)
    assert_same_tokens(answers_of(tmp_path / "converted"), answers_of(original, quantization="mxfp8"))
    assert Model.read(str(saved)).info.layers == Model.read(str(original)).info.layers
