"""A damaged checkpoint either runs or is refused as bad input. Nothing else may happen."""

import json
import os
import shutil
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import write_checkpoint
from shunter import LLM, InvalidInput, SamplingParams

WEIGHTS = "model.safetensors"
KINDS = [("qwen3_moe", "fp8"), ("deepseek_v3", "bf16"), ("qwen3_5_moe", "bf16")]
NUMBERS = [-1, 0, 1, 2, 3, 16, 17, 128, 2**31, 2**63, 2**64, 0.5, 1e-60, 1e60]
WORDS = ["", "F32", "BF16", "F8_E4M3", "U8", "I64", "yarn", "fp8", "llama", "full_attention", "\ud800"]
SCALARS = st.sampled_from([None, True, False, *NUMBERS, *WORDS])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.just("type"), SCALARS)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(
        lambda family, storage: write_checkpoint(tmp_path_factory.mktemp(family), family, storage=storage)
    )


def mutate(data, node):
    """Replaces or removes one member of a JSON tree, at any depth."""
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4)):
        mutate(data, node[key])
    elif data.draw(st.integers(0, 4)):
        node[key] = data.draw(VALUES)
    else:
        del node[key]


def damaged(data, name, content):
    start, end = (8, 8 + int.from_bytes(content[:8], "little")) if name == WEIGHTS else (0, len(content))
    match data.draw(st.sampled_from(["value", "value", "value", "bytes", "cut"])):
        case "cut":
            return content[: data.draw(st.integers(0, end) | st.integers(0, len(content)))]
        case "bytes":
            place, noise = data.draw(st.integers(0, end - 1)), data.draw(st.binary(min_size=1, max_size=8))
            return content[:place] + noise + content[place + len(noise) :]
    tree = json.loads(content[start:end])
    mutate(data, tree)
    text = json.dumps(tree).encode()
    return len(text).to_bytes(8, "little") + text + content[end:] if name == WEIGHTS else text


@pytest.mark.parametrize("name", ["config.json", WEIGHTS, "tokenizer_config.json"])
def test_any_damage_is_harmless_or_refused(checkpoint, tmp_path, name):
    refusals = []

    @settings(max_examples=200)
    @given(st.sampled_from(KINDS), st.data())
    def attempt(kind, data):
        shutil.rmtree(tmp_path)
        shutil.copytree(checkpoint(*kind), tmp_path, copy_function=os.link)
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).unlink()
        (tmp_path / name).write_bytes(damaged(data, name, content))
        try:
            with LLM(tmp_path, device="cpu", cpu_threads=1, max_num_seqs=2, max_num_batched_tokens=16) as llm:
                (answer,) = llm.generate([[1, 2]], SamplingParams(max_tokens=2, ignore_eos=True))
            assert len(answer.outputs[0].token_ids) == 2
        except InvalidInput as error:
            refusals.append(str(error))

    attempt()
    assert len(set(refusals)) > 10
