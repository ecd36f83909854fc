"""Runs clang-tidy in parallel over a built Ninja folder, and skips files that passed unchanged before.

python scripts/tidy.py BUILD_FOLDER [CLANG_TIDY_OPTION...]
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

TIDY = "clang-tidy-14"
ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "shunter", "tidy")


@cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def fingerprint(build: Path, options: list[str], command: str) -> str:
    """Covers the settings, the flags and every file that the compiler read, but not where the clone is."""
    words = shlex.split(command)
    target = words[words.index("-o") + 1]
    _, *inputs = subprocess.check_output(["ninja", "-t", "deps", target], cwd=build, text=True).splitlines()
    files = [build / line.strip() for line in inputs if line]
    if not files:
        sys.exit(f"error: {target} has not been built in {build}")
    settings = repr([TIDY, options, command.replace(str(ROOT), "")]).encode()
    return hashlib.sha256(b"".join([settings, *map(digest_of, [ROOT / ".clang-tidy", *files])])).hexdigest()


def passes(build: Path, options: list[str], entry: dict[str, str]) -> bool:
    record = PASSED / fingerprint(build, options, entry["command"])
    if not record.exists():
        run = subprocess.run(
            [TIDY, "--quiet", "-p", build, *options, entry["file"]], capture_output=True, text=True
        )
        if run.returncode != 0:
            print(run.stdout or run.stderr, flush=True)
            return False
        record.touch()
    return True


def main() -> int:
    build, options = Path(sys.argv[1]).resolve(), sys.argv[2:]
    # clang 14 cannot parse this CUDA, so .cu files are left to nvcc's warnings.
    ours = {str(path) for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.cpp")}
    entries = [e for e in json.loads((build / "compile_commands.json").read_text()) if e["file"] in ours]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(partial(passes, build, options), entries))
    print(f"clang-tidy: {clean} of {len(entries)} files are clean")
    return 0 if entries and clean == len(entries) else 1


if __name__ == "__main__":
    sys.exit(main())
