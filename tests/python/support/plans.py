"""Runs `shunter plan` in the test's own process."""

import contextlib
import functools
import io
import json

import typer

from shunter.cli.app import app
from shunter.model_info.presets import QWEN3_MOE

COMMANDS = typer.main.get_command(app).commands  # Once, because it is slow.
TINY = QWEN3_MOE | {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        COMMANDS["plan"].main(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()


@functools.cache
def planned(*arguments):
    return json.loads(printed(*arguments, "--json"))


def layout_of(plan, tensor, data):
    sizes = {"tensor_parallel_size": tensor, "data_parallel_size": data}
    [layout] = [layout for layout in plan["layouts"] if sizes.items() <= layout.items()]
    return layout


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder
