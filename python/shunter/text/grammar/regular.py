"""Rewrites a Lark grammar without recursion as a regular expression, which a JSON string can be held to."""

import json
import re
from collections.abc import Iterator

from shunter._core import InvalidInput
from shunter.text.json_schema.string_rules import MAX_PATTERN_CHARACTERS

MAX_GRAMMAR_CHARACTERS = 16_384
_STRING = r'"(?:\\.|[^"\\\n])*+"'
_PIECE = re.compile(
    rf"""(?P<blank>[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*\w+|\n(?=\s*+\|))
    |(?P<range>(?P<low>{_STRING})[ ]*\.\.[ ]*(?P<high>{_STRING}))
    |(?P<string>(?P<text>{_STRING})(?P<any_case>i\b)?)
    |(?P<regex>/(?P<pattern>(?:\\.|[^/\\\n])++)/(?P<flags>[is]*))
    |(?P<repeat>~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{{\d+(?:,[ ]*\d*)?\}})
    |(?P<imported>%import[ ]+common(?:\.\w+(?:[ ]*->[ ]*\w+)?|[ ]*\([\w, ]+\)))
    |(?P<name>\w[\w-]*)
    |(?P<sign>[|()\[\]?*+:!\n])
    |(?P<other>%?\w*.?)""",
    re.VERBOSE,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"[0-9]+{_EXPONENT}|(?:{_DECIMAL})(?:{_EXPONENT})?"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"{_FLOAT}|[0-9]+"}
# These are the terminals that `%import common` offers.
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?(?:{number})" for name, number in _NUMBERS.items()},
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "LETTER": "[a-zA-Z]",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


def lark_to_regex(grammar: str) -> str:
    """The expression matches the sentences of the rule `start`. Lark's operators are those of a regex."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidInput(f"it has over {MAX_GRAMMAR_CHARACTERS} characters")
    rules: dict[str, list[re.Match[str]]] = {}
    done: dict[str, str] = {}
    for line in _lines(grammar):
        if line[0].lastgroup == "imported" and len(line) == 1:
            done |= _imports(line[0][0])
            continue
        name, *body = line[1:] if line[0][0] in "?!" and line[1:] else line  # These signs shape only a tree.
        if name.lastgroup != "name" or not body or body[0][0] != ":" or name[0] in rules:
            raise InvalidInput(f"the line that starts with {name[0][:40]!r} does not define a new rule")
        rules[name[0]] = body[1:]

    def expand(name: str, callers: frozenset[str]) -> str:
        if name in callers:
            raise InvalidInput(f"the rule {name[:40]!r} is recursive")
        if name not in done:
            if name not in rules:
                raise InvalidInput(f"the rule {name[:40]!r} is not defined")
            pattern = ""
            for piece in rules[name]:
                is_name = piece.lastgroup == "name"
                pattern += f"(?:{expand(piece[0], callers | {name})})" if is_name else _regex_of(piece)
                if len(pattern) > MAX_PATTERN_CHARACTERS:
                    raise InvalidInput(f"written out, it has over {MAX_PATTERN_CHARACTERS} characters")
            done[name] = pattern
        return done[name]

    try:
        return expand("start", frozenset())
    except RecursionError as error:
        raise InvalidInput("its rules are nested too deeply") from error


def _lines(grammar: str) -> Iterator[list[re.Match[str]]]:
    """A line that starts with a bar goes on the one before."""
    line: list[re.Match[str]] = []
    for piece in _PIECE.finditer(grammar.removeprefix("\ufeff") + "\n"):
        if piece[0] == "\n" and piece.lastgroup == "sign":
            if line:
                yield line
            line = []
        elif piece.lastgroup == "other" and piece[0]:
            raise InvalidInput(f"{piece[0].strip()[:40]!r} is not supported")
        elif piece.lastgroup not in ("blank", "other"):
            line.append(piece)


def _imports(statement: str) -> dict[str, str]:
    names = re.findall(r"\w+", statement)[2:]
    pairs = [(names[0], names[1])] if "->" in statement else [(name, name) for name in names]
    if unknown := [name for name, _ in pairs if name not in _COMMON]:
        raise InvalidInput(f"common.{unknown[0][:40]} is not supported")
    return {alias: _COMMON[name] for name, alias in pairs}


def _regex_of(piece: re.Match[str]) -> str:
    match piece.lastgroup:
        case "range":
            return f"[{_literal(piece['low'])}-{_literal(piece['high'])}]"
        case "string":
            return f"(?{piece['any_case'] or ''}:{_literal(piece['text'])})"
        case "regex":
            return f"(?{piece['flags']}:{piece['pattern']})"
        case "repeat":
            return "{" + re.sub(r"[~{} ]", "", piece[0]).replace("..", ",") + "}"
        case "sign" if piece[0] not in ":!":
            return _BRACKETS.get(piece[0], piece[0])
    raise InvalidInput(f"{piece[0][:40]!r} cannot stand inside a rule")


def _literal(quoted: str) -> str:
    try:
        text = json.loads(quoted, strict=False)
    except ValueError as error:
        raise InvalidInput(f"the string {quoted[:40]} has an unknown escape") from error
    escaped = re.sub(r"[\\.+*?()|\[\]{}^$-]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f]", lambda control: f"\\x{ord(control[0]):02x}", escaped)
