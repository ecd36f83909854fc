"""JSON as chat templates print it."""

import json
import re
from typing import Any

from shunter.text.messages import JsonObject
from shunter.text.tokenizer import CUT

_NOT_ASCII = re.compile(f"[^\\x00-~{CUT}]+")


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which is not what models were trained on."""
    if isinstance(value, BrokenArguments):
        return str(value)
    text = json.dumps(value, ensure_ascii=False, indent=indent, **layout)
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


class Arguments(JsonObject):
    """Qwen3.5's template walks a call's arguments as an object, and DeepSeek's adds them to a string."""

    def __str__(self) -> str:
        return to_json(self)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


class BrokenArguments(Arguments):
    """Text that is no JSON object, as when a call was cut short. It prints as it is, and is walked as one
    argument."""

    def __init__(self, text: str) -> None:
        super().__init__(invalid_json=text)

    def __str__(self) -> str:
        return str(self["invalid_json"])
