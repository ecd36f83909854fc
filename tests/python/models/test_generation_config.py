"""Each key of generation_config.json is applied, harmless, refused by name or logged."""

import shutil

import pytest
import transformers

from checkpoints import write_json
from shunter import LLM, InvalidInput, SamplingParams
from shunter.checkpoint.generation_config import IGNORED, UNSUPPORTED, GenerationConfig

PLAIN = {"max_tokens": 100, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def load(random_model, tmp_path_factory):
    folder = shutil.copytree(random_model, tmp_path_factory.mktemp("defaults") / "model")

    def with_settings(settings, **options):
        write_json(folder / "generation_config.json", settings)
        return LLM(folder, device="cpu", kv_cache_memory_bytes=1 << 22, **options)

    return with_settings


def tokens(llm, **params):
    return llm.generate([5, 6, 7], SamplingParams(**PLAIN | params))[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("settings", "same_as", "neutral"),
    [
        ({"presence_penalty": 1.5}, {"presence_penalty": 1.5}, {"presence_penalty": 0}),
        ({"frequency_penalty": 1.5}, {"frequency_penalty": 1.5}, {"frequency_penalty": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}, {"temperature": 1}),
        ({"stop_strings": list("aeiou")}, {"stop": list("aeiou")}, {"stop": []}),
    ],
)
def test_a_default_applies_unless_the_request_overrides_it(load, settings, same_as, neutral):
    plain, tuned = load({}), load(settings)
    assert tokens(tuned) == tokens(plain, **same_as) != tokens(plain)
    assert tokens(tuned, **neutral) == tokens(plain)


def test_unsupported_keys_are_refused_by_name_unless_the_file_is_ignored(load):
    settings = {"num_beams": 4, "suppress_tokens": [3], "typical_p": 1.0, "top_k": 1}
    with pytest.raises(InvalidInput, match=r"generation_config\.json sets num_beams, suppress_tokens, which"):
        load(settings)
    assert tokens(load(settings, generation_config="vllm")) == tokens(load({}))
    with pytest.raises(InvalidInput, match="must be auto or vllm"):
        load({}, generation_config="mine")


def test_only_unknown_keys_are_logged(load, caplog):
    load({"bos_token_id": 1, "do_sample": True, "num_beams": 1, "bad_words_ids": None, "use_cache": True})
    assert caplog.messages == []
    load({"mirostat\n%s": 2})
    assert [message.partition("generation_config.json ")[2] for message in caplog.messages] == [
        'has keys that Shunter does not know, and ignores: ["mirostat\\n%s"]'
    ]


def test_every_key_that_transformers_writes_is_known():
    known = {*GenerationConfig.__struct_fields__, *UNSUPPORTED, *IGNORED}
    assert transformers.GenerationConfig().to_dict().keys() - known == set()
