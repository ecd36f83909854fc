"""Formats figures, tables and their captions."""

import textwrap
from collections.abc import Iterable, Sequence

from shunter.results import Row, peers_of

EARLIER = "†"


def figure(value: float | None) -> str:
    """Gives three significant digits, or all those before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:z.0%}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    cells = [[cell if isinstance(cell, str) else figure(cell) for cell in row] for row in rows]
    lines = [headings, ["---"] * len(headings), *cells]
    return "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)


def peer_pair(row: Row, name: str) -> tuple[float, float, bool] | None:
    """Returns the time of the peer called `name`, Shunter's time beside it, and whether that run is `row`."""
    for peer, us in peers_of(row).items():
        if name in peer:
            return us, row["us"], True
    for peer, earlier in row.get("earlier_peers", {}).items():
        if name in peer:
            return earlier["us"], earlier["beside_us"], False
    return None


def peer_time(row: Row, name: str) -> str:
    if (pair := peer_pair(row, name)) is None:
        return ""
    return figure(pair[0]) + ("" if pair[2] else EARLIER)


def hardware(rows: Iterable[Row]) -> str:
    """Names each device once, with the range of its bandwidths if every row has one."""
    bandwidths: dict[str, list[float]] = {}
    for row in rows:
        device = row["device"].removeprefix("the host of an ")
        bandwidths.setdefault(device, []).append(row.get("bandwidth_gb_s", 0))

    def described(device: str, rates: list[float]) -> str:
        span = " to ".join(dict.fromkeys(map(figure, (min(rates), max(rates)))))
        return f"{device} ({span} GB/s)" if all(rates) else device

    return " and ".join(described(device, rates) for device, rates in bandwidths.items())


def caption(rows: Sequence[Row]) -> str:
    """Says what the rows were measured on, and beside which versions of the peers."""
    earlier = [peer for row in rows for peer in row.get("earlier_peers", {}).values()]
    versions = [version for row in rows for version in row.get("peer_versions", {}).values()]
    versions += [peer["version"] for peer in earlier if peer["version"]]
    sentences = [f"Hardware: {hardware(rows)}."]
    if versions:
        sentences.append(f"Peers: {', '.join(dict.fromkeys(versions))}.")
    if earlier:
        sentences.append(f"{EARLIER} marks a peer's time from an earlier run.")
    return " ".join(sentences)


def commands(rows: Iterable[Row]) -> str:
    return "\n".join(["```sh", *dict.fromkeys(row["command"] for row in rows), "```"])


def paragraphs(*parts: str) -> str:
    """Wraps the parts that are prose as the pages do."""
    return "\n\n".join(
        part if "\n" in part else textwrap.fill(part, 120, break_on_hyphens=False) for part in parts
    )
