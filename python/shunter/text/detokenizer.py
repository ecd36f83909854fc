"""Incremental detokenization: turns token ids into text, one token at a time."""

import codecs
from collections.abc import Iterable

from shunter.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of an unfinished character. Bytes that form none become U+FFFD."""

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, kept: Iterable[str] = ()
    ) -> None:
        """`kept` spells the special tokens that are never skipped."""
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept:
            self._skipped = self._skipped.difference(map(tokenizer.token_id, kept))
        self._decoder = Utf8Decoder(errors="replace")

    def push(self, token: int) -> str:
        return "" if token in self._skipped else self._decoder.decode(self._token_bytes(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
