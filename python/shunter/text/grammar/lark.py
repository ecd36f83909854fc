"""Writes a grammar in llguidance's dialect of Lark. Whatever a client sent enters it as JSON."""

import json
import re
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from shunter._core import InvalidInput
from shunter.text.chat.output_parser import END_THINK, THINK
from shunter.text.json_schema.rewrite import enforceable, without_probes
from shunter.text.json_schema.string_rules import ANY
from shunter.text.messages import JsonObject
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.formats import CALL_FORMATS, DSML

MARKERS = {THINK, END_THINK, *(marker for calls in CALL_FORMATS.values() for marker in calls.markers)}
# With free whitespace, a model that wants to say something else pads its answer until max_tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# Under a negation, llguidance sees at once that nothing can follow this. After ANY it would search for
# invalid UTF-8, through every length that the string may still have.
ANY_BYTES = '(~("a" & "b"))'
_SOME_TEXT = "/(?s:.+)/"


class SpecialTokens(NamedTuple):
    """All that a grammar needs to know of a tokenizer."""

    # These are the markers that are single tokens. Grammars name them by id, since a model has never seen one
    # in pieces.
    markers: dict[str, int]
    ids: frozenset[int]  # llguidance must take these as special, so that no text matches them.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "SpecialTokens":
        markers = {marker: token for marker in MARKERS if (token := tokenizer.token_id(marker)) is not None}
        return cls(markers, tokenizer.special_ids.union(markers.values()))


class FreeText(NamedTuple):
    # This matches all but the text's last run of ordinary tokens, for `Lark.ending_with` to follow.
    start: str
    whole: str


class Lark:
    """Each method returns an expression. Expressions are joined with spaces."""

    def __init__(self, special_tokens: SpecialTokens) -> None:
        self._markers, self._special = special_tokens
        self._rules: list[str] = []
        self._embedded: list[dict[str, str]] = []

    def source(self, start: str, *, any_tokens: bool = False) -> str:
        """Where one text must follow, llguidance allows only the tokenizer's cut of it. `any_tokens` allows
        the model's own. Sets need that too, since the one token that was left could make a duplicate."""
        text = "\n".join([f"start: {start}", *self._rules, ""])
        if any_tokens or without_probes(text) != text:
            text = '%llguidance {"no_forcing": true}\n' + text
        return json.dumps({"grammars": [{"lark_grammar": text}, *self._embedded]}) if self._embedded else text

    def embedded(self, grammar: str) -> str:
        """Matches the start rule of a client's Lark, whose names stay apart from these."""
        name = f"embedded_{len(self._embedded)}"
        self._embedded.append({"name": name, "lark_grammar": grammar})
        return self.rule(f"@{name}")

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def marker(self, spelling: str) -> str:
        if (token := self._markers.get(spelling)) is not None:
            return f"<[{token}]>"
        return self.spelled(spelling, [DSML]) if self._token_in(spelling) else self.text(spelling)

    def split_at_token(self, text: str, markers: Collection[str]) -> tuple[str, str]:
        """Cuts `text` before the first of `markers` that is a single token, or else at its end."""
        places = [text.index(marker) for marker in markers if marker in self._markers and marker in text]
        place = min(places, default=len(text))
        return text[:place], text[place:]

    def spelled(self, text: str, markers: Collection[str]) -> str:
        """Matches `text`, in which `markers` are single tokens if the vocabulary has them."""
        pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text)
        return " ".join(
            self.marker(piece) if piece in markers else self.text(piece) for piece in pieces if piece
        )

    def json(self, schema: JsonObject) -> str:
        try:
            styled = enforceable(schema) | {"x-guidance": JSON_STYLE}
            return self.rule(f"%json {json.dumps(styled, ensure_ascii=False)}")
        except RecursionError as error:
            raise InvalidInput("the schema is nested too deeply") from error

    def through(self, ending: str) -> str:
        """Matches any text up to and including the first `ending`."""
        if ending not in self._markers:
            return self.rule(f"{ANY} {self.text(ending)}", "[lazy]")
        text = self.terminal(f"{_SOME_TEXT} & ~({ANY} {self.text(ending)} {ANY})")
        return f"{text}? {self.marker(ending)}"

    def free_text(self, stops: Collection[str]) -> FreeText:
        """Matches any text and any special tokens, except for the markers in `stops`."""
        tokens = sorted(self._special.difference(self._markers.get(self._token_in(stop)) for stop in stops))
        runs = [
            [token for _, token in run] for _, run in groupby(enumerate(tokens), lambda it: it[1] - it[0])
        ]
        ranges = ",".join(f"{run[0]}-{run[-1]}" for run in runs)
        start = self.rule(f"({_SOME_TEXT}? <[{ranges}]>)*") if runs else ""
        return FreeText(start, f"{start} {_SOME_TEXT}?")

    def ending_with(self, marker: str) -> str:
        """Matches ordinary tokens and then `marker`, which the model may write as its token or in pieces."""
        lead, rest = self.split_at_token(marker, [self._token_in(marker)])
        before = self.terminal(f"{ANY} {self.text(lead)}") if lead and rest else f"{_SOME_TEXT}?"
        return self._either_way(ANY, marker, rest and f"{before} {self.marker(rest)}")

    def after_newlines(self, marker: str) -> str:
        return self._either_way(r"/\n*/", marker, self._token_in(marker) and rf"/\n+/? {self.marker(marker)}")

    def _either_way(self, before_pieces: str, marker: str, as_token: str) -> str:
        in_pieces = self.rule(f"{before_pieces} {self.text(marker)}", "[lazy]")
        return f"({in_pieces} | {as_token})" if as_token else in_pieces

    def _token_in(self, marker: str) -> str:
        """The single token that `marker` is, or that DeepSeek's tags hold. It is empty if there is none."""
        return next((it for it in (marker, DSML) if it in self._markers and it in marker), "")

    def terminal(self, body: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def one_of(self, *options: str) -> str:
        return self.rule(" | ".join(options))

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
