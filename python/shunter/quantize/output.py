"""The folder that a conversion fills. It has a config.json only once everything else is on the disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shunter._core import InvalidInput

# The staging folder is inside the output and not beside it, because an empty output may be a mount point.
UNFINISHED = "unfinished"
PENDING_CONFIG = "config.json.pending"


def require_unused(output: Path) -> None:
    if output.is_symlink():
        raise InvalidInput(f"{output} is a symbolic link; name the folder itself")
    if output.exists() and not output.is_dir():
        raise InvalidInput(f"{output} is a file; expected a new or empty folder")
    if (output / UNFINISHED).is_dir():
        raise InvalidInput(f"{output} holds a conversion that is running or was killed; if killed, delete it")
    if output.exists() and any(output.iterdir()):
        raise InvalidInput(f"{output} is not empty; expected a new or empty folder")


def require_outside(output: Path, source: Path) -> None:
    # Folders are compared by inode, since a mount can give one folder two names.
    if any(folder.samefile(source) for folder in _existing_folders(output)):
        raise InvalidInput(f"{output} is inside the model's folder, {source}, which must stay as it is")


def require_space(output: Path, needed: int) -> None:
    free = shutil.disk_usage(_existing_folders(output)[0]).free
    if free < needed:
        raise InvalidInput(f"{output} needs {needed / 1e9:.2f} GB, but only {free / 1e9:.2f} GB are free")


def _existing_folders(output: Path) -> list[Path]:
    real = Path(os.path.realpath(output))
    return [path for path in (real, *real.parents) if path.exists()]


@contextmanager
def staged_output(output: Path, config: str) -> Iterator[Path]:
    """Yields a staging folder whose files become the output's at the end. An exception removes them."""
    is_new = not output.exists()
    work = output / UNFINISHED
    work.mkdir(parents=True)  # This fails if another conversion came first.
    moved: list[Path] = []
    try:
        yield work
        files = list(work.iterdir())
        (work / PENDING_CONFIG).write_text(config)
        for path in work.rglob("*"):
            _flush(path)
        for path in files:
            moved.append(output / path.name)
            path.rename(moved[-1])
        _flush(output)
        moved.append(output / "config.json")
        (work / PENDING_CONFIG).rename(moved[-1])
        work.rmdir()
        _flush(output)
    except BaseException:
        for path in reversed(moved):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        shutil.rmtree(work, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                output.rmdir()
        raise


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
