"""Tool calls as each family's model writes them, and as a client gets them."""

import json

from shunter.text.chat.output_parser import OutputParser, OutputSpec, Reasoning
from shunter.text.tool_calls.events import ArgumentText, CallClosed, CallOpened
from shunter.text.tool_calls.formats import CALL_FORMATS, FORMAT_ALIASES
from shunter.text.tool_calls.tools import read_tools

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(calls):
    objects = [dump({"name": name, "arguments": arguments}) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def qwen3_coder(calls):
    def parameter(key, value):
        return (
            f"<parameter={key}>\n{dump(value) if isinstance(value, dict | list) else value}\n</parameter>\n"
        )

    return "\n".join(
        f"<tool_call>\n<function={name}>\n{''.join(map(parameter, arguments, arguments.values()))}"
        "</function>\n</tool_call>"
        for name, arguments in calls
    )


def deepseek(bodies, joint):
    calls = joint.join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def deepseek_v3(calls):
    return deepseek([f"function<｜tool▁sep｜>{name}\n```json\n{dump(it)}\n```" for name, it in calls], "\n")


def deepseek_v31(calls):
    return deepseek([f"{name}<｜tool▁sep｜>{dump(arguments)}" for name, arguments in calls], "")


def kimi_k2(calls):
    inner = "".join(
        f"<|tool_call_begin|>functions.{name}:{at}<|tool_call_argument_begin|>{dump(it)}<|tool_call_end|>"
        for at, (name, it) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"


def granite(calls):
    return "<|tool_call|>" + dump([{"name": name, "arguments": arguments} for name, arguments in calls])


def bare_or_json(value):
    return value if isinstance(value, str) else dump(value)


def dsml(section, calls):
    def parameter(key, value):
        tag = f'<｜DSML｜parameter name="{key}" string="{dump(isinstance(value, str))}">'
        return f"{tag}{bare_or_json(value)}</｜DSML｜parameter>"

    lines = [f"<｜DSML｜{section}>"]
    for name, arguments in calls:
        body = "\n".join(map(parameter, arguments, arguments.values()))
        lines += [f'<｜DSML｜invoke name="{name}">', body, "</｜DSML｜invoke>"]
    return "\n".join([*lines, f"</｜DSML｜{section}>"])


def deepseek_v32(calls):
    return dsml("function_calls", calls)


def deepseek_v4(calls):
    return dsml("tool_calls", calls)


def glm47(calls):
    def pair(key, value):
        return f"<arg_key>{key}</arg_key><arg_value>{bare_or_json(value)}</arg_value>"

    return "".join(
        f"<tool_call>{name}{''.join(map(pair, it, it.values()))}</tool_call>" for name, it in calls
    )


IN_TAGS = (qwen3_coder, deepseek_v32, deepseek_v4, glm47)
SPEAKERS = {one.__name__: one for one in (hermes, deepseek_v3, deepseek_v31, kimi_k2, granite, *IN_TAGS)}


def format_of(family):
    return CALL_FORMATS[FORMAT_ALIASES.get(family, family)]


def offer(schemas, strict=()):
    return read_tools(
        [
            {"function": {"name": name, "parameters": it, "strict": name in strict}}
            for name, it in schemas.items()
        ]
    )


def parts_of(pieces, name="hermes", *, constrained=False, cut_short=False, **spec):
    spec = OutputSpec(**{"may_reason": True, "calls": name and format_of(name)} | spec)
    reader = OutputParser(spec, constrained=constrained)
    return [part for piece in pieces for part in reader.push(piece)] + reader.flush(cut_short=cut_short)


def gather(parts):
    """Reasoning, content, and each call's name and arguments. Those of an unfinished call stay a string."""
    calls = []
    for part in parts:
        if isinstance(part, CallOpened):
            calls.append([part.name, ""])
        elif isinstance(part, ArgumentText):
            calls[-1][1] += part.text
        elif isinstance(part, CallClosed):
            calls[-1][1] = json.loads(calls[-1][1])
    return (
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "".join(part for part in parts if isinstance(part, str)),
        list(map(tuple, calls)),
    )


def read(pieces, name="hermes", **options):
    """A string is read a character at a time."""
    return gather(parts_of(pieces, name, **options))
