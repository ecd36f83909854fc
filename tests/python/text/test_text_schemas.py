"""A client's schema is checked on the loop that serves every stream, so no schema may hold that up."""

import json
import socket
import time

import pytest

from shunter.text.json_schema.schema import Schema

SLOW_FOR_RE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",  # It selects jsonschema's own checks.
    "properties": {"enum": {"pattern": "^(a+)+$"}},
}


def repeated(schema, count):
    return {"anyOf": [{"$ref": "#/$defs/one"}] * count, "$defs": {"one": schema}}


@pytest.mark.parametrize(
    "schema",
    [
        {"dependentSchemas": {"enum": SLOW_FOR_RE}},
        {"$dynamicRef": "#/allOf/0/const", "const": SLOW_FOR_RE},
        {"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False},
        repeated({"const": "é" * 2_000_000}, 1500),
        repeated({"enum": list(range(100_000))}, 1500),
    ],
    ids=range(5),
)
def test_no_schema_takes_long(schema):
    begun, schema, slow = time.thread_time(), Schema(schema), "a" * 27 + "!"
    assert schema.types
    assert not schema.allows(json.dumps({"enum": slow, slow: 1}))
    assert time.thread_time() - begun < 2


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        for schema in ({"$ref": url}, {"$dynamicRef": url}, {"$id": url, "$ref": "other"}):
            assert Schema(schema).allows("1") is None
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_large_set_is_checked():
    schema, numbers = Schema({"uniqueItems": True}), list(range(5000))
    assert [schema.allows(json.dumps(it)) for it in (numbers, [*numbers, 7])] == [True, False]


def test_a_property_may_have_a_keywords_name():
    schema = Schema({"dependentRequired": {"default": ["kind"]}})
    assert [schema.allows(it) for it in ('{"default": 1, "kind": 2}', '{"default": 1}')] == [True, False]


@pytest.mark.parametrize(
    ("schema", "checkable"),
    [
        (
            {"properties": {"pattern": {"type": ["string", "null"]}, "next": {"$ref": "#"}}, "items": False},
            True,
        ),
        ({"items": [{"type": "string"}]}, False),
        ({"anyOf": [{"patternProperties": {"a": {}}}]}, False),
    ],
)
def test_it_is_known_beforehand_whether_a_schema_can_be_checked(schema, checkable):
    assert Schema(schema).is_checkable() == checkable
