"""A model's tokens, indexed for grammars."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from shunter.text.grammar.lark import SpecialTokens
from shunter.text.tokenizer import Tokenizer

# llguidance asks for a property's name again at each mask that leads to it.
CACHED_TEXTS = 4096
MAX_CACHED_CHARACTERS = 128


def allows(mask: bytes | bytearray, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class GrammarVocabulary:
    """Making one holds the GIL for about 2 us a token. llguidance's TokenizerWrapper reads `tokens`, the
    `*_token_id` attributes and the call."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self.end_tokens = end_tokens
        self.eos_token_id = min(end_tokens)
        self.special = {*SpecialTokens.of(tokenizer).ids, *end_tokens}
        self.special_token_ids = sorted(self.special)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        # A grammar may name special tokens that the tokenizer has and the model lacks.
        self.tokens += [b""] * (self.special_token_ids[-1] + 1 - size)
        self.of_byte = {piece[0]: token for token, piece in self._ordinary() if len(piece) == 1}
        self._cached_encode = lru_cache(CACHED_TEXTS)(self._encode)
        self.indexed = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(end_tokens))
        self.mask_bytes = 4 * math.ceil(size / 32)
        self.indexed_mask_bytes = 4 * math.ceil(self.indexed.vocab_size / 32)

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that a grammar forces. They must spell exactly that, as ordinary text."""
        return self._cached_encode(text) if len(text) <= MAX_CACHED_CHARACTERS else self._encode(text)

    def spell(self, text: bytes) -> list[int]:
        """One token for each byte."""
        return [self.of_byte[byte] for byte in text if byte in self.of_byte]

    @cached_property
    def item_endings(self) -> list[int]:
        """The tokens that can end an item of a JSON array."""
        return [token for token, piece in self._ordinary() if b"," in piece or b"]" in piece]

    @cached_property
    def without_spaces(self) -> dict[bytes, list[int]]:
        """The tokens by their bytes, with any spaces left out."""
        found = defaultdict(list)
        for token, piece in self._ordinary():
            found[piece.replace(b" ", b"")].append(token)
        return dict(found)

    def _ordinary(self) -> Iterable[tuple[int, bytes]]:
        pieces = enumerate(self.tokens[: self._size])
        return ((token, piece) for token, piece in pieces if piece and token not in self.special)

    def _encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, limit=4 * len(text), add_special_tokens=False)
        spelled = b"".join(map(self._tokenizer.token_bytes, tokens))
        exact = spelled == text.encode() and self.special.isdisjoint(tokens)
        return tokens if exact else self.spell(text.encode())
