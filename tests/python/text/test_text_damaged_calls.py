"""A damaged call is the call that was meant, or content. It is never a call with other arguments."""

import json
import random
import re
from itertools import pairwise

import pytest

from tool_call_texts import IN_TAGS, SPEAKERS, offer, qwen3_coder, read

STRING = {"type": "string"}
TOOLS = offer(
    {
        "ship": {"properties": {"town": STRING, "count": {"type": "integer"}, "note": STRING}},
        "write": {"properties": {"path": STRING, "text": STRING, "lines": {"type": "array"}}},
        "wipe": {"properties": {"path": STRING}},
        "rest": None,
    }
)
TEXTS = [
    "Turku",
    "",
    "7",
    "two\nlines\n",
    'a "quote" \\ {and} [more]',
    "<b>é🚃</b>",
    "<html>\n</html>",
    "```",
]
# The tags, and the pieces of JSON that do a tag's work.
TAG = re.compile(
    r'<[^<>\n]*(?:tool|function|parameter|invoke|arg_)[^<>\n]*>|```(?:json)?|"(?:name|arguments)": |[{}\[\]]'
)
QUOTED = "QUOTED"  # Stands for a call within a string, which must stay whole and must never be made.


def some_calls(source):
    calls = []
    for name in source.choices(["ship", "write", "rest"], [3, 3, 1], k=source.randint(1, 3)):
        keys = list(TOOLS[name].parameters.keys)
        values = {"count": 3, "lines": 4, "text": source.choice([QUOTED, "TEXT0"])}
        chosen = source.sample(keys, source.randint(0, len(keys)))
        calls.append((name, {key: values.get(key, f"TEXT{source.randrange(len(TEXTS))}") for key in chosen}))
    return calls


def damage(text, source):
    start, end = source.choice(list(TAG.finditer(text))).span()
    tag, at = text[start:end], source.randrange(end - start)
    if tag.startswith(("<parameter=", "<function=")):  # Another name would be what the model wrote.
        at = source.choice([source.randrange(tag.index("=") + 1), len(tag) - 1])
    if named := re.search(r' name="([^"]*)', tag):
        at = source.choice([place for place in range(len(tag)) if not named.start(1) <= place < named.end(1)])
    is_padded = "\n" in text and "DSML" not in text
    line_end = end + text.startswith("\n", end)
    return source.choice(
        [
            text[:start] + text[end:],
            text[:start] + text[line_end:],
            text[:end] + text[start:],
            text[:line_end] + text[start:],
            text[:start] + tag[:at] + tag[at + 1 :] + text[end:],
            text[:start] + tag[:at] + source.choice("/_x") + tag[at + 1 :] + text[end:],
            *([text[: start + at + 1] + text[start + at :]] if is_padded else []),  # Else `>>` is a value.
            text[: start + at] + text[end:],
            text[: start + at],
            text[: source.randrange(len(text))],
        ]
    )


def filled(text, values, escape):
    """Values go in after the damage, so that only the call's own tags are hit."""
    return re.sub("|".join(values), lambda found: escape(values[found[0]]), text)


def in_json(value):
    return json.dumps(value, ensure_ascii=False)[1:-1]


@pytest.mark.parametrize("name", SPEAKERS)
def test_damage_never_changes_a_calls_arguments(name):
    quoted = f"Like so:\n{SPEAKERS[name]([('wipe', {'path': '/'})] * 2)}\nand so on."
    values = {f"TEXT{index}": text for index, text in enumerate(TEXTS)} | {QUOTED: quoted}
    escape = str if SPEAKERS[name] in IN_TAGS else in_json
    outcomes = set()
    for seed in range(1200):
        source = random.Random(seed)
        plain = some_calls(source)
        meant = json.loads(filled(json.dumps(plain), values, in_json))
        whole = SPEAKERS[name](plain)
        if seed % 5 == 1 and name == "qwen3_coder" and "TEXT3" not in whole:  # TEXT3 needs its padding.
            whole = whole.replace("\n", "")
        if seed % 20 == 0:
            assert read([filled(whole, values, escape)], name, tools=TOOLS)[2] == list(map(tuple, meant))
        text = filled(damage(whole, source), values, escape)
        options = {"tools": TOOLS, "reasoning_begun": seed % 4 == 0}
        reasoning, content, calls = answer = read([text], name, **options)

        places = sorted(source.choices(range(len(text) + 1), k=len(text) // 4))
        assert read([text[a:b] for a, b in pairwise([0, *places, len(text)])], name, **options) == answer, (
            text
        )
        remaining = iter(meant)
        assert all(list(call) in remaining for call in calls), text
        if not calls:
            assert bare(reasoning + content) == bare(text), text
        outcomes.add("none" if not calls else "all" if len(calls) == len(meant) else "some")
    assert outcomes >= {"none", "all"}


def bare(text):
    """Newlines beside a marker and the markers around a group of calls say nothing."""
    return re.sub(r"<.tool.calls.(section.)?(begin|end).>|</?.DSML.\w+_calls>|\n", "", text)


WIPES = qwen3_coder([("wipe", {"path": "/"})] * 2)


@pytest.mark.parametrize(
    "inside",
    [
        "<function=ship>\n<parameter=count>\n3\n\nTurku\n</parameter>",
        "<function=ship>\n<parameter=town>\nTurku\n</p/rameter>\n3\n</parameter>",
        "<function=ship>\n<parameter=town>\nTurku\n</param\n3\n</parameter>",
        "<function=ship>\n<parameter=town>\nTurku\n_/parameter>\n</parameter>",
        "<function=ship>\n<parameter=town>\nTurku\n</para</parameter>",
        "<function=ship>\n<parameter=town>\nTurku\n<</parameter>",
        "<function=ship>\n<parameter=town>>\nTurku\n</parameter>",
        '<function=ship>\n<parameter="town">\nTurku\n</parameter>',
        "<function=ship>\n<parameter=parameter=town>\nTurku\n</parameter>",
        "<function==ship>\n<parameter=town>\nTurku\n</parameter>",
        f"<function=write>\n<parameter=path\na\n</parameter>\n{WIPES}\n</parameter>",
        f"<fnction=write>\n<parametex=text>\n{WIPES}\n</parameter>",
    ],
    ids=range(12),
)
def test_a_tag_call_in_doubt_is_content_and_so_is_what_it_quotes(inside):
    text = f"<tool_call>\n{inside}\n</function>\n</tool_call>"
    assert (
        read(text, "qwen3_coder", tools=TOOLS) == read([text], "qwen3_coder", tools=TOOLS) == ("", text, [])
    )


def test_what_follows_a_damaged_call_that_has_streamed_is_not_lost():
    rest = qwen3_coder([("rest", {})]) + "\nDone."
    text = qwen3_coder([("ship", {"town": "Turku\n<parameter=count>\n3"})]) + "\n" + rest
    _, content, ((_, arguments),) = read(text, "qwen3_coder", tools=TOOLS, constrained=True)
    assert (content, arguments[-1]) == (rest, '"')
