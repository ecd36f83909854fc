"""Draws what a GPU delivers in all against what each request gets."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from shunter.bench.report import Result
from shunter.bench.workloads import Decode


def draw(results: Mapping[Decode, Result], title: str, file: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for index, context in enumerate(sorted({work.context for work in results})):
        batches = sorted(work.batch for work in results if work.context == context)
        each = [1 / results[Decode(batch, context)].seconds for batch in batches]
        in_all = [batch * speed for batch, speed in zip(batches, each, strict=True)]
        axes.plot(each, in_all, marker="o", label=f"Context of {context:,}")
        for batch, place in zip(batches, zip(each, in_all, strict=True), strict=True):
            if index == 0:
                axes.annotate(str(batch), place, xytext=(5, 5), textcoords="offset points")
    axes.set(
        xlabel="Tokens a second for each request",
        ylabel="Tokens a second in all",
        yscale="log",
        xlim=(0, None),
    )
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(f"{title}\nPoints are labelled with their batch", parse_math=False)
    axes.grid(which="both", alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=100)
