"""`shunter doctor`."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Annotated, TextIO

import typer

from shunter import InvalidInput, __version__
from shunter._core import quick_exit
from shunter.bench.cli.node_flags import PANEL, MasterAddr, MasterPort, NodeCount, NodeRank
from shunter.cli.engine_flags import with_engine_flags
from shunter.cli.server_flags import ClusterSecret, read_cluster_secret
from shunter.doctor.cluster import ClusterCheck
from shunter.doctor.findings import Finding, run_checks
from shunter.doctor.probe import run_probe
from shunter.generation.launch import Launch, find_launch
from shunter.generation.options import EngineOptions

MARGIN = 26
WIDTH = 110
# These flags of `serve` decide where the ranks are and how they reach each other.
ENGINE_FLAGS = (
    *("device", "tensor_parallel_size", "data_parallel_size", "ranks_per_node", "kv_cache_memory_bytes"),
    *("transport", "nics", "stage_gpu_memory", "enable_dmabuf", "enable_multicast"),
    "enable_peer_memory_handoff",
    *(option.name for option in fields(EngineOptions) if option.name.startswith("verbs_")),
)


@partial(with_engine_flags, only=ENGINE_FLAGS)
def doctor(
    *,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Check and time the paths between nodes. Start it on each.")
    ] = False,
    timeout: Annotated[
        float,
        typer.Option(min=0.001, max=3600, help="Seconds until a check counts as hung. A link gets a third."),
    ] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    nnodes: NodeCount = None,
    node_rank: NodeRank = None,
    master_addr: MasterAddr = None,
    master_port: MasterPort = None,
    cluster_secret: ClusterSecret = None,
    startup_timeout_seconds: Annotated[
        float, typer.Option(help="How long the nodes wait for each other to start.", rich_help_panel=PANEL)
    ] = 120,
    engine: EngineOptions,
) -> None:
    """Try each path between ranks and hosts, and say which ones serving will take."""
    engine = replace(
        engine, distributed_timeout_seconds=timeout / 3, startup_timeout_seconds=startup_timeout_seconds
    )
    if cluster:
        launch = find_launch(
            os.environ,
            nnodes=nnodes,
            node_rank=node_rank,
            master_addr=master_addr,
            master_port=master_port,
            cluster_secret=read_cluster_secret(cluster_secret),
        )
        _check_cluster(engine, launch, timeout, as_json)
    elif (nnodes, node_rank, master_addr, master_port) != (None,) * 4:
        raise InvalidInput("the flags for several nodes need --cluster")
    else:
        findings = _shown(
            run_checks(partial(run_probe, timeout=timeout), engine), None if as_json else sys.stdout
        )
        if as_json:
            print(json.dumps([asdict(finding) for finding in findings], indent=2))
        raise typer.Exit(_exit_status(findings))


def _check_cluster(engine: EngineOptions, launch: Launch, timeout: float, as_json: bool) -> None:
    """Node 0 prints everything. The others print only what failed, since a launcher mixes their output."""
    check = ClusterCheck(engine, launch, partial(run_probe, timeout=timeout), __version__)
    if launch.node_rank == 0:
        findings = _shown(check.run(), sys.stderr if as_json else sys.stdout)
    else:
        findings = _shown((finding for finding in check.run() if finding.status == "failed"), sys.stderr)
    if as_json and launch.node_rank == 0:
        report = {
            "version": __version__,
            "passed": _exit_status(findings) == 0,
            "findings": [asdict(finding) for finding in findings],
            "flags": {name: getattr(engine, name) for name in ENGINE_FLAGS} | {"timeout": timeout},
            **asdict(check.topology),
            "measurements": check.measurements,
        }
        print(json.dumps(report, indent=1), flush=True)
    if not check.ended_cleanly:
        quick_exit(1)  # Freeing the memory of a GPU that has hung would hang too.
    raise typer.Exit(_exit_status(findings))


def _shown(findings: Iterable[Finding], file: TextIO | None) -> list[Finding]:
    seen = []
    for finding in findings:
        seen.append(finding)
        if file:
            print(_described(finding), file=file, flush=True)
    return seen


def _exit_status(findings: list[Finding]) -> int:
    return int(any(finding.status == "failed" for finding in findings))


def _described(finding: Finding) -> str:
    lines = [
        line
        for text in (finding.detail, finding.advice)
        for line in textwrap.wrap(text, WIDTH - MARGIN, break_on_hyphens=False)
    ]
    return f"{finding.status:<9}{finding.check:<{MARGIN - 9}}" + f"\n{' ' * MARGIN}".join(lines)
