"""Tests a trained Llama, whose weights and activations have the outliers that random ones lack."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from parity import Oracle, assert_exact, generate
from shunter.bench import driver
from shunter.generation.speculation import SpeculativeConfig

TEXTS = [
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n",
    "A shunter is a small locomotive that " + "moves wagons from one siding to the next, and then " * 8,
    "def fibonacci(n):\n",
]
EDIT = (
    "<|im_start|>user\nFix the spelling in this text, and change nothing else:\n\n"
    "A shunter is a small locomotive that moves wagons around a yard. It sorts them onto the right sidings, "
    "and then pushes them togeter to make up a train. Most shunters are slow, but they can pull very heavy "
    "loads, and their drivers can see well in both directions.<|im_end|>\n<|im_start|>assistant\n"
)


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


def test_an_edit_accepts_a_draft_a_step_and_gives_the_same_text(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(EDIT).ids
    answers = []
    for options in ({}, SpeculativeConfig("ngram", num_speculative_tokens=4).engine_options()):
        engine = driver.load(folder, device="cpu", dtype="float32", **options)
        (outputs,) = driver.complete(engine, [driver.request(prompt, max_tokens=40, temperature=0)])
        answers.append([output.token for output in outputs])
    assert answers[1] == answers[0]
    stats = engine.stats()
    print(f"{sum(stats.accepted_by_position)} drafts accepted in {stats.steps} steps")
    assert sum(stats.accepted_by_position) >= stats.steps
