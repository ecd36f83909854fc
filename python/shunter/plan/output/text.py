"""A plan for the terminal, from the same record that `--json` prints."""

from itertools import groupby
from typing import Any

from shunter.plan.cost.hardware import GIB
from shunter.plan.output.commands import PRESET_PLACEHOLDER
from shunter.plan.output.report import as_record
from shunter.plan.search.planner import Plan
from shunter.plan.search.traffic import Mode

Record = dict[str, Any]
# Each group of columns has a title, and the figures that it takes from a role.
_GPU, _USER, _PROMPT = "tokens_per_second_per_gpu", "tokens_per_second_per_user", "prefill_seconds"
_GROUPS = {
    "decode": ("As decoders", {"batch": "max_num_seqs", "tok/s/GPU": _GPU, "/user": _USER}),
    "prefill": ("As prefillers", {"tok/s/GPU": _GPU, "prompt s": _PROMPT}),
    "combined": ("Combined", {"tok/s/GPU": _GPU, "/user": _USER}),
}
_LAYOUT_HEADINGS = ["TP", "DP", "fits", "GiB", "KV tokens"]


def as_text(plan: Plan) -> str:
    record = as_record(plan)
    ending = _best(plan, record["best"]) if record["best"] else [_why_none(plan, record)]
    parts = [[*_heading(plan), *record["caveats"]], _table(record["layouts"]), _legend(record), ending]
    return "\n\n".join("\n".join(lines) for lines in parts)


def _heading(plan: Plan) -> list[str]:
    scenario = plan.scenario
    traffic = scenario.traffic
    return [
        scenario.title,
        f"Requests average {traffic.input_tokens:,.0f} tokens in and {traffic.output_tokens:,.0f} out, "
        f"and each user needs {scenario.goals.min_decode_speed:g} tokens a second.",
    ]


def _table(layouts: list[Record]) -> list[str]:
    blocks = [_block("", _LAYOUT_HEADINGS, [_layout_cells(layout) for layout in layouts])]
    for role, (title, columns) in _GROUPS.items():
        rows = [_role_cells(layout[role], list(columns.values())) for layout in layouts]
        blocks.append(_block(title, [*columns, "replicas"], rows))
    return [" | ".join(parts).rstrip() for parts in zip(*blocks, strict=True)]


def _block(title: str, headings: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [" ".join(map(str.rjust, row, widths)) for row in (headings, *rows)]
    return [title.ljust(len(lines[0])), *lines]


def _layout_cells(layout: Record) -> list[str]:
    return [
        str(layout["tensor_parallel_size"]),
        str(layout["data_parallel_size"]),
        "yes" if layout["fits"] else "no",
        f"{layout['least_bytes'] / GIB:,.0f}",
        f"{layout['kv_cache_tokens']:,}" if layout["fits"] else "-",
    ]


def _role_cells(point: Record | None, keys: list[str]) -> list[str]:
    if point is None:
        return ["-"] * (len(keys) + 1)
    return [
        *(_figure(point[key]) for key in keys),
        _figure(point["replicas"]) if point["meets_goals"] else "slow",
    ]


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _legend(record: Record) -> list[str]:
    lines = [f"GiB is the least that each GPU needs, of {record['allowed_bytes'] / GIB:,.0f} allowed."]
    if rate := record["request_rate"]:
        lines.append(f"Replicas are the servers of that layout that {_figure(rate)} requests a second need.")
    if (smallest := record["smallest"]) is None:
        return [" ".join(lines)]
    layout = "TP {tensor_parallel_size}, DP {data_parallel_size}".format_map(smallest)
    return [
        " ".join(lines),
        f"The fewest GPUs that can serve these requests are {smallest['gpus']} ({layout}).",
    ]


def _why_none(plan: Plan, record: Record) -> str:
    if not any(layout["fits"] for layout in record["layouts"]):
        return "No layout fits. Try more GPUs, --quantization or a higher --gpu-memory-utilization."
    points = [point for layout in record["layouts"] for role in _GROUPS if (point := layout[role])]
    advice = ["more GPUs"]
    if not all(point["meets_goals"] for point in points):
        advice.append("easier goals")
    if plan.scenario.goals.mode != Mode.AUTO:
        advice.append("--mode auto")
    return f"No deployment can both prefill and decode within the goals. Try {' or '.join(advice)}."


def _best(plan: Plan, best: Record) -> list[str]:
    servers = " and ".join(
        "{replicas} x {role} (TP {tensor_parallel_size}, DP {data_parallel_size})".format_map(one)
        for one in best["servers"]
    )
    lines = [
        f"Best: {servers}, on {best['gpus']} GPU{'s' * (best['gpus'] > 1)}",
        f"Predicted: {_figure(best['requests_per_second'])} requests a second, and {_figure(best[_GPU])} "
        f"output tokens a second per GPU at {_figure(best[_USER])} per user",
    ]
    if not best["serves_request_rate"]:
        lines.append(f"That is short of --request-rate {plan.request_rate:g}, which needs more GPUs.")
    lines += ["", *(f"# {note}" for note in _notes(plan, best))]
    hosts = sorted(best["commands"], key=lambda one: (len(one["host"]), one["host"]))
    for host, commands in groupby(hosts, lambda one: one["host"]):
        lines += [f"# On {host}:", *(one["command"] for one in commands)]
    return lines


def _notes(plan: Plan, best: Record) -> list[str]:
    notes = []
    if plan.scenario.model.is_preset:
        notes.append(f"A preset has no weights: put a checkpoint in place of {PRESET_PLACEHOLDER}.")
    if len({one["host"] for one in best["commands"]}) > 1:
        notes.append("First export the same SHUNTER_CLUSTER_SECRET on every host.")
    if len(best["servers"]) == 1 and best["servers"][0]["replicas"] > 1:
        notes.append("These servers are independent: spread the requests over them with a load balancer.")
    return notes
