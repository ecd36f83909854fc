"""A schema's `pattern` and `format`, as terminals of llguidance's Lark that match a string without quotes."""

import re
from functools import cache

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from shunter._core import InvalidInput

MAX_PATTERN_CHARACTERS = 4096  # A mask can take time in the square of this.
ANY = "/(?s:.*)/"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"


def _groups(least: int, most: int) -> str:
    """A pattern for `least` to `most` groups of an IPv6 address."""
    if most == 0:
        return ""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


# These are the formats that llguidance enforces in JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


def check_length(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidInput(f"a pattern in the schema has over {MAX_PATTERN_CHARACTERS} characters")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(f'(?:{pattern})', 'dw')}/"


def format_terminal(name: str) -> str:
    return _regex(FORMATS[name])


def pattern_terminal(pattern: str) -> str:
    """A pattern may match anywhere unless it is anchored, but a terminal matches a whole text."""
    check_length(pattern)
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append("/" if piece == r"\/" else piece)
    options = []
    for pieces in branches:
        from_start, to_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = _regex("".join(pieces[from_start : len(pieces) - to_end]))
        options.append(f"{'' if from_start else ANY} {inner} {'' if to_end else ANY}")
    return f"({' | '.join(options)})"


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def matches(terminal: str, text: str) -> bool:
    """Unlike `re`, llguidance never backtracks, so a client's pattern cannot stall the server."""
    matcher = LLMatcher(_bytes_as_tokens(), f"start: WHOLE\nWHOLE: {terminal}", log_level=0)
    tokens = list(text.encode())
    fits = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
    if matcher.is_error():
        raise InvalidInput(f"the pattern cannot be checked: {matcher.get_error()}")
    return fits
