"""Structured output: llguidance computes a bitmask of the tokens that a grammar allows next."""

import math
import threading
from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shunter._core import InvalidInput
from shunter.generation.trial_compile import CPU_SECONDS, TrialCompiler
from shunter.text.grammar.lark import marker_tokens
from shunter.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
LIMITS = LLParserLimits(verbose_errors=False)  # Otherwise an error quotes the whole grammar.


def _raise_any_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InvalidInput(f"the schema cannot be enforced: {' '.join(matcher.get_error().split())}")


class GrammarMatcher:
    """One choice's position in a grammar. Only one thread at a time may use it."""

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int], mask_bytes: int) -> None:
        self._matcher = matcher
        self._mask_bytes = mask_bytes  # llguidance's masks have a bit to spare, which can take a word.
        self._end_tokens = end_tokens

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._end_tokens, self._mask_bytes)

    def bitmasks(self, tokens: Sequence[int] = (), drafts: Sequence[int] = ()) -> bytes:
        """Consumes the `tokens` since the last call. Returns the next bitmask, and one after each draft token
        that the grammar allows."""
        matcher = self._matcher
        matcher.consume_tokens(list(tokens))
        masks = [matcher.compute_bitmask()]
        for draft in drafts:
            if draft in self._end_tokens or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            matcher.consume_token(draft)
            masks.append(matcher.compute_bitmask())
        matcher.rollback(len(masks) - 1)
        _raise_any_error(matcher)
        return b"".join(mask[: self._mask_bytes] for mask in masks)


class GrammarCompiler:
    """Any thread may call `compile`."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        # Indexing the vocabulary takes a second, so it waits for the first grammar.
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._trials = TrialCompiler()

    def compile(self, grammar: str) -> GrammarMatcher:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidInput(
                f"the schemas come to {len(grammar)} characters, but the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        if not self._end_tokens:
            raise InvalidInput("a schema needs an end token, but this checkpoint names none")
        if not self._trials.survives(grammar):
            raise InvalidInput(f"the schema is too deep, or takes over {CPU_SECONDS} s to compile")
        with self._lock:
            if self._indexed is None:
                vocabulary = _Vocabulary(self._tokenizer, self._vocab_size, self._end_tokens)
                self._indexed = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(self._end_tokens))
        matcher = LLMatcher(self._indexed, grammar, log_level=0, limits=LIMITS)
        _raise_any_error(matcher)
        return GrammarMatcher(matcher, self._end_tokens, 4 * math.ceil(self._vocab_size / 32))


class _Vocabulary:
    """The view of a tokenizer that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(end_tokens)
        self._special = {*tokenizer.special_ids, *marker_tokens(tokenizer).values(), *end_tokens}
        self.special_token_ids = sorted(self._special)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        # A grammar may name special tokens that the tokenizer has and the model lacks.
        self.tokens += [b""] * (self.special_token_ids[-1] + 1 - size)
        self._of_byte = {
            piece[0]: token
            for token, piece in enumerate(self.tokens)
            if len(piece) == 1 and token not in self._special
        }

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that a grammar forces. They must spell exactly that, as ordinary text."""
        tokens = self._tokenizer.encode(text, limit=len(text), add_special_tokens=False)
        spelled = b"".join(map(self._tokenizer.token_bytes, tokens))
        if spelled == text.encode() and self._special.isdisjoint(tokens):
            return tokens
        return [self._of_byte[byte] for byte in text.encode() if byte in self._of_byte]
