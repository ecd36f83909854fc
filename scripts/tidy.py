"""Runs clang-tidy in parallel over a built Ninja folder, and skips files that passed unchanged before.

python scripts/tidy.py BUILD_FOLDER [--each-file] [CLANG_TIDY_OPTION...]

Most of a file's time goes to its headers, so a folder's files are checked as one unit, unless --each-file is
given. The files of a unit that fails are checked again one by one, and those results are the ones reported.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

TIDY = "clang-tidy-14"
ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "shunter", "tidy")
# Any #undef makes readability-duplicate-include forget the includes of the file before.
BETWEEN_FILES = b"\n#undef SHUNTER_NEXT_FILE\n"


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...]
    record: Path  # This file exists once the source has passed with the same inputs.


@cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def read_entry(build: Path, options: list[str], entry: dict[str, str]) -> Source:
    """The record's name covers the settings, the flags and each file compiled, but not where the clone is."""
    _, *flags, _, target, _, _ = shlex.split(entry["command"])  # COMPILER FLAGS... -o TARGET -c FILE
    _, *inputs = subprocess.check_output(["ninja", "-t", "deps", target], cwd=build, text=True).splitlines()
    files = [build / line.strip() for line in inputs if line]
    if not files:
        sys.exit(f"error: {target} has not been built in {build}")
    settings = repr([TIDY, options, entry["command"].replace(str(ROOT), "")]).encode()
    fingerprint = hashlib.sha256(b"".join([settings, *map(digest_of, [CONFIG, *files])])).hexdigest()
    # Code generation does not matter to the checks, and would split a folder into several units.
    flags = [flag for flag in flags if not flag.startswith(("-O", "-ffp-"))]
    return Source(Path(entry["file"]), tuple(flags), PASSED / fingerprint)


def group_into_units(sources: list[Source], each_file: bool) -> list[list[Source]]:
    """Returns the largest units first, so that the cores finish together."""
    units = defaultdict(list)
    for source in sources:
        # Highway includes such a file again for each instruction set.
        alone = each_file or b"hwy/foreach_target.h" in source.path.read_bytes()
        units[source.path if alone else source.path.parent, source.flags].append(source)
    return sorted(units.values(), key=len, reverse=True)


def findings_in(options: list[str], unit: list[Source]) -> str:
    """Returns what clang-tidy reports, or "" if the unit is clean."""
    first = unit[0]
    with tempfile.NamedTemporaryFile(suffix=".cpp", buffering=0) as joined:
        # The files are pasted, not included: the checks for unused names look only at the main file.
        joined.write(BETWEEN_FILES.join(source.path.read_bytes() for source in unit))
        command = [TIDY, "--quiet", f"--config-file={CONFIG}", *options]
        command += [joined.name if len(unit) > 1 else str(first.path)]
        command += ["--", *first.flags, f"-iquote{first.path.parent}"]
        run = subprocess.run(command, capture_output=True, text=True)
    return "" if run.returncode == 0 else run.stdout or run.stderr or f"{TIDY} ended with {run.returncode}"


def count_failures(options: list[str], unit: list[Source]) -> int:
    findings = findings_in(options, unit)
    if not findings:
        for source in unit:
            source.record.touch()
        return 0
    if len(unit) == 1:
        print(findings, flush=True)
        return 1
    failures = sum(count_failures(options, [source]) for source in unit)
    if not failures:
        print(
            f"note: {unit[0].path.parent} is clean only file by file, which is slow:\n{findings}", flush=True
        )
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("build", type=Path)
    parser.add_argument("--each-file", action="store_true")
    arguments, options = parser.parse_known_args()
    # clang 14 cannot parse this CUDA, so .cu files are left to nvcc's warnings.
    ours = {str(path) for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.cpp")}
    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    sources = [read_entry(arguments.build, options, entry) for entry in entries if entry["file"] in ours]
    units = group_into_units(
        [source for source in sources if not source.record.exists()], arguments.each_file
    )
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = sum(pool.map(partial(count_failures, options), units))
    print(f"clang-tidy: {len(sources) - failures} of {len(sources)} files are clean")
    return 0 if sources and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
