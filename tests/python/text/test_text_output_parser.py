"""An answer's text splits into reasoning, content and calls, however it is cut into tokens."""

import json
import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.text.tool_calls.events import CallOpened
from shunter.text.tool_calls.formats import CALL_FORMATS
from tool_call_texts import SPEAKERS, hermes, kimi_k2, offer, parts_of, qwen3_coder, read

SHIP = offer({"ship": {"properties": {"town": {"type": "string"}, "count": {"type": "integer"}}}})
TURKU, OULU = ("ship", {"town": "Turku"}), ("ship", {"town": "Oulu"})


def cut(data, text):
    places = data.draw(st.lists(st.integers(0, len(text)), max_size=12))
    return [text[start:end] for start, end in pairwise([0, *sorted(places), len(text)])]


@pytest.mark.parametrize(
    ("text", "begun", "reasoning", "content"),
    [
        ("<think>\nhm\n\nso\n</think>\n\n  Yes.\n", False, "hm\n\nso", "  Yes.\n"),
        ("\nhm\n</think>\n\nYes.", True, "hm", "Yes."),
        ("\n<think>\n\n</think>\n\nYes.", False, "", "Yes."),
        ("<think>cut short </thi", False, "cut short </thi", ""),
        ("\n Write <think> and </think>.\n\n", False, "", "\n Write <think> and </think>.\n\n"),
        ("<think>a</think>b<think>c</think>", False, "a", "b<think>c</think>"),
        (
            '<think><tool_call>{"name": "f"}</tool_call></think>',
            False,
            '<tool_call>{"name": "f"}</tool_call>',
            "",
        ),
    ],
)
def test_reasoning_is_what_the_answer_begins_with(text, begun, reasoning, content):
    assert (
        read(text, reasoning_begun=begun) == read([text], reasoning_begun=begun) == (reasoning, content, [])
    )


def test_markers_are_content_where_none_is_expected():
    text = "<think>a</think>" + hermes([("f", {})])
    assert read(text, None, may_reason=False) == ("", text, [])


CLOSERS = [calls.closer for calls in CALL_FORMATS.values() if calls.closer]
AWKWARD = st.sampled_from(['"', "\\", "\n", "```", "<", "}", "7", "null", "é🚃", "<tool_call>", *CLOSERS])
STRINGS = st.lists(AWKWARD | st.text(max_size=3), max_size=4).map("".join)
VALUES = st.recursive(
    STRINGS | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(STRINGS, inner, max_size=2),
    max_leaves=3,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["city", "a b", "größe"]), VALUES)
CALLS = st.dictionaries(st.sampled_from(["f", "function", "get-it.now"]), ARGUMENTS, min_size=1)


@pytest.mark.parametrize("name", SPEAKERS)
@settings(max_examples=40)
@given(data=st.data(), calls=CALLS)
def test_any_calls_come_back_as_they_were_made(name, data, calls):
    schemas = {
        function: {
            "properties": {key: {"type": "string"} if type(it) is str else {} for key, it in values.items()}
        }
        for function, values in calls.items()
    }
    text = "<think>\nhm\n</think>\n\nI will look.\n\n" + SPEAKERS[name](calls.items())
    assert read(cut(data, text), name, tools=offer(schemas)) == ("hm", "I will look.", list(calls.items()))


@pytest.mark.parametrize("name", CALL_FORMATS)
@settings(max_examples=60)
@given(data=st.data())
def test_any_text_reads_the_same_however_it_is_cut(name, data):
    fragments = [*CALL_FORMATS[name].markers, "<think>", "</think>", "\n", " ", '"', "\\", "<", "f", "{}"]
    fragments += [
        '{"name": "f"}',
        "<function=f>",
        "</function>",
        "<parameter=a>",
        SPEAKERS[name]([("f", {})]),
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=10)))
    assert read(cut(data, text), name) == read([text], name) == read(text, name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": 1,}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": "cut sho'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", "<tool_call>[]</tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": %s</tool_call>' % ("[" * 5000)),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\ncut sho"),
        ("qwen3_coder", "<tool_call><function=f>stray</function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>1\n<parameter=b>2</function></tool_call>"),
        ("kimi_k2", "<|tool_call_begin|>functions.f:0<|tool_call_end|>"),
        ("deepseek_v3", "<｜tool▁call▁begin｜><｜tool▁sep｜>{}<｜tool▁call▁end｜>"),
        ("deepseek_v3", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}<｜tool▁call▁end｜>"),
        ("deepseek_v3", "<｜tool▁call▁begin｜>f<｜tool▁sep｜>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\n1\n</parameter/>\n</parameter></function>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\n1\n</paramter>\n</parameter></function>"),
    ],
    ids=range(15),
)
def test_a_malformed_call_is_content_with_nothing_lost(name, text):
    assert read(["So:\n", text], name) == ("", "So:\n" + text, [])


def test_a_malformed_call_does_not_spoil_the_next():
    assert read("<tool_call>?</tool_call>\n" + hermes([("f", {})])) == (
        "",
        "<tool_call>?</tool_call>",
        [("f", {})],
    )


@pytest.mark.parametrize("rest", ['"arguments": {}}', '"arguments": "{}"}</tool_call>', '"arguments": null}'])
def test_a_call_may_lack_its_closer_or_quote_its_arguments(rest):
    assert read('<tool_call>{"name": "f", ' + rest) == ("", "", [("f", {})])


@pytest.mark.parametrize("name", SPEAKERS)
def test_a_call_in_reasoning_counts_only_if_no_answer_follows(name):
    def answer(text, **options):
        whole = read([text], name, reasoning_begun=True, tools=SHIP, **options)
        assert whole == read(text, name, reasoning_begun=True, tools=SHIP, **options)
        return whole

    turku, oulu, both = (SPEAKERS[name](calls) for calls in ([TURKU], [OULU], [TURKU, OULU]))
    assert answer(f"Plan.\n\n{both}\n") == ("Plan.", "", [TURKU, OULU])
    assert answer(f"Plan.\n\n{turku}\n</think>\n") == ("Plan.", "", [TURKU])
    assert answer(f"Plan.\n{oulu}\n</think>\n\n{turku}") == (f"Plan.\n{oulu}", "", [TURKU])
    assert answer(f"{oulu}</think>\n Better not.") == (oulu, " Better not.", [])
    assert answer(f"Maybe {oulu} no.</think>") == (f"Maybe {oulu} no.", "", [])
    assert answer(f"Maybe {oulu}", cut_short=True) == (f"Maybe {oulu}", "", [])
    assert answer(f"Maybe {oulu[:-25]}</think>No.") == (f"Maybe {oulu[:-25]}".rstrip("\n"), "No.", [])
    assert answer(unknown := SPEAKERS[name]([("example", {})])) == (unknown, "", [])
    if name != "granite":  # Its list of calls ends the answer.
        assert answer(f"{turku} Now I wait.") == (f"{turku} Now I wait.", "", [TURKU])
        assert answer(f"Maybe {oulu} no.\n{turku}") == (f"Maybe {oulu} no.", "", [TURKU])


@pytest.mark.parametrize(
    ("rest", "calls"),
    [
        ('"parameters": {"town": "Turku"}', [TURKU]),
        ('"id": "a", "arguments": {"town": "Turku"}', [TURKU]),
        ('"town": "Turku"', []),
        ('"id": 7', []),
        ('"argumnets": {"town": "Turku"}', []),
        ('"arguments": {}, "parameters": {"town": "Turku"}', []),
        ('"arguments": {"town": "Turku"}, "count": 3', []),
        ('"arguments": {"town": "Turku", "town": "Oulu"}', []),
        ('"description": "Ships.", "parameters": {"type": "object"}', []),
    ],
)
def test_arguments_under_another_key_are_never_dropped(rest, calls):
    text = f'<tool_call>{{"name": "ship", {rest}}}</tool_call>'
    assert read(text, tools=SHIP) == ("", "" if calls else text, calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("Sending.\n\n" + qwen3_coder([TURKU]).removeprefix("<tool_call>\n"), "Sending.", [TURKU]),
        (qwen3_coder([TURKU, OULU]).replace("</tool_call>\n<tool_call>\n", ""), "", [TURKU, OULU]),
        (qwen3_coder([TURKU, OULU]).replace("</function>\n", ""), "", [TURKU, OULU]),
        (qwen3_coder([TURKU]).replace("\n</parameter>", "</parameter>"), "", [TURKU]),
        (qwen3_coder([TURKU]).replace("\n", ""), "", [TURKU]),
        ("Use <function=ship> so:\n" + qwen3_coder([TURKU]), "Use <function=ship> so:", [TURKU]),
        ("Write\n<function=example></function>\nto call one.", None, []),
        ("Write `<function=ship></function>` to call it.", None, []),
    ],
    ids=range(8),
)
def test_a_tag_call_may_lack_a_tag_that_says_nothing(text, content, calls):
    assert read(text, "qwen3_coder", tools=SHIP) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    "town",
    [
        "Close it with </parameter> and open the next with <parameter=key>, then </function>.",
        "The last tag is </parameter>",
        "  </parameter>\n  <other/>\n </function>",
        "Say <parameter=key>1</parameter>",
        "One\n</parameter>\nalone",
        "e.g. <function=f><parameter=a>1</parameter></function> does",
        '<function a="f">\n <parameter a="b">1</parameter>\n <parameter>\n </parameter>\n</function>',
        f"Like this:\n{qwen3_coder([OULU, OULU])}\nand so on.",
        qwen3_coder([OULU]),
        "<",
        "> quoted\n>\n</p>",
        "<parameters>\n<param>\n</param>\n</parameters>",
        "</parameters>\n</plugin>",
        '<parameter a="b">\n1\n</parameter>',
    ],
    ids=range(14),
)
def test_a_string_may_hold_the_formats_own_tags(town):
    calls = [("ship", {"town": town, "count": 3}), ("ship", {"count": 3, "town": town})]
    assert read(qwen3_coder(calls), "qwen3_coder", tools=SHIP) == ("", "", calls)


def test_a_string_does_not_swallow_an_argument_whose_tags_are_both_misspelt():
    text = qwen3_coder([("ship", {"town": "Turku\n</param>\n<param=count>\n3"})])
    assert read(text, "qwen3_coder", tools=SHIP) == ("", text, [])


def test_a_string_that_seems_to_end_its_call_is_not_cut_off_there():
    text = qwen3_coder([("ship", {"town": "End with\n</parameter>\n</function>\n</tool_call>\nalways."})])
    assert read(text, "qwen3_coder", tools=SHIP) == ("", text, [])


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "7", "7"),
        ({"type": ["integer", "null"]}, "7", 7),
        ({"type": ["number", "string"]}, "1.5", 1.5),
        ({"type": ["number", "string"]}, "1.10", "1.10"),
        ({"type": "boolean"}, "True", True),
        ({"$ref": "#/$defs/Size"}, "10", "10"),
        ({"allOf": [{"$ref": "#/properties/other"}]}, "10", "10"),
        ({"oneOf": [{"$ref": "#/$defs/Size"}, INTEGER]}, "11", 11),
        ({"anyOf": [INTEGER, {"const": "all"}]}, "5", 5),
        ({"anyOf": [INTEGER | {"minimum": 10}, STRING]}, "5", "5"),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, '["red", "tan"]', ["red", "tan"]),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, "[1, 2, 3]", "[1, 2, 3]"),
        ({"anyOf": [STRING, {"type": "array", "items": {"pattern": "^(a+)+$"}}]}, '["aa"]', ["aa"]),
        (
            {"type": ["string", "array"], "items": {"pattern": "^(a+)+$"}},
            f'["{"a" * 99}!"]',
            f'["{"a" * 99}!"]',
        ),
        ({"type": "object"}, "{'gift': True}", {"gift": True}),
        ({"type": "array"}, """[ "it's", 'a\\n',None ]""", ["it's", "a\n", None]),
        *[({"type": "array"}, it, it) for it in ('["a" "b"]', "[1], [2]", "[1e999]", '[{"a": 1, "a": 2}]')],
        ({"$ref": "#/$defs/Missing"}, '{"x": [1]}', {"x": [1]}),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"$ref": "#/$defs/Doubling0"}, "7", 7),
        ({}, '"quoted"', '"quoted"'),
        (INTEGER, "seven", "seven"),
        ({"type": {"odd": []}, "anyOf": 3}, "7", 7),
        (None, "7", "7"),
    ],
)
def test_a_tag_gets_its_type_from_the_schema(schema, text, value):
    doubling = {f"Doubling{n}": {"allOf": [{"$ref": f"#/$defs/Doubling{n + 1}"}] * 2} for n in range(40)}
    parameters = {
        "$defs": {"Size": STRING | {"enum": ["10", "12"]}, "Doubling40": {}} | doubling,
        "properties": {"other": STRING} | ({} if schema is None else {"a": schema}),
    }
    (call,) = read(qwen3_coder([("f", {"a": text})]), "qwen3_coder", tools=offer({"f": parameters}))[2]
    assert json.dumps(call) == json.dumps(("f", {"a": value}))


@pytest.mark.parametrize("name", SPEAKERS)
@pytest.mark.parametrize("begun", [False, True])
def test_a_strict_call_that_no_grammar_held_must_fit(name, begun):
    tools = offer({"ship": {"properties": {"town": STRING | {"pattern": "^T"}}}}, strict=["ship"])
    assert read(SPEAKERS[name]([TURKU]), name, tools=tools, reasoning_begun=begun)[2] == [TURKU]
    reasoning, content, calls = read(SPEAKERS[name]([OULU]), name, tools=tools, reasoning_begun=begun)
    assert ("Oulu" in reasoning + content, calls) == (True, [])


def ids_in(text, name):
    return [part.id for part in parts_of(text, name, tools=SHIP) if isinstance(part, CallOpened)]


def test_only_kimi_writes_its_own_ids_and_they_differ():
    assert ids_in(hermes([TURKU, TURKU]), "hermes") == ["", ""]  # A choice fills these in.
    assert ids_in(kimi_k2([TURKU, OULU]), "kimi_k2") == ["functions.ship:0", "functions.ship:1"]
    assert ids_in(kimi_k2([TURKU]) * 2, "kimi_k2") == ["functions.ship:0", "functions.ship:1"]


@pytest.mark.parametrize(
    ("written", "given"),
    [("functions_ship_1", 1), ("ship:4", 4), ("functions.ship", 0), ("call_7f3a", None), ("call:3", None)],
)
def test_kimi_never_names_a_call_after_an_id(written, given):
    text = kimi_k2([TURKU]).replace("functions.ship:0", written)
    assert read(text, "kimi_k2", tools=SHIP)[2] == ([] if given is None else [TURKU])
    assert ids_in(text, "kimi_k2") == ([] if given is None else [f"functions.ship:{given}"])


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("hermes", '<tool_call>{"', "</tool_call>"),
        ("hermes", "", "<tool_call>{"),
        ("kimi_k2", "<|tool_call_begin|>", "  "),
        ("qwen3_coder", "<function=f>\n<parameter=a>\n", "</parameter> \n"),
        ("qwen3_coder", "<function=f>\n<parameter=a>\n</parameter>", "\n"),
        ("qwen3_coder", "", "<function=f"),
    ],
)
def test_a_flood_of_markers_takes_linear_time(name, start, piece):
    def seconds(count):
        begun = time.process_time()
        assert read([start, *[piece] * count], name)[1] == start + piece * count
        return time.process_time() - begun

    assert seconds(16_000) < 40 * seconds(1000) + 0.2


def dsml_value(attribute, text, schema):
    call = SPEAKERS["deepseek_v4"]([("f", {"a": text})]).replace(' string="true"', attribute)
    ((_, arguments),) = read(call, "deepseek_v4", tools=offer({"f": {"properties": {"a": schema}}}))[2]
    return arguments["a"]


def test_a_dsml_tag_gives_the_type_unless_the_schema_rules_it_out():
    stated = (' string="true"', ' string="false"', "")
    assert [dsml_value(attribute, "7", {}) for attribute in stated] == ["7", 7, 7]
    assert [dsml_value(attribute, "7", {"type": "integer"}) for attribute in stated] == [7, 7, 7]
    assert [dsml_value(attribute, "7", {"type": "string"}) for attribute in stated] == ["7", "7", "7"]


@pytest.mark.parametrize("name", ["deepseek_v32", "glm47"])
@pytest.mark.parametrize("constrained", [False, True])
def test_tags_within_a_json_value_are_text(name, constrained):
    ending = CALL_FORMATS[name].tags.after_value
    call = ("f", {"a": [ending, f'\\"{ending}', SPEAKERS[name]([TURKU])]})
    tools = offer({"f": {"properties": {"a": {"type": "array"}}}}, ["f"])
    assert read(SPEAKERS[name]([call]), name, tools=tools, constrained=constrained) == ("", "", [call])


def test_glm_may_put_its_tags_on_lines_of_their_own():
    text = "<tool_call>ship\n<arg_key>town</arg_key>\n<arg_value>Turku</arg_value>\n</tool_call>"
    assert read(text, "glm45", tools=SHIP) == ("", "", [TURKU])
