"""Structured output: compiles grammars, and caches them."""

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shunter._core import InvalidInput, Overloaded
from shunter.generation.grammar.matcher import Grammar, GrammarMatcher
from shunter.generation.grammar.trial import CPU_SECONDS, OutOfTime, TrialCompiler, Writer
from shunter.generation.grammar.vocabulary import GrammarVocabulary
from shunter.text.grammar.lark import SpecialTokens
from shunter.text.grammar.recipe import grammar_from_recipe
from shunter.text.tokenizer import Tokenizer

__all__ = ["GrammarCompiler", "GrammarKey", "GrammarMatcher", "NotCompiled", "Refusal"]

CACHE_BYTES = 256 << 20  # This limits the grammars that are kept for later requests.
REFUSAL_BYTES = 1 << 18  # A refusal counts as this much, which limits their number.


class GrammarKey(NamedTuple):
    salt: bytes  # A hit is quicker than a miss, so tenants who shared a grammar could guess each other's.
    recipe: bytes


class NotCompiled(Exception):
    """The cache lacks a grammar, and the caller did not want to wait for it."""

    def __init__(self, key: GrammarKey) -> None:
        super().__init__("the grammar is not compiled yet")
        self.key = key


@dataclass(frozen=True)
class Refusal:
    """It is cached like a grammar, since an agent sends the same tools on every turn."""

    cause: str
    held_bytes = most_bytes = REFUSAL_BYTES


class GrammarCompiler:
    """Any thread may call its methods."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._index = partial(GrammarVocabulary, tokenizer, vocab_size, end_tokens)
        self._special_tokens = SpecialTokens.of(tokenizer)
        self._can_end = bool(end_tokens)
        self._vocabulary: GrammarVocabulary | None = None
        self._indexing = threading.Lock()
        self._trials = TrialCompiler()
        self._budget_bytes: float = math.inf
        self._lock = threading.Lock()  # This guards the next two.
        self._alive = weakref.WeakValueDictionary[GrammarKey, Grammar | Refusal]()
        self._recent = OrderedDict[GrammarKey, Grammar | Refusal]()  # The least recently used is first.

    def limit_memory(self, budget_bytes: int) -> None:
        """From here on, a new grammar raises Overloaded while those that are in use or cached take more."""
        self._budget_bytes = budget_bytes

    def index_vocabulary(self) -> None:
        """The first grammar would do this, and hold the GIL for a few tenths of a second."""
        with self._indexing:
            if self._vocabulary is None and self._can_end:
                self._vocabulary = self._index()

    def matcher(self, key: GrammarKey, *, cached_only: bool = False) -> GrammarMatcher:
        """Raises InvalidInput for a grammar that cannot be enforced, and NotCompiled if `cached_only`."""
        if (entry := self._find(key)) is None:
            if cached_only:
                raise NotCompiled(key)
            entry = self.load(key)
        if isinstance(entry, Refusal):
            raise InvalidInput(entry.cause)
        return GrammarMatcher(entry)

    def load(self, key: GrammarKey, cpu_seconds: float = CPU_SECONDS) -> Grammar | Refusal:
        """Compiles a grammar into the cache, where it stays at least while the caller holds the result.
        Raises OutOfTime if more `cpu_seconds` might do."""
        with self._lock:
            if (entry := self._alive.get(key)) is not None:
                return entry
            held = sum(other.held_bytes for other in self._alive.values())
        if held > self._budget_bytes:
            raise Overloaded(f"the schemas of other requests fill their budget of {self._budget_bytes} bytes")
        try:
            entry = self._compile(partial(grammar_from_recipe, key.recipe, self._special_tokens), cpu_seconds)
        except InvalidInput as error:
            if isinstance(error, OutOfTime) and cpu_seconds < CPU_SECONDS:
                raise
            entry = Refusal(str(error))
        with self._lock:
            self._alive[key] = entry
            self._remember(key, entry)
        return entry

    def compile(self, source: str) -> GrammarMatcher:
        """Compiles a grammar in llguidance's own syntax, without the cache."""
        return GrammarMatcher(self._compile(partial(str, source), CPU_SECONDS))

    def _compile(self, write: Writer, cpu_seconds: float) -> Grammar:
        self.index_vocabulary()
        if self._vocabulary is None:
            raise InvalidInput("a schema needs an end token, but this checkpoint names none")
        return Grammar(self._trials.run(write, cpu_seconds), self._vocabulary)

    def _find(self, key: GrammarKey) -> Grammar | Refusal | None:
        with self._lock:
            if (entry := self._alive.get(key)) is not None:
                self._remember(key, entry)
            return entry

    def _remember(self, key: GrammarKey, entry: Grammar | Refusal) -> None:
        """Grammars grow as they are used, so every call weighs them again."""
        self._recent[key] = entry
        self._recent.move_to_end(key)
        room = min(CACHE_BYTES, self._budget_bytes / 2)  # Idle grammars must never fill the budget.
        for other, kept in reversed(list(self._recent.items())):
            if (size := kept.most_bytes + len(other.recipe)) <= room:
                room -= size
            else:
                del self._recent[other]
