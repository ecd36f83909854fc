"""What a checkpoint's publisher says about how to sample from it."""

from pathlib import Path

import msgspec

from shunter.checkpoint.files import read_json


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None

    @property
    def end_tokens(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())


class _ModelConfig(_EndTokens):
    text_config: _EndTokens | None = None  # Where a model that also sees images keeps its language model's.


class GenerationConfig(_EndTokens):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None


def read_generation_config(folder: Path) -> GenerationConfig:
    """generation_config.json, with config.json's end tokens added to its own."""
    config = read_json(folder / "generation_config.json", GenerationConfig)
    model = read_json(folder / "config.json", _ModelConfig)
    config.eos_token_id = sorted(
        config.end_tokens | model.end_tokens | (model.text_config or model).end_tokens
    )
    return config
