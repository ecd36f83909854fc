"""The commands, and how their errors are shown."""

import logging
import sys
from typing import Annotated

import typer

from shunter import Error, __version__
from shunter.bench.cli import app as bench
from shunter.cli.doctor import doctor
from shunter.cli.evaluate import evaluate
from shunter.cli.generate import generate
from shunter.cli.launch_line.command import LaunchCommand, UnusableFlags
from shunter.cli.launch_line.help import GroupedCommand
from shunter.cli.log_flags import with_log_flags
from shunter.cli.plan import plan
from shunter.cli.quantize import quantize
from shunter.cli.report import report
from shunter.cli.route import route
from shunter.cli.run_batch import run_batch
from shunter.cli.serve import serve

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command(cls=LaunchCommand)(with_log_flags(serve))
app.command(cls=GroupedCommand)(with_log_flags(route))
app.command(cls=LaunchCommand)(with_log_flags(run_batch))
app.command(cls=GroupedCommand)(generate)
app.command(cls=GroupedCommand)(plan)
app.command(cls=GroupedCommand)(doctor)
app.command(cls=GroupedCommand)(quantize)
app.command("eval", cls=GroupedCommand)(evaluate)
app.add_typer(bench, name="bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"shunter {__version__}")
        raise typer.Exit


@app.callback()
def shunter(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve mixture-of-experts language models."""


def main() -> None:
    log = logging.getLogger("shunter")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="shunter")
    except (Error, OSError, MemoryError) as error:
        report(error)
        sys.exit(error.exit_status if isinstance(error, UnusableFlags) else 1)
