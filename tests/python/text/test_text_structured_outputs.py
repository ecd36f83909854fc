"""Choices, regular expressions, grammars and pydantic's schemas, under random sampling."""

import datetime
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
import tokenizers
from pydantic import BaseModel, Field

from checkpoints import END_TOKEN, write_tokenizer
from grammar_walks import VOCAB_SIZE, admits, answer_of, sample_tokens
from shunter import InvalidInput
from shunter.generation.structured_output import GrammarCompiler, GrammarKey
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.grammar.output import OutputConstraint
from shunter.text.grammar.recipe import grammar_recipe
from shunter.text.structured_outputs import StructuredOutputsParams
from shunter.text.tokenizer import Tokenizer
from tool_call_texts import SPEAKERS, format_of, offer

# Real vocabularies have tokens that span the end of one item and the start of the next.
SPANNING = ['",', '","', '"]', '["', '":["', "],", "[[", ",1", "1,", '", "', "red", ' "', "},{"]


@pytest.fixture(scope="module")
def compile_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    write_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>", *SPANNING])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.find(folder)
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, {END_TOKEN})

    def make(spec=None, call_format=None, **constraint):
        recipe = grammar_recipe(OutputConstraint(**constraint), spec or OutputSpec(), call_format)
        return compiler.matcher(GrammarKey(b"", recipe)), tokenizer

    return make


def samples(matcher, tokenizer, spec=None, count=8):
    walks = (sample_tokens(matcher.copy(), tokenizer, random.Random(seed)) for seed in range(count))
    return [answer_of(tokens, tokenizer, spec or OutputSpec()) for tokens in walks]


GBNF = """
    root ::= "SELECT " column-name " from t" [12]  # A comment.
    column-name ::= "a" | "b" column-name
"""
LARK = '\ufeff?start: rule_0 ("+" rule_0)?\r\nrule_0: NUMBER | "x"\r\nNUMBER: /[0-9]{1,2}/\r\n'


@pytest.mark.parametrize("reasoning", [None, "optional", "begun"])
@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"choice": ["yes", "yes, é", 'a"\\/', "<|im_end|>", ""]}, r'yes|yes, é|a"\\/|<\|im_end\|>|'),
        ({"regex": r"\d{2}/[a-c]+?|^x$"}, r"\d{2}/[a-c]+|x"),
        ({"regex": r"[\na]{3}"}, r"[\na]{3}"),
        ({"grammar": GBNF}, "SELECT b*a from t[12]"),
        ({"grammar": LARK}, r"(\d\d?|x)(\+(\d\d?|x))?"),
    ],
    ids=["choice", "regex", "newlines", "gbnf", "lark"],
)
def test_content_fits_after_any_reasoning(compile_for, given, pattern, reasoning):
    spec = OutputSpec(may_reason=reasoning is not None, reasoning_begun=reasoning == "begun", forced=True)
    answers = samples(*compile_for(spec, text=StructuredOutputsParams(**given)), spec, count=12)
    assert [content for _, content, _ in answers if not re.fullmatch(pattern, content)] == []
    assert len({content for _, content, _ in answers}) > 1
    assert reasoning != "begun" or any(thought for thought, _, _ in answers)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "a" * 5000}, "over 4096"),
        ({"grammar": "root ::= missing"}, "not valid GBNF.*missing"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": ""}, "start"),
    ],
)
def test_a_bad_regex_or_grammar_is_refused_with_its_cause(compile_for, given, cause):
    with pytest.raises(InvalidInput, match=cause):
        compile_for(text=StructuredOutputsParams(**given))


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"
    BLUE = "blue"


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Point(BaseModel, extra="forbid", frozen=True):
    on: bool


Small = Annotated[int, Field(ge=0, le=12)]
Short = Annotated[str, Field(max_length=2)]
TYPES = {
    "path": pathlib.Path,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "date": datetime.date,
    "datetime": datetime.datetime,
    "time": datetime.time,
    "secret": pydantic.SecretStr,
    "bytes": bytes,
    "address": pydantic.IPvAnyAddress,
    "interface": ipaddress.IPv4Interface,
    "base64": pydantic.Base64Bytes,
    "tuple": tuple[Small, Colour],
    "union": Small | Colour | None,
    "tagged union": Annotated[Leaf | Branch, Field(discriminator="kind")],
    "set of strings": set[str],
    "set of an enum": set[Colour],
    "full set": Annotated[set[Colour], Field(min_length=3)],
    "set of numbers": Annotated[frozenset[Small], Field(min_length=9)],
    "set of tuples": Annotated[set[tuple[bool, Literal[1, 2]]], Field(min_length=3)],
    "set of models": Annotated[set[Point], Field(min_length=2)],
    "set of sets": Annotated[set[frozenset[Literal[1, 2]]], Field(min_length=2, max_length=3)],
    "optional sets": Annotated[list[set[Literal["a", "]"]] | None], Field(max_length=3)],
    "dict": dict[str, Small],
    "dict by enum": dict[Colour, Small],
    "dict by uuid": Annotated[dict[uuid.UUID, bool], Field(max_length=2)],
    "dict by short": dict[Short, bool],
    "dict by path": dict[pathlib.Path, bool],
}


@pytest.mark.parametrize("place", ["content", "hermes", "qwen3_coder"])
@pytest.mark.parametrize("name", TYPES)
def test_an_answer_fits_the_pydantic_type(compile_for, name, place):
    model = pydantic.create_model("Answer", __config__={"extra": "forbid"}, value=(TYPES[name], ...))
    schema = model.model_json_schema()
    if place == "content":
        values = [json.loads(content) for _, content, _ in samples(*compile_for(schema=schema))]
    else:
        tools = offer({"f": schema}, ["f"])
        spec = OutputSpec(calls=format_of(place), tools=tools, forced=True, one_call=True, may_reason=True)
        values = [
            calls[0][1] for _, _, calls in samples(*compile_for(spec, place, tools=tools), spec, count=3)
        ]
    for value in values:
        jsonschema.validate(value, schema)
        model.model_validate_json(json.dumps(value))


def test_only_a_set_refuses_duplicates_and_it_takes_any_order(compile_for):
    model = pydantic.create_model(
        "Answer",
        a=(set[str], ...),
        b=(list[str], ...),
        c=(list[Any], ...),
        d=(set[Any], ...),
        e=(set[float], ...),
    )
    good = {"a": ["x", "w", 'x",', "xx", "[1,1]"], "b": ["x", "x"], "c": [[1, 1], [1, 1]], "d": [2, [1, 1]]}
    good["e"] = [10, 1, 1.5]
    tools = offer({"f": model.model_json_schema()}, ["f"])
    spec = OutputSpec(calls=format_of("hermes"), tools=tools, may_reason=True)
    matcher, tokenizer = compile_for(spec, "hermes", tools=tools, free_text=True)

    def takes(arguments):
        text = f'<think>["x", "x"]</think>["x", "x"]{SPEAKERS["hermes"]([("f", arguments)])}'
        walker, last = matcher.copy(), []
        for token in [*tokenizer.encode(text, limit=999), END_TOKEN]:
            if not walker.bitmasks(last)[token // 8] >> token % 8 & 1:
                return False
            last = [token]
        return True

    assert takes(good)
    bad = [
        {"a": ["x", "w", "x"]},
        {"a": ["", ""]},
        {"d": [[1], [1]]},
        {"e": [1, 1.0]},
        {"a": [[[[[[[731]]]]]]]},
    ]
    assert [takes(good | change) for change in bad] == [False] * len(bad)


SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def record(extra=False, **members):
    return {"type": "object", "properties": members, "required": [*members], "additionalProperties": extra}


@pytest.mark.parametrize(
    "branches",
    [
        [SET, {"type": "array", "maxItems": 1}],
        [record(a=SET, tag={"const": 1}), record(a={}, tag={"const": 2})],
        [record(a=record(b=SET), tag={"const": 1}), record(a={"type": "object"}, tag={"const": 2})],
        [{"type": "array", "items": SET}, {"type": "array", "maxItems": 1}],
    ],
)
def test_a_set_that_looks_like_another_branchs_array_is_refused(compile_for, branches):
    with pytest.raises(InvalidInput, match=r"uniqueItems.*union"):
        compile_for(schema={"anyOf": branches})


@pytest.mark.parametrize(
    "branches",
    [
        [record(tag={"const": 1}, a=SET), record(tag={"const": 2}, a={})],
        [record(True, a=SET, b={}), record(True, c={})],
        [record(True, a=SET), record(True)],
        [record(a=SET, b={"$ref": "#"}), record(a=SET, c={"$ref": "#"}), record()],
        [SET, {"type": "array", "items": {"type": "string"}}, {"type": "null"}],
    ],
)
def test_other_unions_may_hold_sets(compile_for, branches):
    for _, content, _ in samples(*compile_for(schema={"anyOf": branches}), count=3):
        jsonschema.validate(json.loads(content), {"anyOf": branches})


def test_a_set_that_cannot_be_filled_fails_and_never_repeats(compile_for):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True}
    with pytest.raises(InvalidInput, match="uniqueItems leaves no value"):
        samples(*compile_for(schema=schema))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"allOf": [{"uniqueItems": True}, {"items": {"type": "integer"}}]}, "uniqueItems"),
        ({"type": "array", "prefixItems": [{}, {}], "uniqueItems": True}, "uniqueItems"),
        ({"propertyNames": {"enum": [1, 2]}}, "propertyNames"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
    ],
)
def test_what_has_no_exact_form_is_refused_by_name(compile_for, schema, cause):
    with pytest.raises(InvalidInput, match=cause):
        compile_for(schema=schema)


@pytest.mark.parametrize(
    ("limits", "rest", "example"),
    [
        ({}, r"\d*\.?\d*$", "-1234.5678"),
        ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$", "1234.56"),
        ({"max_digits": 3}, r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", "1.23"),
        (
            {"max_digits": 5, "decimal_places": 2},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            "123.45",
        ),
    ],
)
def test_the_decimals_of_pydantic_2_12_need_no_look_around(compile_for, limits, rest, example):
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + rest}
    matcher, tokenizer = compile_for(schema=schema)
    assert admits(matcher, tokenizer, json.dumps(example))
    for _, content, _ in samples(matcher, tokenizer, count=30):
        jsonschema.validate(json.loads(content), schema)
        pydantic.TypeAdapter(Annotated[Decimal, Field(**limits)]).validate_json(content)


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        (pydantic.TypeAdapter(pydantic.HttpUrl).json_schema(), "https://example.org/a?b=c"),
        (pydantic.TypeAdapter(datetime.timedelta).json_schema(), "P1DT2H"),
        (pydantic.TypeAdapter(Decimal).json_schema(), "1.5"),
        ({"type": "string", "format": "email"}, "a.b@example.org"),
        ({"type": "string", "format": "uuid4", "pattern": "^1"}, "123e4567-e89b-42d3-a456-426614174000"),
    ],
)
def test_an_ordinary_value_is_allowed(compile_for, schema, example):
    assert admits(*compile_for(schema=schema), json.dumps(example))
