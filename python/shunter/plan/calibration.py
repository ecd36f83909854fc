"""`python -m shunter.plan.calibration` fits the efficiencies to the measured cases, and shows each error."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from shunter.plan.cost.efficiencies import MEASURED, Efficiencies
from shunter.plan.measured import CASES, Case, Use


def fit(cases: Sequence[Case], start: Efficiencies) -> Efficiencies:
    """The least squares of the errors' logarithms, by ever smaller moves of one value at a time."""

    def loss(table: Efficiencies) -> float:
        return sum(math.log1p(case.error(table)) ** 2 for case in cases if case.use is Use.FITTED)

    best, stride = start, 0.2
    while stride > 1e-4:
        moves = [
            replace(best, **{name: value * math.exp(sign * stride)})
            for name, value in asdict(best).items()
            for sign in (1, -1)
        ]
        nearest = min(best, *moves, key=loss)
        best, stride = nearest, stride / 2 if nearest is best else stride
    return Efficiencies(**{name: float(f"{value:.3g}") for name, value in asdict(best).items()})


def table_rows(table: Efficiencies) -> list[str]:
    """As docs/operators/plan.md has them."""

    def us(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return [
        f"| {case.name} | {case.use} | {us(case.us)} | {us(case.predict(table) * 1e6)} "
        f"| {case.error(table):+z.0%} |"
        for case in CASES
    ]


if __name__ == "__main__":
    fitted = fit(CASES, MEASURED)
    print(f"MEASURED = {fitted}", *table_rows(fitted), sep="\n")
