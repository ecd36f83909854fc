"""Whatever a grammar lets a model say is read back as what was demanded."""

import json
import random
from functools import reduce

import jsonschema
import pytest

from checkpoints import END_TOKEN
from grammar_walks import VOCAB_SIZE, admits, allowed, answer_of, sample_tokens, start, vocabularies
from shunter import InvalidInput
from shunter.generation.structured_output import GrammarCompiler
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.grammar.lark import SpecialTokens
from shunter.text.grammar.output import OutputConstraint, output_grammar
from shunter.text.json_schema.string_rules import FORMATS
from shunter.text.tool_calls.events import ArgumentText
from shunter.text.tool_calls.formats import CALL_FORMATS, CallFormat, Spelling, TokenTags
from tool_call_texts import SPEAKERS, gather, offer, parts_of, qwen3_coder

# Random sampling would write a number that no float holds.
DISTANCE = {"type": "number", "minimum": 0, "maximum": 99}
TRIP = {
    "type": "object",
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"km": DISTANCE},
            "required": ["km"],
            "additionalProperties": False,
        }
    },
    "properties": {
        "city": {"type": "string"},
        "class": {"enum": ["first", 'se"cond', "<|im_end|>"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = {"trip": TRIP, "trip_é": None}
TRIPS = [("trip", {"city": "a\nb", "class": "first", "days": 2, "stops": [{"km": 1.5}]}), ("trip_é", {})]
every_spelling = pytest.mark.parametrize("markers", ["bytes", "tokens", "special tokens"])


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return vocabularies(tmp_path_factory)


@every_spelling
@pytest.mark.parametrize("begun", [False, True])
def test_content_fits_its_schema_after_any_reasoning(vocabulary, markers, begun):
    tokenizer, grammars = vocabulary(markers)
    spec = OutputSpec(may_reason=True, reasoning_begun=begun)
    matcher = grammars.compile(
        output_grammar(OutputConstraint(schema=TRIP), spec, None, SpecialTokens.of(tokenizer))
    )
    for seed in range(15):
        _, content, _ = answer_of(
            sample_tokens(matcher.copy(), tokenizer, random.Random(seed)), tokenizer, spec
        )
        jsonschema.validate(json.loads(content), TRIP)


@pytest.mark.parametrize("family", SPEAKERS)
def test_markers_in_json_content_are_text(family):
    content = json.dumps({"a": SPEAKERS[family]([("trip_é", {})]).replace("\n", " ")}, ensure_ascii=False)
    parts = parts_of(content, family, constrained=True, forced=True, tools=offer(TOOLS))
    assert gather(parts) == ("", content, [])


def check_forced_calls(vocabulary, name):
    names = set()
    for one_call in (False, True):
        matcher, tokenizer, spec = start(vocabulary, name, offer(TOOLS), may_reason=True, one_call=one_call)
        for seed in range(8):
            tokens = sample_tokens(matcher.copy(), tokenizer, random.Random(2 * seed + one_call), spec)
            _, content, calls = answer_of(tokens, tokenizer, spec)
            assert not content
            assert len(calls) == 1 if one_call else calls
            for tool, arguments in calls:
                names.add(tool)
                jsonschema.validate(arguments, TOOLS[tool] or {"const": {}})
    assert names == TOOLS.keys()


@every_spelling
@pytest.mark.parametrize("name", CALL_FORMATS)
def test_forced_calls_fit_their_tools(vocabulary, markers, name):
    check_forced_calls(vocabulary(markers), name)


def test_a_new_format_needs_only_its_description(vocabulary, monkeypatch):
    tags = TokenTags(
        tokens=("<k>", "</k>", "<v>", "</v>"),
        before_key="<k>",
        after_key="</k>",
        before_value=("<v>",),
        after_value="</v>",
        delimiter="\n",
    )
    pairs = CallFormat(
        signature="<k>",
        openers=("<tool_call>",),
        closer="</tool_call>",
        spellings=(Spelling("", "\n"),),
        tags=tags,
    )
    monkeypatch.setitem(CALL_FORMATS, "pairs", pairs)
    check_forced_calls(vocabulary("tokens"), "pairs")
    text = pairs.spell(pairs.spellings[0], TRIPS)
    assert text.startswith("<tool_call>trip\n<k>city</k><v>a\nb</v>\n")
    assert gather(parts_of(text, "pairs", tools=offer(TOOLS))) == ("", "", TRIPS)


@every_spelling
@pytest.mark.parametrize("family", SPEAKERS)
@pytest.mark.parametrize("free_text", [False, True])
def test_a_models_own_spelling_is_allowed_even_as_drafts(vocabulary, markers, family, free_text):
    tools = offer(TOOLS, strict=["trip"])
    matcher, tokenizer, spec = start(vocabulary(markers), family, tools, may_reason=True, free_text=free_text)
    text = f"<think>\nhm\n</think>\n\n{SPEAKERS[family](TRIPS)}"
    tokens = [*tokenizer.encode(text, limit=999), END_TOKEN]
    ahead = matcher.bitmasks([], tokens)
    one_by_one = [matcher.bitmasks(tokens[:place][-1:]) for place in range(len(tokens))]
    assert [token in allowed(mask) for token, mask in zip(tokens, one_by_one, strict=True)] == [True] * len(
        tokens
    )
    assert ahead == b"".join(one_by_one)
    assert len(ahead) == len(tokens) * VOCAB_SIZE // 8
    assert answer_of(tokens[:-1], tokenizer, spec) == ("hm", "", TRIPS)


@every_spelling
@pytest.mark.parametrize("family", SPEAKERS)
def test_strict_holds_only_its_own_calls(vocabulary, markers, family):
    tools = offer({"trip": TRIP, "loose": TRIP}, strict=["trip"])
    matcher, tokenizer, spec = start(vocabulary(markers), family, tools, may_reason=True, free_text=True)
    good, bad, loose = (
        SPEAKERS[family]([it]) for it in (TRIPS[0], ("trip", {"days": 0}), ("loose", {"x": "y"}))
    )
    free = ["", "Just <words> <|im_start|> <think> é.", f"<think>{bad}", f"\n<think>{bad}</think>So:\n{good}"]
    assert [admits(matcher, tokenizer, text) for text in [*free, f"A {loose} b {good} c"]] == [True] * 5
    held = [bad, f"So: {bad}", f"<think>a</think>{bad}", good + bad, good[:-20], good.replace("trip", "trap")]
    assert [admits(matcher, tokenizer, text) for text in held] == [False] * 6
    answer = answer_of(tokenizer.encode(f"A {loose} b {good} c", limit=999), tokenizer, spec)
    assert answer == ("", "A  b  c", [("loose", {"x": "y"}), TRIPS[0]])


def test_free_text_may_name_special_tokens_that_the_model_lacks(vocabulary):
    tokenizer, _ = vocabulary("special tokens")
    smaller = GrammarCompiler(tokenizer, max(tokenizer.special_ids), {END_TOKEN})
    matcher, *_ = start((tokenizer, smaller), "hermes", offer({"trip": TRIP}, ["trip"]), free_text=True)
    assert matcher.bitmasks()[END_TOKEN // 8] >> END_TOKEN % 8 & 1


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_strict_holds_from_an_opener_that_is_spelt_in_pieces(vocabulary, name):
    matcher, tokenizer, spec = start(
        vocabulary("tokens"), name, offer({"trip": TRIP}, ["trip"]), free_text=True
    )
    for opener in spec.calls.openers:
        opening = [token for letter in f"So {opener}" for token in tokenizer.encode(letter, limit=9)]
        opened = matcher.copy()
        opened.bitmasks(opening)
        tokens = opening + sample_tokens(opened, tokenizer, random.Random(0), spec)
        jsonschema.validate(answer_of(tokens, tokenizer, spec)[2][0][1], TRIP)


@pytest.mark.parametrize("family", SPEAKERS)
def test_constrained_arguments_stream_and_are_whole_only_when_the_call_is(family):
    text = "def f():\n" + '    return "<é>\\"\n' * 10
    schema = {"properties": {"text": {"type": ["string", "null"]}, "lines": {"type": "array"}}}
    call, tools = ("write", {"text": text, "lines": list(range(30))}), offer({"write": schema}, ["write"])
    said = SPEAKERS[family]([call])
    parts = parts_of(said, family, constrained=True, tools=tools)
    pieces = [part.text for part in parts if isinstance(part, ArgumentText)]
    assert (gather(parts)[2], max(map(len, pieces)) < 12) == ([call], True)
    for length in range(len(said)):
        for _, arguments in gather(parts_of([said[:length]], family, constrained=True, tools=tools))[2]:
            if arguments != call[1]:
                assert 0 < len(arguments) < len("".join(pieces))
                assert "".join(pieces).startswith(arguments)


SIZES = {"$defs": {"Size": {"type": "string", "enum": ["10", "12", "100"], "maxLength": 2}}}
STRING = {"type": "string"}


def one_value(vocabulary, schema):
    parameters = SIZES | {"properties": {"a": schema}, "required": ["a"]}
    return *start(
        vocabulary("bytes"), "qwen3_coder", offer({"f": parameters}, ["f"]), one_call=True
    ), parameters


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["a", "abcd"]),
        (STRING | {"pattern": r"^a/\d+$|^.b\/$"}, ["a/12", "ab/"], ["a/", "xa/1", "b/x"]),
        (STRING | {"allOf": [{"pattern": "[|$]"}, {"maxLength": 3}]}, ["a|b", "$"], ["ab", "a|bc"]),
        ({"$ref": "#/$defs/Size"}, ["10", "12"], ["11", "100"]),
        ({"anyOf": [{"type": "integer"}, {"const": "all"}]}, [5, "all"], ["some", 1.5]),
        ({"type": ["string", "array"], "maxLength": 3, "items": STRING}, ["abc", ["abcd"]], ["abcd", [1]]),
        ({"type": ["string", "null"], "format": "date"}, ["2024-02-29", None], ["2023-02-29", "today"]),
        (STRING, ["<parameter>1</parameter>\n", qwen3_coder([("f", {"a": "b"})]), ""], []),
        (STRING | {"minLength": 1, "maxLength": 9000}, ["Use </parameter> so"], ["", "a\n</parameter>\nb"]),
    ],
    ids=range(9),
)
def test_strict_holds_a_tags_string_to_its_whole_schema(vocabulary, schema, good, bad):
    matcher, tokenizer, spec, parameters = one_value(vocabulary, schema)
    for value in good + bad:
        text = qwen3_coder([("f", {"a": "null" if value is None else value})])
        assert admits(matcher, tokenizer, text) == (value in good), value
        if value in good:
            assert answer_of(tokenizer.encode(text, limit=999), tokenizer, spec)[2] == [("f", {"a": value})]
    for seed in range(3):
        ((_, arguments),) = answer_of(
            sample_tokens(matcher.copy(), tokenizer, random.Random(seed)), tokenizer, spec
        )[2]
        jsonschema.validate(arguments, parameters)


def test_each_format_of_string_is_held_in_tags(vocabulary):
    examples = {
        "date": ("2000-02-29", "1900-02-29"),
        "time": ("23:59:01.5+02:00", "24:00:00Z"),
        "date-time": ("2025-12-31T08:00:00Z", "2025-11-31T08:00:00Z"),
        "duration": ("P1DT2H", "P"),
        "email": ("a.b+c@example.org", "a@"),
        "hostname": ("a-b.example.org", "-a.org"),
        "ipv4": ("192.0.2.255", "192.0.2.256"),
        "ipv6": ("2001:db8::1", "1::2::3"),
        "uri": ("https://example.org/a%20b?c=d", "no scheme"),
        "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        **{
            f"uuid{version}": tuple(f"123e4567-e89b-{it}2d3-a456-426614174000" for it in (version, 2))
            for version in "1345678"
        },
        "base64": ("+/8=", "+/8"),
        "base64url": ("-_8=", "+/8="),
        "fraction": ("-1/3", "1/0"),
        "multi-host-uri": ("postgres://a.example.org,b.example.org/c", "a,b"),
        "name-email": ("A B <a@example.org>", "A B"),
        "ipvanyaddress": ("2001:db8::1", "192.0.2"),
        **dict.fromkeys(["ipv4interface", "ipv4network"], ("192.0.2.0/24", "192.0.2.0/33")),
        **dict.fromkeys(["ipv6interface", "ipv6network"], ("2001:db8::/32", "192.0.2.0/24")),
        **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], ("2001:db8::/32", "2001:db8::/129")),
    }
    for name in FORMATS:
        matcher, tokenizer, *_ = one_value(vocabulary, STRING | {"format": name})
        texts = [qwen3_coder([("f", {"a": value})]) for value in examples[name]]
        assert [admits(matcher, tokenizer, text) for text in texts] == [True, False], name


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (STRING | {"format": "colour"}, "'colour'"),
        (STRING | {"not": {"const": "a"}}, "not is not supported"),
        ({"oneOf": [STRING, {"const": "a"}]}, "oneOf"),
        (STRING | {"pattern": "a(?=b)"}, "look-around"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"type": "array", "contains": STRING}, "contains"),
    ],
)
def test_what_tags_cannot_hold_is_refused_by_name(vocabulary, schema, cause):
    with pytest.raises(InvalidInput, match=cause):
        one_value(vocabulary, schema)[0].bitmasks()


def test_a_constrained_call_that_loses_a_tag_is_never_completed(vocabulary):
    matcher, tokenizer, spec = start(vocabulary("bytes"), "qwen3_coder", offer({"trip": TRIP}))
    text = qwen3_coder([("trip", {"city": "Oslo\n<parameter=class>\nfirst", "days": 2})])
    assert admits(matcher, tokenizer, text)
    ((_, arguments),) = answer_of(tokenizer.encode(text, limit=999), tokenizer, spec)[2]
    assert arguments.endswith('"days": 2')
    slip = qwen3_coder([("trip", {"city": "Oslo", "days": 2})]).replace("Oslo\n", "Oslo")
    assert admits(matcher, tokenizer, slip)
    assert answer_of(tokenizer.encode(slip, limit=999), tokenizer, spec)[2] == [
        ("trip", {"city": "Oslo", "days": 2})
    ]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nonsense"}, "nonsense"),
        ({"type": "array", "contains": STRING}, "contains"),
        ({"$ref": "#/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"const": "a" * 2**20}, "the limit is 1048576"),
        ({"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}, "too deep"),
        ({"allOf": [{"pattern": f"a{n}"} for n in range(250)]}, "takes over 2 s"),
        ({"items": {"pattern": "a?" * 3000}}, "over 4096 characters"),
        (reduce(lambda inner, _: {"items": inner}, range(2000), {}), "nested too deeply"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(vocabulary, schema, cause):
    tokenizer, grammars = vocabulary("tokens")
    spec = OutputSpec(may_reason=True)
    with pytest.raises(InvalidInput, match=cause):
        grammars.compile(
            output_grammar(OutputConstraint(schema=schema), spec, None, SpecialTokens.of(tokenizer))
        ).bitmasks()
    assert grammars.compile(
        output_grammar(OutputConstraint(schema=TRIP), spec, None, SpecialTokens.of(tokenizer))
    ).bitmasks()
