"""`shunter plan`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from shunter._core import InvalidInput
from shunter.bench.plot_files import check_plot_file
from shunter.generation.speculation import EXAMPLE, parse_speculative_config
from shunter.plan.cost.hardware import FABRICS, GPUS, Cluster
from shunter.plan.output.report import as_record
from shunter.plan.output.text import as_text
from shunter.plan.search.model import Model
from shunter.plan.search.planner import make_plan
from shunter.plan.search.scenario import Scenario, Settings
from shunter.plan.search.traffic import Goals, Mode, RequestClass, Traffic

DEFAULT_TRAFFIC = "2000:500"


def _serve_flag(description: str) -> object:
    return typer.Option(help=description, rich_help_panel="As for `shunter serve`")


def plan(
    model: Annotated[str, typer.Argument(help="A folder with config.json, a hub name, or a bench preset.")],
    *,
    gpu: Annotated[str, typer.Option(help=f"One of {', '.join(GPUS)}.")] = "h200",
    gpus: Annotated[int, typer.Option(help="The number of GPUs.")] = 8,
    fabric: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(FABRICS)}. By default connectx-7, or nvl72 for gb200."),
    ] = None,
    traffic: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT:OUTPUT[:WEIGHT]",
            help=f"The tokens of a kind of request; may repeat. By default {DEFAULT_TRAFFIC}.",
        ),
    ] = None,
    prefix_cache_hit_rate: Annotated[
        float, typer.Option(help="The share of each prompt's tokens that is cached, from 0 to 0.999.")
    ] = Traffic.hit_rate,
    request_rate: Annotated[
        float | None, typer.Option(help="Requests a second. By default as many as the GPUs can serve.")
    ] = None,
    min_decode_speed: Annotated[
        float, typer.Option(help="Tokens a second that each user must get.")
    ] = Goals.min_decode_speed,
    max_prefill_seconds: Annotated[
        float | None, typer.Option(help="The longest that the average prompt may take, without queueing.")
    ] = None,
    mode: Annotated[Mode, typer.Option(help="Whether prefill and decode run apart.")] = Goals.mode,
    quantization: Annotated[str | None, _serve_flag("fp8, mxfp8, mxfp4, nvfp4 or int4.")] = None,
    kv_cache_dtype: Annotated[str, _serve_flag("auto, or fp8.")] = Settings.kv_cache_dtype,
    gpu_memory_utilization: Annotated[
        float, _serve_flag("The share of each GPU's memory.")
    ] = Settings.gpu_memory_utilization,
    speculative_config: Annotated[str | None, _serve_flag(f"As in {EXAMPLE}.")] = None,
    acceptance_rate: Annotated[
        float | None,
        typer.Option(help=f"The share of drafts accepted. By default {Settings.acceptance_rate}."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw throughput against a user's speed in this file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Predict which layouts fit and how fast they run, and print the commands for the best."""
    if acceptance_rate is not None and speculative_config is None:
        raise InvalidInput("--acceptance-rate has no effect without --speculative-config")
    cluster = Cluster.named(gpu, gpus, fabric)
    requests = Traffic(
        [RequestClass.parse(kind) for kind in traffic or [DEFAULT_TRAFFIC]], prefix_cache_hit_rate
    )
    goals = Goals(min_decode_speed, max_prefill_seconds, request_rate, mode)
    settings = Settings(
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        gpu_memory_utilization=gpu_memory_utilization,
        speculation=None if speculative_config is None else parse_speculative_config(speculative_config),
        acceptance_rate=Settings.acceptance_rate if acceptance_rate is None else acceptance_rate,
    )
    scenario = Scenario(
        Model.read(model, settings.features, quantization), cluster, requests, goals, settings
    )
    if plot:
        check_plot_file(plot)
    result = make_plan(scenario)
    print(json.dumps(as_record(result), indent=2) if as_json else as_text(result))
    if plot:
        from shunter.plan.output.plot import draw

        draw(result, plot)
