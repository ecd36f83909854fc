"""The one file of measured times. The planner and the tables in the documentation read it.

Each line is a JSON object as `shunter bench suite --json` prints it, and is named by its `case`. A line that
the suite does not write has the `command` that does, or else its `source`. docs/operators/performance.md
lists the other keys.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shunter._core import InvalidInput

Row = dict[str, Any]
Results = dict[str, Row]  # The rows by case, in the file's order.

FILE = Path(__file__).with_name("results.jsonl")
REFERENCE_GPU = "H200"  # The planner scales every other GPU from this one.
SIDE_BY_SIDE = "side/"  # These cases are timed by a client over HTTP, so that other servers can be too.
SIDE_BY_SIDE_SOURCE = "the load over HTTP that docs/operators/performance.md describes"


def parse(lines: Iterable[str], origin: object) -> Results:
    """Skips the lines that are not objects, so that a log with progress messages in it can be read."""
    rows: Results = {}
    for number, line in enumerate(lines, 1):
        if not line.startswith("{"):
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise InvalidInput(f"{origin}, line {number}, is not JSON: {error}") from error
        if not all(isinstance(row.get(key), str) for key in ("case", "device")):
            raise InvalidInput(f"{origin}, line {number}, needs both a `case` and a `device`")
        if not isinstance(us := row.get("us", 1), int | float) or not 0 < us < float("inf"):
            raise InvalidInput(f"{origin}, line {number}: `us` is {us!r}, but must be a time above 0")
        rows[row["case"]] = row
    return rows


def read(file: Path) -> Results:
    return parse(file.read_text().splitlines(), file)


def as_text(results: Results) -> str:
    return "".join(json.dumps(row) + "\n" for row in results.values())


def peers_of(row: Row) -> dict[str, float]:
    """The times of the other libraries that ran beside a case, in microseconds by name."""
    peers: dict[str, float] = row.get("peers") or ({row["peer"]: row["peer_us"]} if "peer" in row else {})
    return peers


def merged(old: Results, fresh: Results) -> Results:
    """Replaces each case that was measured again, and keeps the others."""
    fresh = {
        case: row | {"source": SIDE_BY_SIDE_SOURCE} if case.startswith(SIDE_BY_SIDE) else row
        for case, row in fresh.items()
    }
    return old | {case: _updated(old[case], row) if case in old else row for case, row in fresh.items()}


def _updated(old: Row, fresh: Row) -> Row:
    """A peer that did not run this time moves to `earlier_peers`, with the time that it was compared with."""
    if REFERENCE_GPU in old["device"] and REFERENCE_GPU not in fresh["device"]:
        raise InvalidInput(
            f"{fresh['case']} was measured on {fresh['device']}, "
            f"but the results hold it for {old['device']}: leave that line out"
        )
    versions = old.get("peer_versions", {})
    earlier = old.get("earlier_peers", {}) | {
        name: {"us": us, "version": versions.get(name), "beside_us": old["us"], "device": old["device"]}
        for name, us in peers_of(old).items()
    }
    earlier = {name: peer for name, peer in earlier.items() if name not in peers_of(fresh)}
    kept = {"command": old.get("command"), "earlier_peers": earlier}
    return fresh | {key: value for key, value in kept.items() if value}


RECORDED = read(FILE)
