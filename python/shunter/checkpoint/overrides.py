"""`hf_overrides`: changes to config.json that leave the file as it is."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_json

ROPE_SPELLINGS = {"rope_parameters": "rope_scaling", "rope_scaling": "rope_parameters"}
# These describe the trained model and not its scaling, so a new scaling keeps them unless it names them.
TRAINED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def parse_object(name: str, given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """Reads an option that is a JSON object, or from Python a mapping."""
    if given is None:
        return {}
    try:
        tree = json.loads(given) if isinstance(given, str) else dict(given)
        json.dumps(tree, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"{name} must be a JSON object: {error}") from error
    if not isinstance(tree, dict):
        raise InvalidInput(f"{name} must be a JSON object, but is {given!r:.100}")
    return tree


def replaced_keys(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The new values of config.json's top-level keys. As in vLLM, an override replaces its key's whole value,
    but for `text_config`, into which it is merged at every depth."""
    if not overrides:
        return {}
    config = read_json(folder / "config.json", dict[str, Any])
    replaced = _with_one_rope(config, overrides)
    own, given = config.get("text_config"), overrides.get("text_config")
    if isinstance(own, dict) and isinstance(given, dict):
        replaced["text_config"] = _merge(own, _with_one_rope(own, given))
    return replaced


def _with_one_rope(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """transformers treats the two spellings as one setting, so overriding either displaces the other."""
    changed = dict(overrides)
    for name, other in ROPE_SPELLINGS.items():
        if name in overrides and other not in overrides and isinstance(overrides[name], dict | None):
            before = [rope for rope in (config.get(other), config.get(name)) if isinstance(rope, dict)]
            trained = {key: rope[key] for rope in before for key in TRAINED_ROPE_KEYS if key in rope}
            changed |= {name: trained | (overrides[name] or {}), other: None}
    # A key that may stand in two places must end up in only one, or the two would disagree.
    for key in TRAINED_ROPE_KEYS:
        for name in ROPE_SPELLINGS:
            rope = changed.get(name, config.get(name))
            if not isinstance(rope, dict) or key not in rope:
                continue
            if key not in overrides:
                changed |= {key: None} if name in overrides and key in config else {}
            elif key not in (overrides.get(name) or {}):
                changed[name] = rope | {key: overrides[key]}
    return changed


def _merge(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(own)
    for key, value in given.items():
        both_objects = isinstance(value, dict) and isinstance(own.get(key), dict)
        merged[key] = _merge(own[key], value) if both_objects else value
    return merged
