"""Tests a trained Llama, whose weights and activations have the outliers that random ones lack."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from parity import Oracle, assert_exact, generate
from shunter.bench import driver

TEXTS = [
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n",
    "A shunter is a small locomotive that " + "moves wagons from one siding to the next, and then " * 8,
    "def fibonacci(n):\n",
]


@pytest.fixture(scope="module")
def folder():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(
        snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    )


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_smollm2_agrees_with_transformers(folder, oracle, dtype):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine = driver.load(folder, device="cpu", dtype=dtype)
    answers = generate(engine, [tokenizer.encode(text).ids for text in TEXTS], 16)
    assert "Paris" in tokenizer.decode(answers[0].tokens)
    if dtype == "float32":
        assert_exact(answers, oracle.exact)
    else:
        oracle.assert_close(answers, "SmolLM2")
