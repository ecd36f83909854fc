"""A schema's `pattern` and `format`, as terminals of llguidance's Lark that match a string without quotes."""

import re
from functools import cache

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from shunter._core import InvalidInput

MAX_PATTERN_CHARACTERS = 4096  # A mask can take time in the square of this.
ANY = "/(?s:.*)/"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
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


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=|{letter}{{4}})"


_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_CIDR4 = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_CIDR6 = f"({_IPV6})/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # The rest are pydantic's own.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[a-zA-Z0-9+/]"),
    "base64url": _base64("[a-zA-Z0-9_-]"),
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "multi-host-uri": _URI,
    "name-email": f"[a-zA-Z]+( [a-zA-Z]+)* <{_EMAIL}>|{_EMAIL}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{
        f"ipv{version}{kind}": pattern
        for version, pattern in (("4", _CIDR4), ("6", _CIDR6), ("any", f"{_CIDR4}|{_CIDR6}"))
        for kind in ("interface", "network")
    },
}
# In JSON, llguidance enforces these itself. Its dates and times include some that do not exist.
BUILT_IN_FORMATS = frozenset({"duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"})
# These formats of pydantic's tell what a string is for, and any string has their form.
FREE_FORMATS = frozenset({"binary", "directory-path", "file-path", "password", "path", "zoneinfo"})
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)
# The patterns that pydantic 2.12 writes for a Decimal start like this, and go on by its limits.
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
_LIMIT = re.compile(r"(?<=\{0,)[0-9]{1,2}(?=\})|(?<=\{1,)[0-9]{1,2}(?=\})")


def _digits(before: int | None, after: int | None) -> str:
    """A number with at most this many digits before and after its point."""
    whole = "0" if before == 0 else f"[0-9]{{1,{before or ''}}}"
    return whole if after == 0 else rf"{whole}(\.[0-9]{{1,{after or ''}}})?"


def without_look_around(pattern: str) -> str:
    """Gives a Decimal's pattern a form that llguidance takes, and that allows no more. Others stay."""
    if not pattern.startswith(_DECIMAL):
        return pattern
    rest = pattern.removeprefix(_DECIMAL)
    shape, limits = _LIMIT.sub("N", rest), [int(limit) for limit in _LIMIT.findall(rest)]
    if shape == r"\d*\.?\d*$":
        number = _digits(None, None)
    elif shape == r"\d*\.?\d{0,N}0*$":
        number = _digits(None, limits[0])
    elif shape == r"(?:\d{0,N}|(?=[\d.]{1,N}0*$)\d{0,N}\.\d{0,N}0*$)":
        number = _digits(limits[2], min(limits[3], max(limits[1] - 1 - limits[2], 0)))
    elif shape == r"(?:\d{0,N}|(?=[\d.]{1,N}0*$)\d*\.\d*0*$)":
        number = "|".join(_digits(before, limits[0] - before) for before in range(limits[0] + 1))
    else:
        return pattern
    return f"^-?({number})$"


def check_length(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidInput(f"a pattern in the schema has over {MAX_PATTERN_CHARACTERS} characters")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(f'(?:{pattern})', 'dw')}/"


def format_terminal(name: str) -> str:
    return _regex(FORMATS[name])


def pattern_terminal(pattern: str, *, whole: bool = False) -> str:
    """A pattern may match anywhere unless it is anchored or `whole`, but a terminal matches a whole text."""
    check_length(pattern)
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(without_look_around(pattern)):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append("/" if piece == r"\/" else piece)
    options = []
    for pieces in branches:
        from_start, to_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = _regex("".join(pieces[from_start : len(pieces) - to_end]))
        options.append(f"{'' if from_start or whole else ANY} {inner} {'' if to_end or whole else ANY}")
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
