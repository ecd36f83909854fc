"""`hf_overrides` and `override_generation_config` act as edits to a checkpoint's files would."""

import json
import shutil

import pytest

from checkpoints import write_checkpoint
from shunter import LLM, InvalidInput, SamplingParams
from shunter.checkpoint.overrides import replaced_keys
from shunter.generation.options import EngineOptions

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def answer(folder, **options):
    with LLM(str(folder), device="cpu", dtype="float32", kv_cache_memory_bytes=2**26, **options) as llm:
        output = llm.generate([list(range(40))], SamplingParams(temperature=0, max_tokens=4, logprobs=0))
        return output[0].outputs[0].cumulative_logprob, llm.info().max_model_len


def test_an_override_inside_text_config_equals_the_edit(tmp_path):
    folder = write_checkpoint(tmp_path / "plain", "qwen3_5_moe", hidden_size=128)
    edited = shutil.copytree(folder, tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= YARN
    (edited / "config.json").write_text(json.dumps(config))
    overridden = answer(folder, hf_overrides={"text_config": {"rope_parameters": YARN}})
    assert overridden == answer(edited)
    assert overridden[0] != answer(folder)[0]
    assert overridden[1] == 4096


@pytest.mark.parametrize(
    ("config", "overrides", "replaced"),
    [
        ({"a": {"b": 1}}, {"a": {"c": 2}}, {"a": {"c": 2}}),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5}},
            {"rope_scaling": YARN},
            {"rope_scaling": YARN | {"rope_theta": 5}, "rope_parameters": None},
        ),
        (
            {"rope_theta": 5, "rope_scaling": {"type": "yarn", "factor": 40}},
            {"rope_parameters": YARN | {"rope_theta": 6}},
            {"rope_parameters": YARN | {"rope_theta": 6}, "rope_scaling": None, "rope_theta": None},
        ),
        (
            {"rope_parameters": {"rope_theta": 5}},
            {"rope_theta": 6},
            {"rope_theta": 6, "rope_parameters": {"rope_theta": 6}},
        ),
    ],
)
def test_an_override_displaces_the_other_spellings_of_its_setting(tmp_path, config, overrides, replaced):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert replaced_keys(tmp_path, overrides) == replaced


def test_overrides_reach_the_end_tokens_and_the_sampling_defaults(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    overrides = {"hf_overrides": '{"eos_token_id": 2}', "override_generation_config": {"top_k": 5}}
    config = EngineOptions(**overrides).read_generation_config(tmp_path)
    assert (config.end_tokens, config.temperature, config.top_k) == ({2}, 0.6, 5)
    config = EngineOptions(generation_config="vllm", **overrides).read_generation_config(tmp_path)
    assert (config.temperature, config.top_k) == (None, 5)


def test_the_operators_max_new_tokens_limits_every_request(random_model):
    with LLM(str(random_model), device="cpu", override_generation_config={"max_new_tokens": 3}) as llm:
        asked = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (2, 9, None)]
        results = llm.generate([[1]] * 3, asked)
    assert [len(result.outputs[0].token_ids) for result in results] == [2, 3, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hf_overrides": "{'a': 1}"}, "hf_overrides must be a JSON object"),
        ({"hf_overrides": "[]"}, "hf_overrides must be a JSON object"),
        ({"hf_overrides": {"vocab_size": -1}}, "config.json with hf_overrides: vocab_size is -1"),
        ({"override_generation_config": {"num_beams": 4}}, "cannot set 'num_beams'"),
        ({"override_generation_config": {"top_p": 7}}, "with override_generation_config: top_p"),
    ],
)
def test_a_bad_override_is_named(random_model, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        answer(random_model, **options)
