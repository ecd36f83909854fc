"""Reads a checkpoint's files, with errors that name the file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from shunter._core import InvalidInput

Schema = TypeVar("Schema")
MODEL_FILES = (".safetensors", ".safetensors.index.json", "config.json")  # These are suffixes of file names.


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{path} cannot be read: {error}") from error
    if not text.strip():
        raise InvalidInput(f"{path} is empty")
    if text.startswith("version https://git-lfs"):
        raise InvalidInput(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder"
        )
    return text


def read_json(path: Path, schema: type[Schema]) -> Schema:
    """A missing file reads as an empty object."""
    try:
        # msgspec's parser will not do: transformers writes Infinity and NaN into these files.
        tree = json.loads(read_text(path)) if path.exists() else {}
        json.dumps(tree, ensure_ascii=False).encode()  # Encoding refuses half of a surrogate pair.
        return msgspec.convert(tree, schema, str_keys=True)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidInput(f"{path} is malformed: {error}") from error


class FileVersions:
    """Records the version of each weights file and config in a folder, so as to detect a change."""

    def __init__(self, folder: Path) -> None:
        paths = (path for path in folder.iterdir() if path.name.endswith(MODEL_FILES))
        self._statuses = {path: _status_of(path) for path in sorted(paths)}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Fails if a file has changed by the end of the block. That replaces any error that it caused."""
        try:
            yield
        except Exception:
            self._require_unchanged()
            raise
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        for path, before in self._statuses.items():
            if not _is_same_version(before, _status_of(path)):
                raise InvalidInput(
                    f"{path} changed while it was being read: "
                    "start again once nothing writes to the checkpoint"
                )


def _status_of(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _is_same_version(before: os.stat_result | None, now: os.stat_result | None) -> bool:
    """Makes the same test as src/checkpoint/input_file.cpp, which explains it."""
    if before is None or now is None:
        return before is now
    return (before.st_ino, before.st_size, before.st_mtime_ns) == (
        now.st_ino,
        now.st_size,
        now.st_mtime_ns,
    ) and (before.st_ctime_ns == now.st_ctime_ns or before.st_nlink != now.st_nlink)
