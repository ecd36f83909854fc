"""Enforces `uniqueItems`, which no context-free grammar can, by taking tokens out of the grammar's masks.

A second matcher follows the output under a grammar in which each set may start with SET_PROBE. Trying that
value after a `[` tells whether a set has opened, wherever the JSON is and whatever leads to it.
"""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llguidance import LLMatcher

from shunter._core import InvalidInput
from shunter.generation.grammar.vocabulary import GrammarVocabulary, allows
from shunter.text.json_schema.rewrite import ANY_PROBE, SET_PROBE

QUOTE, BACKSLASH, SPACE, COMMA, OPEN, CLOSE = b'"\\ ,[]'
LONGEST_TOKEN = 128


class _Set(NamedTuple):
    depth: int
    start: int  # Where its unfinished item starts in the position's text.
    texts: tuple[bytes, ...] = ()  # Its finished items.
    values: tuple[object, ...] = ()


class _Position(NamedTuple):
    """A place in the JSON. Nothing is tracked outside sets."""

    sets: tuple[_Set, ...] = ()  # The open ones, from the outermost.
    text: bytes = b""  # All since the outermost opened, without the spaces between values.
    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def after(self, piece: bytes) -> "_Position | None":
        """Returns None if `piece` completes a duplicate."""
        sets, text, depth, quoted, escaped = self
        for byte in piece:
            if not sets:
                break
            if quoted:
                quoted, escaped = escaped or byte != QUOTE, not escaped and byte == BACKSLASH
            elif byte == SPACE:
                continue
            elif byte in (COMMA, CLOSE) and depth == (last := sets[-1]).depth:
                item = text[last.start :]
                if (value := _parse(item)) in last.values:
                    return None
                if byte == COMMA:
                    sets = (
                        *sets[:-1],
                        _Set(depth, len(text) + 1, (*last.texts, item), (*last.values, value)),
                    )
                else:
                    sets, depth = sets[:-1], depth - 1
            else:
                quoted, depth = byte == QUOTE, depth + (byte in b"[{") - (byte in b"]}")
            text += bytes([byte])
        return _Position(sets, text, depth, quoted, escaped) if sets else _Position()

    def repeats(self) -> Iterator[bytes]:
        """For each earlier item that the unfinished one has matched so far, gives the rest of it."""
        for one in self.sets:
            begun = self.text[one.start :]
            yield from (text[len(begun) :] for text in one.texts if text.startswith(begun))

    def may_repeat(self) -> bool:
        return next(self.repeats(), None) is not None


def _parse(item: bytes) -> object:
    try:
        return json.loads(item)
    except (ValueError, RecursionError):
        return item


class UniqueItems:
    """Follows one output. `probed` is at the start of the grammar that has the probes."""

    def __init__(self, probed: LLMatcher, vocabulary: GrammarVocabulary) -> None:
        self.probed = probed
        self._vocabulary = vocabulary
        self._position = _Position()

    def consume(self, tokens: Iterable[int]) -> None:
        vocabulary = self._vocabulary
        for token in tokens:
            piece = b"" if token in vocabulary.special else vocabulary.tokens[token]
            if OPEN not in piece:
                self._advance([token], piece)
                continue
            for byte in piece:
                self._advance(vocabulary.spell(bytes([byte])), bytes([byte]))
                if byte == OPEN and self._takes(SET_PROBE) and not self._takes(ANY_PROBE):
                    now = self._position
                    self._position = now._replace(sets=(*now.sets, _Set(now.depth, len(now.text))))

    def safe_drafts(self, drafts: list[int]) -> list[int]:
        """The first drafts, as far as none can be inside a set."""
        if self._position.sets:
            return []
        opening = (place for place, draft in enumerate(drafts) if OPEN in self._vocabulary.tokens[draft])
        return drafts[: next(opening, None)]

    def restrict(self, mask: bytes, matcher: LLMatcher) -> bytes:
        """Removes the tokens that make a duplicate, and those after which `matcher` allows nothing else."""
        position, vocabulary = self._position, self._vocabulary
        if not position.sets:
            return mask
        suspects = {
            token
            for token in vocabulary.item_endings
            if not position.quoted or QUOTE in vocabulary.tokens[token]
        }
        for rest in position.repeats():
            rest = rest[:LONGEST_TOKEN].replace(b" ", b"")
            for length in range(len(rest) + 1):
                suspects.update(vocabulary.without_spaces.get(rest[:length], ()))
        restricted = bytearray(mask)
        # Hundreds of tokens end a string and start the next item, and all have the same future.
        verdicts: dict[tuple[int, int, bytes], bool] = {}
        for token in sorted(suspects):
            if not allows(mask, token):
                continue
            piece = vocabulary.tokens[token]
            if (then := position.after(piece)) is not None:
                if not then.may_repeat():
                    continue
                last = then.sets[-1]
                future = (len(then.sets), len(last.texts), then.text[last.start :])
                if future not in verdicts:
                    verdicts[future] = self._can_differ(matcher, then, piece)
                if verdicts[future]:
                    continue
            restricted[token >> 3] &= ~(1 << (token & 7))
        if restricted.count(0) == len(restricted):
            raise InvalidInput("the schema cannot be enforced: uniqueItems leaves no value for the next item")
        return bytes(restricted)

    def _can_differ(self, matcher: LLMatcher, position: _Position, piece: bytes) -> bool:
        """Searches the texts that the grammar allows after `piece` for one that leaves every earlier item."""
        pending = [(position, piece)]
        while pending:
            position, path = pending.pop()
            tokens = self._vocabulary.spell(path)
            matcher.consume_tokens(tokens)
            mask = matcher.compute_bitmask()
            matcher.rollback(len(tokens))
            if matcher.is_error():
                return True  # The caller sees the error, and starts again.
            for byte, token in self._vocabulary.of_byte.items():
                if allows(mask, token) and (then := position.after(bytes([byte]))) is not None:
                    if not then.may_repeat():
                        return True
                    pending.append((then, path + bytes([byte])))
        return False

    def _advance(self, tokens: list[int], piece: bytes) -> None:
        self.probed.consume_tokens(tokens)
        if (position := self._position.after(piece)) is None:
            raise InvalidInput(
                "the schema cannot be enforced: one token opened a set and broke its uniqueItems"
            )
        self._position = position

    def _takes(self, probe: str) -> bool:
        return self.probed.validate_tokens(self._vocabulary.spell(probe.encode())) == len(probe)
