"""A Lark grammar's regular expression, as llguidance enforces it on a JSON string."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from shunter import InvalidInput
from shunter.text.grammar.regular import lark_to_regex
from shunter.text.json_schema.string_rules import matches, pattern_terminal

EDITS = r"""
?start: "*** Edit" LF change+ [end]  // A comment.
change: ("+" | "-") /(.*)/ LF -> line
      | "@ " PATH LF
end: "done"i "."~1..2
PATH: /[a-z]+(\/[a-z]+)*/ ("#" "0".."9"{2})?
%import common.LF
"""
SUMS = '\ufeffstart: N (" + " N)* "\\\\" "é\\""\r\n%import common.SIGNED_NUMBER -> N\r\n%import common (WS)'


def fits_in_json(pattern, text):
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = list(json.dumps(text, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "text", "fits"),
    [
        (EDITS, '*** Edit\n+a\t"é\\"\n-\n', True),
        (EDITS, "*** Edit\n@ src/a#07\nDoNe..", True),
        (EDITS, "*** Edit\n", False),
        (EDITS, "** Edit\n+a\n", False),
        (EDITS, "*** Edit\n+a\nb\n", False),
        (EDITS, "*** Edit\n@ a#7\n", False),
        (EDITS, "*** Edit\n+a\ndone...", False),
        (EDITS, "*** Edit\n+a\ndone!", False),
        (SUMS, '-1.5e3 + 2\\é"', True),
        (SUMS, '1 + \\é"', False),
        (r"start: /[\s\S]+/", "a\r\n\\/", True),
    ],
)
def test_the_expression_matches_the_grammars_sentences(grammar, text, fits):
    pattern = f"^(?:{lark_to_regex(grammar)})$"
    assert fits_in_json(pattern, text) == fits
    assert matches(pattern_terminal(pattern), text) == fits  # Calls between tags are held to this form.


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "(" inner ")"\ninner: start | "a"', "'start' is recursive"),
        ('start: "a"\n%ignore " "', "'%ignore' is not supported"),
        ("start: name", "'name' is not defined"),
        ('root: "a"', "'start' is not defined"),
        ('start: "a"\nstart: "b"', "new rule"),
        ("?", "new rule"),
        ('start: "a', "not supported"),
        ('start: "\\q"', "unknown escape"),
        ('start: "a" : "b"', "inside a rule"),
        ("start: X\n%import common.X", "common.X"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"',
            "written out",
        ),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(1200)) + 'r1200: "a"',
            "deeply|written out",
        ),
        (" " * 20_000, "over 16384"),
    ],
    ids=lambda value: value[:20],
)
def test_what_no_expression_can_hold_is_refused(grammar, cause):
    with pytest.raises(InvalidInput, match=cause):
        lark_to_regex(grammar)
