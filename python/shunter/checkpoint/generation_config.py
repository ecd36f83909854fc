"""What a checkpoint's publisher says about how to sample from it."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_json

# These change the tokens, and Shunter lacks them. Each is refused unless it is null or holds the value here.
UNSUPPORTED: dict[str, object] = {
    "assistant_ensemble_weight": None,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
IGNORED = {
    # These say where the file came from.
    *("_commit_hash", "_from_model_config", "transformers_version", "trust_remote_code"),
    # The tokenizer and the chat template write a prompt's first token, and nothing is padded.
    *("bos_token_id", "decoder_start_token_id", "pad_token_id"),
    # The request and --max-model-len decide these.
    *("max_cache_len", "max_length", "num_return_sequences"),
    # These matter only in beam search, which is refused.
    *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "renormalize_logits"),
    # These say how transformers runs a model, and what it returns.
    *(
        "cache_config",
        "cache_implementation",
        "compile_config",
        "continuous_batching_config",
        "disable_compile",
    ),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "prefill_chunk_size"),
    *("remove_invalid_values", "return_dict_in_generate", "return_legacy_cache", "use_cache"),
    # These configure transformers' speculative decoding, which changes no token.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "is_assistant"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("prompt_lookup_num_tokens", "speculation_type", "target_lookbehind", "use_mtp"),
}

Config = TypeVar("Config", bound=msgspec.Struct)

log = logging.getLogger(__name__)


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None

    @property
    def end_tokens(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())


class _ModelConfig(_EndTokens):
    text_config: _EndTokens | None = None  # A multimodal model keeps its language model's config here.


class GenerationConfig(_EndTokens):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    max_new_tokens: int | None = None
    stop_strings: str | list[str] | None = None


def read_generation_config(
    folder: Path,
    *,
    sampling: bool = True,
    overrides: Mapping[str, Any] | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
) -> GenerationConfig:
    """Adds config.json's end tokens to the file's. Without `sampling`, only end tokens come from the files.
    `overrides` go before generation_config.json, and `hf_overrides` before config.json."""
    path = folder / "generation_config.json"
    config = read_json(path, GenerationConfig if sampling else _EndTokens)
    if isinstance(config, GenerationConfig):
        _check_other_keys(path)
        if config.do_sample is False:
            config.temperature = 0
    else:
        config = GenerationConfig(config.eos_token_id)
    overrides = dict(overrides or {})
    if unknown := sorted(overrides.keys() - set(GenerationConfig.__struct_fields__)):
        known = ", ".join(GenerationConfig.__struct_fields__)
        raise InvalidInput(f"override_generation_config cannot set {unknown[0]!r}; it takes {known}")
    if overrides.get("do_sample") is False:
        overrides["temperature"] = 0
    elif overrides.get("do_sample") and config.do_sample is False:
        overrides.setdefault("temperature", read_json(path, GenerationConfig).temperature)
    config = _overridden(config, overrides, "override_generation_config")
    model = _overridden(read_json(folder / "config.json", _ModelConfig), hf_overrides or {}, "hf_overrides")
    config.eos_token_id = sorted(
        config.end_tokens | model.end_tokens | (model.text_config or model).end_tokens
    )
    return config


def _overridden(config: Config, overrides: Mapping[str, Any], option: str) -> Config:
    try:
        return msgspec.convert({**msgspec.to_builtins(config), **overrides}, type(config))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{option} is malformed: {error}") from error


def _check_other_keys(path: Path) -> None:
    settings: dict[str, Any] = {
        key: value for key, value in read_json(path, dict).items() if value is not None
    }
    if refused := [key for key, neutral in UNSUPPORTED.items() if settings.get(key, neutral) != neutral]:
        raise InvalidInput(
            f"{path} sets {', '.join(refused)}, which Shunter cannot apply;"
            " --generation-config vllm serves without the file's sampling settings"
        )
    if unknown := sorted(settings.keys() - {*GenerationConfig.__struct_fields__, *UNSUPPORTED, *IGNORED}):
        log.warning("%s has keys that Shunter does not know, and ignores: %.1000s", path, json.dumps(unknown))
