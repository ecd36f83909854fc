"""JSON that every client reads the same way."""

import json
from typing import Any

import msgspec


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise ValueError("a key has two values")
    return members


def decode(text: str) -> Any:
    """Raises ValueError for NaN, 1e999, a lone surrogate or two values for one key, as for malformed JSON."""
    try:
        msgspec.json.decode(text)
        return json.loads(text, object_pairs_hook=_distinct)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError("this is not JSON") from error
