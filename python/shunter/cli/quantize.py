"""`shunter quantize`"""

import json
import os
import signal
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shunter import InvalidInput
from shunter.cli.engine_flags import MODEL_HELP
from shunter.cli.progress import progress_bar
from shunter.quantize.convert import Report, convert
from shunter.quantize.formats import Format


class Rounding(StrEnum):
    nearest = "nearest"
    stochastic = "stochastic"


def quantize(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    output: Annotated[str, typer.Argument(help="A new or empty folder.")],
    *,
    target: Annotated[Format, typer.Option("--format", help="fp8 has blocks of 128 x 128.")],
    rounding: Annotated[
        Rounding, typer.Option(help="nearest has the smaller error; stochastic has no bias.")
    ] = Rounding.nearest,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**64 - 1, help="Seeds stochastic rounding. By default 0.", metavar="N"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Convert a checkpoint to a smaller number format, and report each layer's error."""
    if not output:
        raise InvalidInput("the output's name is empty; expected a new or empty folder")
    if rounding is Rounding.stochastic:
        seed = seed or 0
    elif seed is not None:
        raise InvalidInput("--seed has no effect without --rounding stochastic")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # nohup ignores SIGHUP.
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # Unwinding removes the output.
    folder = Path(os.path.expanduser(output))  # noqa: PTH111 (Path's method raises for an unknown user)
    with progress_bar("Quantising") as on_progress:
        report = convert(model, folder, target, seed=seed, on_progress=on_progress)
    print(json.dumps(asdict(report), indent=2) if as_json else _table(report))


def _table(report: Report) -> str:
    width = max((len(row.layer) for row in report.layers), default=0)
    lines = [f"{'layer':{width}}   error  worst matrix"] if report.layers else []
    for row in report.layers:
        worst = row.worst_tensor.removeprefix(f"{row.layer}.")
        lines.append(
            f"{row.layer:{width}}  {row.relative_error:6.2%}  {row.worst_relative_error:.2%} {worst}"
        )
    lines.append(
        f"{report.source_bytes / 1e9:,.2f} GB became {report.output_bytes / 1e9:,.2f} GB in {report.format}"
    )
    return "\n".join(lines)
