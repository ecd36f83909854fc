"""The grammar of content that is no JSON: one of several choices, a regular expression's match, or a sentence
of the client's own grammar."""

import re
import textwrap

from llguidance.gbnf_to_lark import gbnf_to_lark

from shunter._core import InvalidInput
from shunter.text.chat.output_parser import THINK
from shunter.text.grammar.lark import ANY_BYTES, Lark
from shunter.text.json_schema.string_rules import pattern_terminal
from shunter.text.structured_outputs import StructuredOutputsParams

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


def text_content(lark: Lark, params: StructuredOutputsParams, *, may_reason: bool) -> str:
    if params.grammar is not None:
        return lark.embedded(_as_lark(params.grammar))
    if params.choice is not None:
        allowed = " | ".join(map(lark.text, params.choice))
    else:
        assert params.regex is not None
        allowed = pattern_terminal(params.regex, whole=True)
    if may_reason:  # The parser would take either of these starts for a part of the reasoning.
        allowed = rf'({allowed}) & ~(("\n" | {lark.text(THINK)}) {ANY_BYTES})'
    return lark.terminal(allowed)


def _as_lark(grammar: str) -> str:
    """vLLM takes GBNF, whose first rule is `root`, and Lark, whose first rule is `start`."""
    text = textwrap.dedent(grammar.removeprefix("\ufeff").replace("\r\n", "\n"))
    if not _GBNF_RULE.search(text):
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain exceptions.
        raise InvalidInput(f"the grammar is not valid GBNF: {error}") from error
