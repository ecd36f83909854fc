"""Merges benchmark runs into the results file, refits the planner, and rewrites the documentation's tables.

    shunter bench suite --peers --json > run.jsonl
    python scripts/update_results.py run.jsonl

A run may hold any of the cases. Without one, only the fit and the tables are refreshed.
"""

import argparse
import re
import sys
from dataclasses import asdict
from pathlib import Path

from doc_tables import agents, measured, predicted, vllm

from shunter import Error, results
from shunter.plan import calibration
from shunter.plan.cost import efficiencies

ROOT = Path(__file__).resolve().parents[1]
FILE = ROOT / "python/shunter/results/results.jsonl"
TABLES = agents.TABLES | measured.TABLES | predicted.TABLES | vllm.TABLES
BLOCK = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end results -->)", re.DOTALL)


def merge(runs: list[Path]) -> None:
    """Changes only the results in memory, which the planner and the tables read."""
    rows = results.read(FILE)
    for run in runs:
        if not (fresh := results.read(run)):
            raise Error(f"{run} holds no results: write it with `shunter bench suite --json`")
        for case, row in fresh.items():
            before = rows.get(case, {}).get("us")
            change = f": {before:,} -> {row['us']:,} us" if before and "us" in row else ""
            print(f"{'updated' if case in rows else 'added'} {case}{change}")
        rows = results.merged(rows, fresh)
    results.RECORDED.clear()
    results.RECORDED.update(rows)
    results.RECORDED[efficiencies.CASE] |= asdict(calibration.fit(calibration.CASES))


def rendered_pages() -> dict[Path, str]:
    pages = {page: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
    named = {block[2] for text in pages.values() for block in BLOCK.finditer(text)}
    if unknown := named - TABLES.keys():
        raise Error(f"the docs ask for tables that do not exist: {', '.join(sorted(unknown))}")
    if unused := TABLES.keys() - named:
        raise Error(f"no page has the markers of these tables: {', '.join(sorted(unused))}")
    return {
        page: BLOCK.sub(lambda block: f"{block[1]}{TABLES[block[2]]()}\n{block[3]}", text)
        for page, text in pages.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, help="the output of `shunter bench ... --json`")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    arguments = parser.parse_args()
    merge(arguments.runs)
    # Everything is rendered before anything is written, so a failure leaves every file as it was.
    files = rendered_pages() | {FILE: results.as_text(results.RECORDED)}
    stale = [path for path, text in files.items() if path.read_text() != text]
    names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
    if arguments.check and stale:
        raise Error(f"out of date: {names}. Run `python scripts/update_results.py`.")
    for path in stale:
        path.write_text(files[path])
    print(f"rewrote {names}" if stale else "everything is up to date")


if __name__ == "__main__":
    try:
        main()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
