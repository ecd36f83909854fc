"""Resolves a path or a hub name to a folder on disk."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from shunter._core import InvalidInput
from shunter.checkpoint.deepseek_templates import ENCODERS
from shunter.checkpoint.files import read_json

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# Files are fetched by name, so a repository's model code, pickles and other weights stay on the hub.
SMALL_FILES = [
    "config.json",
    "hf_quant_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    *(encoder.path for encoder in ENCODERS.values()),
]

log = logging.getLogger(__name__)


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def locate(
    model: str, *, weights: bool = True, extras: Sequence[str] = (), revision: str | None = None
) -> Path:
    """The folder of `model`, which is a path or a name on the Hugging Face hub. `extras` are fetched too."""
    if (folder := _local_folder(model, "model", "config.json")) is None:
        folder = _download(
            model, [*SMALL_FILES, *extras, INDEX] if weights else SMALL_FILES, revision=revision, quiet=True
        )
        if weights and (folder / "config.json").is_file():
            _download_weights(model, folder)
    elif revision is not None:
        log.warning("%s is a folder, so the revision %r is ignored", model, revision)
    _refuse_broken_links(folder)
    if not (folder / "config.json").is_file():
        raise InvalidInput(f"{model} has no config.json, so it is not a Hugging Face checkpoint")
    return folder


def locate_draft(model: str) -> Path:
    """The folder of a draft model, which needs only weights."""
    if (folder := _local_folder(model, "draft model", "its safetensors files")) is None:
        folder = _download(model, [INDEX, "config.json", "hf_quant_config.json"], quiet=True)
        _download_weights(model, folder)
    if not any(folder.glob("*.safetensors")):
        raise InvalidInput(f"{model} has no safetensors files, so it cannot be the draft model")
    return folder


def _local_folder(model: str, role: str, contents: str) -> Path | None:
    """Returns None for a name on the hub."""
    if not model:
        raise InvalidInput(f"the {role}'s name is empty; expected a folder or a hub name")
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's method raises for an unknown user)
    if folder.is_file():
        raise InvalidInput(f"{model} is a file; expected the folder that holds {contents}, or a hub name")
    if folder.is_dir():
        return folder
    if not HUB_NAME.fullmatch(model):
        raise InvalidInput(f"{model} is neither a folder nor a hub name such as Qwen/Qwen3-0.6B")
    return None


def _refuse_broken_links(folder: Path) -> None:
    """A snapshot copied out of the hub's cache has broken links, which would pass for absent files."""
    for path in (folder / name for name in SMALL_FILES):
        if path.is_symlink() and not path.exists():
            raise InvalidInput(f"{path} is a link to {path.readlink()}, which does not exist")


def _download_weights(model: str, folder: Path) -> None:
    """As in the engine, model.safetensors overrules an index that does not name it."""

    def missing(names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if not (folder / name).exists())

    def fetch(names: Iterable[str]) -> None:
        if files := missing(names):
            _download(model, files, revision=folder.name)  # A snapshot's folder is named for its commit.

    indexed = read_json(folder / INDEX, _Index).weight_map.values()
    shards = {name for name in indexed if name.endswith(".safetensors")}
    if shards and not missing(shards):
        return
    fetch([SINGLE_FILE])
    if SINGLE_FILE in shards or missing([SINGLE_FILE]):
        fetch(shards)


def _download(name: str, files: list[str], *, revision: str | None = None, quiet: bool = False) -> Path:
    # The import is here so that a local folder does not pay for an HTTP client at start-up.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """The library draws its bars even when every file is cached."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": True} if quiet else {}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
    except errors.RevisionNotFoundError as error:
        raise InvalidInput(f"{name} has no branch, tag or commit named {revision!r} on the hub") from error
    except errors.GatedRepoError as error:
        raise InvalidInput(f"{name} is gated: accept its terms on the hub, then set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InvalidInput(
            f"{name} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub's client lets the errors of several transports through.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InvalidInput(
            f"{name} is not a folder, is not in the cache and could not be downloaded: {reason}"
        ) from error
