"""Incremental detokenization: turns token ids into text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Iterable

from shunter.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Bytes that form none become U+FFFD."""

    __slots__ = ("_held", "_skipped", "_texts", "_tokenizer")

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, kept: Iterable[str] = ()
    ) -> None:
        """`kept` spells the special tokens that are never skipped."""
        self._tokenizer = tokenizer
        self._texts = tokenizer.token_texts
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if special := self._skipped.intersection(map(tokenizer.token_id, kept)):
            self._skipped = self._skipped - special
        self._held = b""

    def push(self, token: int) -> str:
        if not self._held and (text := self._texts.get(token)) is not None:
            return text
        if token in self._skipped:
            return ""
        data = self._held + self._tokenizer.token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        if not self._held and used == len(data) and token not in self._tokenizer.special_ids:
            self._texts[token] = text
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
