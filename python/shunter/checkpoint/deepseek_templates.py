"""Chat templates for DeepSeek-V3.2 and V4, whose checkpoints have a Python encoder instead.

The turns are laid out by the files in `templates`. The instructions on tools and effort are the checkpoint's
own, so they are read from its encoder's constants. That file is parsed, and never run.
"""

import ast
import json
import logging
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_text


class Encoder(NamedTuple):
    path: str
    tools_constant: str
    section: str  # This names the element around an answer's calls.


ENCODERS = {
    "deepseek_v32": Encoder("encoding/encoding_dsv32.py", "TOOLS_SYSTEM_TEMPLATE", "function_calls"),
    "deepseek_v4": Encoder("encoding/encoding_dsv4.py", "TOOLS_TEMPLATE", "tool_calls"),
}
_SCHEMAS = "{tool_schemas}"
_TOKENS = {"dsml_token": "｜DSML｜", "thinking_start_token": "<think>", "thinking_end_token": "</think>"}
_OWN_TOOLS = """## Tools

Calls go at the end of an answer, in this form. Where a value is not a string, write it as JSON.

<{dsml_token}SECTION>
<{dsml_token}invoke name="tool_name">
<{dsml_token}parameter name="a_string" string="true">some text</{dsml_token}parameter>
<{dsml_token}parameter name="a_list" string="false">[1, 2]</{dsml_token}parameter>
</{dsml_token}invoke>
</{dsml_token}SECTION>

<functions>
{tool_schemas}
</functions>
"""
_OWN_EFFORTS = {effort: f"Reasoning Effort: {effort}\n\n" for effort in ("high", "max")}

log = logging.getLogger(__name__)


def deepseek_template(folder: Path, model_type: str) -> str:
    encoder = ENCODERS[model_type]
    path = folder / encoder.path
    if path.exists():
        constants = _constants(path)
        tools = constants.get(encoder.tools_constant)
        # The first release of V4 has words for one effort only.
        efforts = constants.get(
            "REASONING_EFFORT_PROMPTS", {"max": constants.get("REASONING_EFFORT_MAX", "")}
        )
    else:
        log.warning(
            "%s is missing, so tools and reasoning efforts are described in other words than the model was "
            "trained on: copy it from DeepSeek's checkpoint",
            path,
        )
        tools, efforts = _OWN_TOOLS.replace("SECTION", encoder.section), _OWN_EFFORTS
    if not isinstance(tools, str) or tools.count(_SCHEMAS) != 1 or not isinstance(efforts, dict):
        raise InvalidInput(
            f"{path} lacks DeepSeek's {encoder.tools_constant} or its efforts: "
            "restore the file, or put a chat_template.jinja into the checkpoint"
        )
    for name, token in _TOKENS.items():
        tools = tools.replace(f"{{{name}}}", token)
    before, _, after = tools.partition(_SCHEMAS)
    wording = {
        "before_tools": before,
        "after_tools": after,
        "efforts": {str(effort): str(words) for effort, words in efforts.items()},
    }
    templates = files("shunter.checkpoint") / "templates"
    layout = [(templates / f"{name}.jinja").read_text(encoding="utf-8") for name in ("dsml", model_type)]
    return f"{{% set wording = {json.dumps(wording, ensure_ascii=False)} %}}\n{''.join(layout)}"


def _constants(path: Path) -> dict[str, Any]:
    """The module's names that are set to literals."""
    try:
        statements = ast.parse(read_text(path)).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise InvalidInput(f"{path} is malformed: {error}") from error
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):
                    constants[name] = ast.literal_eval(value)
    return constants
