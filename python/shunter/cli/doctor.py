"""`shunter doctor`."""

import json
import textwrap
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from shunter.doctor.findings import Finding, run_checks
from shunter.doctor.probe import run_probe

MARGIN = 26
WIDTH = 110


def doctor(
    transport: Annotated[str, typer.Option(help="As for serve.")] = "auto",
    nics: Annotated[list[str] | None, typer.Option(help="As for serve; may repeat.")] = None,
    timeout: Annotated[float, typer.Option(min=0.001, max=3600, help="Seconds for each check.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of findings.")] = False,
) -> None:
    """Try each path between ranks and hosts, and say which ones serving will take."""
    findings = []
    for finding in run_checks(partial(run_probe, timeout=timeout), transport, nics or []):
        findings.append(finding)
        if not as_json:
            print(_described(finding), flush=True)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def _described(finding: Finding) -> str:
    lines = [
        line
        for text in (finding.detail, finding.advice)
        for line in textwrap.wrap(text, WIDTH - MARGIN, break_on_hyphens=False)
    ]
    return f"{finding.status:<9}{finding.check:<{MARGIN - 9}}" + f"\n{' ' * MARGIN}".join(lines)
