"""Tells a model of its tools, where the chat template has no place for them."""

from collections.abc import Sequence

from shunter.text.chat.template_json import BrokenArguments, to_json
from shunter.text.messages import JsonObject
from shunter.text.tool_calls.formats import CallFormat


def tool_listing(tools: Sequence[JsonObject], calls: CallFormat | None, template: str) -> str:
    """The headings and labels are those that DeepSeek-V3.1 was trained on."""
    sections = ["## Tools"]
    for function in (tool["function"] for tool in tools):
        sections.append(f"### {function['name']}\nDescription: {function.get('description') or ''}")
        sections.append(f"Parameters: {to_json(function.get('parameters') or {})}")
    if calls is not None:
        name = calls.call_id.spell("tool_name", 0) if calls.call_id else "tool_name"
        arguments = {"parameter_name": "value"} if calls.tags else BrokenArguments("arguments_as_json")
        example = calls.spell(calls.spelling_in(template), [(name, arguments)])
        sections.append(f"A call of one of these tools is written exactly like this:\n{example}")
    return "\n\n".join(sections)
