"""The special tokens and the chat template, in each of the forms that transformers has saved."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from shunter.checkpoint.deepseek_templates import ENCODERS, deepseek_template
from shunter.checkpoint.files import read_json, read_text


@dataclass(frozen=True)
class TokenizerConfig:
    special_tokens: dict[str, str]  # An example is {"eos_token": "<|im_end|>"}.
    chat_template: str | None
    model_type: str = ""


class _ModelType(msgspec.Struct):
    model_type: str = ""


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


class AddedToken(msgspec.Struct):
    content: Annotated[str, msgspec.Meta(min_length=1)]
    special: bool = False


class _AddedTokens(msgspec.Struct):
    added_tokens_decoder: dict[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)], AddedToken] = {}


def read_added_tokens(folder: Path) -> dict[int, AddedToken]:
    return read_json(folder / "tokenizer_config.json", _AddedTokens).added_tokens_decoder


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    special_tokens = _special_tokens(folder / "special_tokens_map.json")
    special_tokens |= _special_tokens(folder / "tokenizer_config.json")
    template, model_type = _chat_template(folder), read_json(folder / "config.json", _ModelType).model_type
    if template is None and model_type in ENCODERS:
        template = deepseek_template(folder, model_type)
    return TokenizerConfig(special_tokens, template, model_type)


def read_chat_template(given: str | Path) -> str:
    """Takes a file's name or, as vLLM does, the template's own text."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    # Blank lines after the last statement are an editor's, and would end up in every prompt.
    return re.sub(r"(?<=[%#]})\s+\Z", "", read_text(Path(given)))


def _special_tokens(path: Path) -> dict[str, str]:
    tokens = {}
    for name, value in read_json(path, dict[str, Any]).items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _chat_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    templates = read_json(folder / "tokenizer_config.json", _Templates).chat_template
    if isinstance(templates, list):
        return next((entry.template for entry in templates if entry.name == "default"), None)
    return templates
