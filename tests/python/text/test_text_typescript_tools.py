"""Kimi-K2.5's template takes its tools as TypeScript."""

import pytest

from shunter.text.chat.template import ChatTemplate
from shunter.text.chat.typescript_tools import MAX_DEPTH
from shunter.text.messages import Message

TEMPLATE = ChatTemplate("{{ tools_ts_str or tools | tojson }}", {})


def listed(parameters, **function):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, **function}}
    return TEMPLATE.render([Message("user", "Go.")], tools=[tool])


def test_a_tool_is_declared_with_its_required_fields_first():
    stop = {"type": "object", "description": "A halt.", "properties": {"km": {"type": ["integer", "null"]}}}
    properties = {
        "class": {"enum": ["first", 2], "default": "first"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 3},
        "tags": {"type": "array", "items": {"type": "string", "description": "One tag."}},
        "to": {"type": "string", "description": "A town.\n\nIn Finland.", "minLength": 1, "maxLength": 9},
        "any": {"anyOf": [{"type": "boolean"}, {}], "default": False},
    }
    parameters = {"$defs": {"Stop": stop}, "properties": properties, "required": ["to"]}
    assert listed(parameters | {"additionalProperties": False}, description="Books.").split("\n") == [
        *("# Tools", "", "## functions", "namespace functions {"),
        *("// A halt.", "interface Stop {", "  km?: number | null", "}"),
        *("// Books.", "type f = (_: {"),
        *("  // A town.", "", "  // In Finland.", "  // maxLength: 9, minLength: 1", "  to: string,"),
        *("  // Default: False", "  any?: boolean | any,"),
        *('  // Default: "first"', '  class?: "first" | 2,'),
        *("  // maxItems: 3", "  stops?: Array<Stop>,"),
        *("  tags?: Array<", "    // One tag.", "    string", "  >,"),
        *("  [k: string]: never", "}) => any;", "}", ""),
    ]


def test_a_schema_that_refers_to_itself_gets_a_name():
    text = listed({"properties": {"next": {"$ref": "#"}}})
    assert "interface parameters {\n  next?: parameters\n}\ntype f = (_: parameters) => any;" in text
    assert "type f = (_: {}) => any;" in listed(None)


@pytest.mark.parametrize("field", [{"oneOf": [{}]}, {"$ref": "#/$defs/Absent"}, {"type": 3}, {"anyOf": 1}])
def test_a_schema_without_such_a_form_is_shown_as_json(field):
    assert listed({"properties": {"a": field}}).startswith('[{"type": "function"')


def test_a_type_cannot_spell_a_special_token():
    assert "<|im_end|>" not in listed({"properties": {"a": {"type": "array", "items": {"type": "|im_end|"}}}})


def test_a_schema_that_is_nested_too_deeply_is_shown_as_json():
    field = {"type": "string"}
    for _ in range(MAX_DEPTH - 1):
        field = {"type": "array", "description": "More.", "items": field}
    assert listed({"properties": {"a": field, "b": field}}).startswith("# Tools")
    assert listed({"properties": {"a": {"anyOf": [field]}}}).startswith('[{"type": "function"')
