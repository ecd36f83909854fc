"""A plan as JSON."""

from dataclasses import asdict
from typing import Any

from shunter._core import Role
from shunter.model_info.formats import Format
from shunter.plan.cost.hardware import GIB
from shunter.plan.output.commands import commands_for
from shunter.plan.search.planner import ROLES, Deployment, Option, Plan, smallest_server
from shunter.plan.search.server import OperatingPoint

ROLE_NAMES = {Role.decode: "decode", Role.prefill: "prefill", Role.both: "combined"}
NARROW_FIT_BYTES = 2 * GIB  # Cards differ by about 1 GiB, and the exchange's buffers are an estimate.


def caveats(plan: Plan) -> list[str]:
    """What the prediction rests on."""
    scenario = plan.scenario
    gpu, settings = scenario.cluster.gpu, scenario.settings
    notes = ["Every figure is a prediction, from kernels timed on one H200 and from published link figures."]
    if gpu.blackwell:
        notes.append("Shunter has never run on Blackwell: these figures are scaled from Hopper's.")
    elif gpu.name != "h200":
        notes.append(
            f"Shunter has not been timed on an {gpu.name.upper()}: its figures are scaled from an H200's."
        )
    if scenario.weights != Format.FP8:
        notes.append(f"The efficiencies were fitted on fp8 weights, and these are {scenario.weights}.")
    if any(read.most_entries for block in scenario.model.info.blocks for read in block.reads):
        notes.append("The efficiencies were fitted on dense attention, and this model's is sparse.")
    if settings.drafts:
        notes.append(f"Drafts are assumed to be accepted at a rate of {settings.acceptance_rate:.0%}.")
    if hit_rate := scenario.traffic.hit_rate:
        notes.append(f"{hit_rate:.1%} of each prompt is assumed to be cached, and to be restored in no time.")
    for point, _ in plan.best.groups if plan.best else ():
        cache = point.memory.kv_tokens * plan.server_of(point).shard.kv_bytes_per_token
        if cache < NARROW_FIT_BYTES:
            notes.append(
                f"The best {ROLE_NAMES[point.limits.role]} server has only {cache / GIB:.1f} GiB a GPU "
                "left for its KV cache, so it may not start."
            )
    return notes


def as_record(plan: Plan) -> dict[str, Any]:
    scenario, smallest = plan.scenario, smallest_server(plan.scenario)
    return {
        "prediction": True,
        "caveats": caveats(plan),
        "model": scenario.model.name,
        "weights": scenario.weights,
        "gpu": scenario.cluster.gpu.name,
        "gpus": scenario.cluster.gpus,
        "fabric": scenario.cluster.fabric,
        "traffic": [asdict(kind) for kind in scenario.traffic.kinds],
        "prefix_cache_hit_rate": scenario.traffic.hit_rate,
        "request_rate": _rounded(plan.request_rate),
        "allowed_bytes": round(scenario.allowed_bytes),
        "layouts": [_layout(plan, option) for option in plan.options],
        "smallest": smallest and {"gpus": smallest.layout.ranks, **asdict(smallest.layout)},
        "best": _deployment(plan, plan.best) if plan.best else None,
    }


def _layout(plan: Plan, option: Option) -> dict[str, Any]:
    server = option.server
    points = {ROLE_NAMES[role]: _point(plan, option.points[role]) for role in option.points}
    return {
        **asdict(server.layout),
        "gpus": server.layout.ranks,
        "fits": option.fits,
        "weight_bytes": server.shard.weight_bytes,
        "least_bytes": round(server.least_bytes()),
        "kv_cache_tokens": points["decode"]["kv_cache_tokens"] if option.fits else 0,
        **{ROLE_NAMES[role]: points.get(ROLE_NAMES[role]) for role in ROLES},
    }


def _point(plan: Plan, point: OperatingPoint) -> dict[str, Any]:
    return {
        "tokens_per_second_per_gpu": _rounded(plan.tokens_per_second_per_gpu(point)),
        "tokens_per_second_per_user": _rounded(point.decode_speed),
        "prefill_seconds": _rounded(point.prefill_seconds),
        "requests_per_second": _rounded(point.requests_per_second),
        "meets_goals": point.meets_goals,
        "replicas": plan.replicas(point),
        "kv_cache_tokens": point.memory.kv_tokens * point.layout.data_parallel_size,
        "max_num_seqs": point.limits.sequences,
        "max_num_batched_tokens": point.limits.step_tokens,
        "enable_dbo": point.limits.micro_batched,
    }


def _deployment(plan: Plan, deployment: Deployment) -> dict[str, Any]:
    rate, output_tokens = deployment.requests_per_second, plan.scenario.traffic.output_tokens
    return {
        "gpus": deployment.gpus,
        "requests_per_second": _rounded(rate),
        "serves_request_rate": rate >= (plan.request_rate or 0) * (1 - 1e-9),
        "tokens_per_second_per_gpu": _rounded(rate * output_tokens / deployment.gpus),
        "tokens_per_second_per_user": _rounded(deployment.groups[-1][0].decode_speed),
        "servers": [
            {"role": ROLE_NAMES[point.limits.role], **asdict(point.layout), "replicas": count}
            for point, count in deployment.groups
        ],
        "commands": [{"host": one.host, "command": str(one)} for one in commands_for(plan, deployment)],
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
