"""Draws a hand-off's timeline."""

from pathlib import Path

from matplotlib.figure import Figure

from shunter.bench.engine.handoff import HandoffResult


def draw(result: HandoffResult, title: str, file: Path) -> None:
    timeline = result.timeline
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    prefilled, confirmed = timeline.prefilled * 1e3, timeline.confirmed * 1e3
    axes.axvspan(0, prefilled, color="#dddddd", lw=0, label=f"Prefill, {prefilled:,.0f} ms")
    axes.axvspan(
        prefilled, confirmed, color="#f5d08a", lw=0, label=f"Exposed, {result.exposed * 1e3:,.1f} ms"
    )
    layers = [one.layer for one in timeline.layers]
    starts = [one.computed * 1e3 for one in timeline.layers]
    ends = [one.landed * 1e3 for one in timeline.layers]
    axes.hlines(layers, starts, ends, color="#0072b2", linewidth=3, label="From computed to landed")
    axes.set(xlabel="ms", ylabel="Layer", xlim=(0, None))
    axes.set_title(
        f"{title}\n{result.bytes / 1e6:,.0f} MB over {result.transport}, {result.device}", parse_math=False
    )
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=100)
