"""What the text between an argument's tags means. Tags quote nothing, so its type comes from the schema."""

import ast
import json
import re
from collections.abc import Collection
from difflib import SequenceMatcher
from enum import Enum
from functools import cache
from typing import Any

from shunter.text.json_schema.schema import Schema, type_of
from shunter.text.tool_calls import strict_json
from shunter.text.tool_calls.cursor import Sink
from shunter.text.tool_calls.formats import Tags

_WORDS = ("null", "true", "false", "None", "True", "False")  # Qwen's templates print Python's.
_INITIALS = {"array": "[", "object": "{", "integer": "-0123456789", "number": "-0123456789"}
_LONGER_THAN_WORDS = 6
_ALIKE = 0.85  # This allows for one wrong character.
_BLANK = re.compile(r"[ \t]*")
_WORD_NEXT = re.compile(r"\s*[^\s<]")
_QUOTE = re.compile(r"""\\?["']""")
_REST_OF_A_TAG = re.compile(r"[^<\s]*>\n")


def _without_style(python: str) -> str:
    return _QUOTE.sub("'", "".join(python.split()))


def _literal(text: str) -> tuple[Any, str] | None:
    """The value that `text` spells in JSON or in Python, and its JSON."""
    try:
        return strict_json.decode(text), text
    except ValueError:
        if text not in _WORDS and not text.startswith(("[", "{")):
            return None
    try:
        value = ast.literal_eval(text)
        # Python also accepts broken JSON, with another meaning: ["a" "b"] is a list of one string.
        if _without_style(repr(value)) != _without_style(text):
            return None
        written = json.dumps(value, ensure_ascii=False)
        return strict_json.decode(written), written
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def runs_on(text: str, schema: Schema | None) -> bool:
    """Whether more lines follow a whole value that cannot be a string, as when the tags after it are lost."""
    first, _, rest = text.strip().partition("\n")
    return bool(rest) and schema is not None and "string" not in schema.types and _literal(first) is not None


def _surely_string(start: str, types: Collection[str]) -> bool:
    """Whether a value that begins with `start` is a string, however it goes on."""
    if "string" not in types:
        return False
    if len(types) == 1:
        return True
    start = start[:_LONGER_THAN_WORDS]
    other = start.rstrip() in _WORDS or any(start[:1] in _INITIALS.get(name, "") for name in types)
    return len(start) == _LONGER_THAN_WORDS and not other


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def to_json(text: str, schema: Schema | None) -> str:
    """Where the schema allows both a string and what the text spells, the latter wins."""
    if schema is None or _surely_string(text, schema.types) or (literal := _literal(text.strip())) is None:
        return _quoted(text)
    value, written = literal
    if "string" not in schema.types:
        return written
    fits = type_of(value) in schema.types - {"string"} and schema.allows(written) is not False
    # As a number, the version 1.10 would become 1.1.
    if fits and isinstance(value, float) and repr(value) != written:
        fits = not schema.allows(_quoted(text))
    return written if fits else _quoted(text)


class Value:
    """Gathers a value without its padding, and gives `send` its JSON as early as that is certain.

    `is_json` says that a grammar holds the text to JSON.
    """

    def __init__(self, schema: Schema | None, padding: str, send: Sink, *, is_json: bool) -> None:
        self.padded = False
        self.last = ""  # This is the last character so far, padding included.
        self._schema = schema
        self._padding = padding
        self._send = send
        self._is_json = is_json
        self._is_string = False
        self._start = ""
        self._pieces: list[str] = []
        self._withheld = ""  # This text is padding if the value ends after it.

    def add(self, text: str) -> None:
        first, self.last = not self.last, text[-1]
        if first and self._padding and text.startswith(self._padding):
            self.padded, text = True, text.removeprefix(self._padding)
        text = self._withheld + text
        shown = text.removesuffix(self._padding)
        self._withheld = text[len(shown) :]
        self._pieces.append(shown)
        if self._is_json:
            self._send(shown)
        elif self._is_string:
            self._send(_quoted(shown)[1:-1])
        elif len(self._start) < _LONGER_THAN_WORDS:
            self._start += shown
            if self._schema is None or _surely_string(self._start, self._schema.types):
                self._is_string = True
                self._send(_quoted(self._start)[:-1])

    def starts_with(self, initials: tuple[str, ...]) -> bool:
        return next(filter(None, map(str.lstrip, self._pieces)), "").startswith(initials)

    def finish(self) -> str | None:
        """Returns the text, if the value is a string."""
        text = "".join(self._pieces)
        rest = "" if self._is_json else '"' if self._is_string else to_json(text, self._schema)
        self._send(rest)
        return text if rest.startswith('"') else None


class Markup(Enum):
    """What the format's own tags within a string are."""

    TEXT = "text"
    TEXT_UNLESS_A_KEY_IS_MISSING = "text, or a sign that an argument lost a tag"
    DAMAGE = "damage"


@cache
def _tag_pattern(tags: Tags) -> re.Pattern[str]:
    before_key, after_key, stem, after_value, begin, end = map(
        re.escape, (tags.before_key, tags.after_key, tags.stem, tags.after_value, *tags.parent)
    )
    return re.compile(
        rf"(?P<open>{before_key}(?P<key>[^<>\n]*+)(?:{after_key})?)|(?P<foreign>{stem}[\s>])"
        rf"|(?P<close>{after_value}|{after_value[:-1]}\b)|(?P<begin>{begin.rstrip('=')}[=\s>])|(?P<end>{end})"
        rf"|<[^\s<>=]{{0,32}}=(?P<misspelt>[^<>\n]*+)>"
    )


def judge_markup(text: str, tags: Tags, keys: Collection[str], *, padded: bool) -> Markup:
    """Tags that pair up are text, and so are those that a sentence mentions. A call that lost or gained a tag
    leaves one unpaired at the edge of a line. `keys` are the tool's own."""
    if not padded and _REST_OF_A_TAG.match(text):
        return Markup.DAMAGE
    *lines, last = text.split("\n")
    if _is_misspelt_end(last, text, tags) or (lines and last in ("<", "</")):
        return Markup.DAMAGE
    unclosed: list[re.Match[str]] = []
    strays: list[re.Match[str]] = []
    parents = 0
    for tag in _tag_pattern(tags).finditer(text):
        if tag["misspelt"] is not None:
            strays += [tag] if tag["misspelt"] in keys and not parents else []
        elif tag["begin"]:
            parents += 1
        elif tag["end"] and parents:
            parents -= 1
        elif tag["close"] and unclosed:
            unclosed.pop()
        elif tag["foreign"] or (tag["open"] and (parents or tag["key"] not in keys)):
            unclosed.append(tag)
        else:
            strays.append(tag)
    misspelt = any(_is_misspelt_end(line, text, tags) for line in set(lines))
    verdict = Markup.TEXT_UNLESS_A_KEY_IS_MISSING if misspelt else Markup.TEXT
    for tag in strays + [tag for tag in unclosed if tag["open"]]:
        mentioned = padded and _is_mentioned(text, tag)
        if mentioned and tag["key"] not in keys:
            continue
        if not (mentioned or (tag["close"] and _WORD_NEXT.match(text, tag.end()))):
            return Markup.DAMAGE
        verdict = Markup.TEXT_UNLESS_A_KEY_IS_MISSING
    return verdict


def _is_misspelt_end(line: str, text: str, tags: Tags) -> bool:
    """Whether a line of `text` is the tag that ends a value, misspelt or cut off."""
    end = tags.after_value
    if len(line) > 2 and line != end and end.startswith(line):
        return True
    if abs(len(line) - len(end)) > 2 or end in line or line.startswith((tags.stem, " ", "\t")):
        return False
    if len(set(end) - set(line.lower())) > 1:  # This spares most lines the slow test.
        return False
    return SequenceMatcher(None, line.lower(), end).ratio() > _ALIKE and f"<{line[2:-1]}" not in text


def _is_mentioned(text: str, tag: re.Match[str]) -> bool:
    start = tag.start()
    while start and text[start - 1] in " \t":
        start -= 1
    if start == 0 or text[start - 1] == "\n":
        # A piece of an XML file is indented, where the tag that ends the value is not.
        return start < tag.start() and not tag["open"] and not text.endswith((" ", "\t"))
    blank = _BLANK.match(text, tag.end())
    end = blank.end() if blank else tag.end()
    return start < tag.start() or text[end : end + 1] not in ("", "\n", "<")
