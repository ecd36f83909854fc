"""Draws the trade-off between a GPU's throughput and a user's speed."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shunter._core import Role
from shunter.model_info.settings import Layout
from shunter.plan.output.report import caveats
from shunter.plan.search.planner import Plan
from shunter.plan.search.server import OperatingPoint

MAX_CURVES = 10  # In each panel. The two panels together then need at most the 20 colours below.
# The map has a strong and a pale shade of each hue in turn, and the strong ones are used first.
COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
PANELS = {Role.decode: "Decoders", Role.both: "Combined servers"}


def draw(plan: Plan, file: Path) -> None:
    scenario = plan.scenario
    figure = Figure(figsize=(11, 5), layout="constrained")
    drawn: list[Layout] = []
    for axes, (role, title) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        axes.set(title=title, xlabel="Tokens a second per user")
        _draw_role(plan, role, axes, drawn)
    figure.axes[0].set(ylabel="Output tokens a second per GPU", ylim=(0, None))
    figure.suptitle(scenario.title, parse_math=False)
    figure.supxlabel("\n".join(caveats(plan)), fontsize="small")
    figure.savefig(file, dpi=100)


def _draw_role(plan: Plan, role: Role, axes: Axes, drawn: list[Layout]) -> None:
    """A layout's place in `drawn` gives its colour, which is thus its own in both panels."""
    points = [option.points[role] for option in plan.options if role in option.points]
    if not points:
        axes.text(0.5, 0.5, "No layout fits", ha="center", transform=axes.transAxes)
        return
    chosen = [point for point, _ in plan.best.groups if point.limits.role == role] if plan.best else []
    curves = {point.layout: plan.server_of(point).curve(point) for point in points}
    # The chosen layout comes first, then the fastest for a lone user, then those with the most throughput.
    fastest = max(points, key=lambda point: curves[point.layout][0].decode_speed or 0)
    ranked = [*chosen, fastest, *sorted(points, key=plan.tokens_per_second_per_gpu, reverse=True)]
    for layout in list(dict.fromkeys(point.layout for point in ranked))[:MAX_CURVES]:
        label = f"TP {layout.tensor_parallel_size}, DP {layout.data_parallel_size}"
        if layout not in drawn:
            drawn.append(layout)
        axes.plot(*_coordinates(plan, curves[layout]), label=label, color=COLOURS[drawn.index(layout)])
    if chosen:
        axes.plot(*_coordinates(plan, chosen), "k*", markersize=12, label="Best")
    axes.axvline(
        plan.scenario.goals.min_decode_speed, color="grey", linestyle=":", label="--min-decode-speed"
    )
    axes.set_xlim(left=0)
    axes.legend(fontsize="small")


def _coordinates(plan: Plan, points: list[OperatingPoint]) -> tuple[list[float], list[float]]:
    return [point.decode_speed or 0 for point in points], [*map(plan.tokens_per_second_per_gpu, points)]
