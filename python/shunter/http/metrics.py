"""Prometheus metrics that add up over a server's front processes, and the text of a scrape.

A gateway scrapes every server many times a second, on the event loop that streams tokens. So each line's name
and labels are formatted once, and a scrape only appends the values.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from aiohttp import web

from shunter._core import InvalidInput
from shunter.http.shared import Number, Numbers, SharedNumbers

DEFAULT_PREFIX = "shunter"
EXPERT_METRICS_PATH = "/metrics/experts"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Kind = Literal["counter", "gauge", "histogram"]
Labels = Mapping[str, object]
Reader = Callable[[], Iterable[float]]

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def check_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*:?", prefix):
        raise InvalidInput(
            f"--metrics-prefix is {prefix!r}, but must be letters, digits and underscores, such as vllm"
        )
    return prefix.removesuffix(":")


def scrape_response(text: bytes) -> web.Response:
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})


class Histogram:
    __slots__ = ("_bounds", "_numbers", "_own")

    def __init__(self, bounds: Sequence[float], numbers: Numbers) -> None:
        self._bounds = bounds
        self._numbers = numbers  # A count for each bucket, and then the sum.
        self._own = numbers.own

    def observe(self, value: float, count: int = 1) -> None:
        self._own[bisect_left(self._bounds, value)] += count
        self._own[-1] += value * count

    def read(self) -> list[float]:
        """The cumulative buckets, the count and the sum."""
        *counts, total = self._numbers.totals()
        buckets = list(accumulate(counts))
        return [*buckets, buckets[-1], total]


@dataclass
class _Family:
    header: str
    # Each reader gives one value for each of its lines.
    series: list[tuple[list[str], Reader]] = field(default_factory=list)


class Registry:
    """Every name gets `prefix`, a counter's gets `_total`, and every series gets `labels`. For a metric with
    several series, ask for it once with each set of labels."""

    def __init__(
        self, shared: SharedNumbers, prefix: str = DEFAULT_PREFIX, labels: Labels | None = None
    ) -> None:
        self._shared = shared
        self._prefix = prefix
        self._labels = labels or {}
        self._families: dict[str, _Family] = {}

    def counter(self, name: str, description: str, **labels: object) -> Number:
        number = self._shared.counter(f"{name} {labels}")
        self.computed("counter", name, description, number.total, **labels)
        return number

    def gauge(self, name: str, description: str, **labels: object) -> Number:
        number = self._shared.gauge(f"{name} {labels}")
        self.computed("gauge", name, description, number.total, **labels)
        return number

    def histogram(self, name: str, description: str, bounds: Sequence[float]) -> Histogram:
        edges = [*map(float, bounds), math.inf]
        histogram = Histogram(edges, self._shared.counters(name, len(edges) + 1))
        lines = [self._line(f"{name}_bucket", {"le": _format(edge)}) for edge in edges]
        lines += [self._line(f"{name}_count", {}), self._line(f"{name}_sum", {})]
        self._family("histogram", name, description).series.append((lines, histogram.read))
        return histogram

    def computed(
        self, kind: Kind, name: str, description: str, read: Callable[[], float], **labels: object
    ) -> None:
        """The process that is scraped calls `read`, which must answer for the whole server."""
        self.computed_series(kind, name, description, lambda: (read(),), [labels])

    def computed_series(
        self, kind: Kind, name: str, description: str, read: Reader, labels: Iterable[Labels]
    ) -> None:
        """Like `computed`, with a value for each set of labels."""
        name += "_total" if kind == "counter" else ""
        lines = [self._line(name, each) for each in labels]
        self._family(kind, name, description).series.append((lines, read))

    def render(self) -> bytes:
        parts = []
        for family in self._families.values():
            parts.append(family.header)
            for lines, read in family.series:
                parts += [line + _format(value) for line, value in zip(lines, read(), strict=True)]
        return "\n".join([*parts, ""]).encode(errors="replace")

    def _family(self, kind: Kind, name: str, description: str) -> _Family:
        name = f"{self._prefix}:{name}"
        return self._families.setdefault(name, _Family(f"# HELP {name} {description}\n# TYPE {name} {kind}"))

    def _line(self, name: str, labels: Labels) -> str:
        pairs = sorted({**self._labels, **labels}.items())
        text = ",".join(f'{label}="{str(value).translate(_ESCAPES)}"' for label, value in pairs)
        return f"{self._prefix}:{name}{{{text}}} " if text else f"{self._prefix}:{name} "


def _format(value: float) -> str:
    return "+Inf" if value == math.inf else repr(float(value))
