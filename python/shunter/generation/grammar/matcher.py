"""A compiled grammar, and the positions of the choices that follow it.

llguidance's copies of a matcher share one lexer. It adds a state for each new situation, never forgets one,
and at its limit fails for all of them. So a grammar starts with a low limit, which bounds its memory. On a
failure it is compiled again with a higher one, and each choice that needs to replays its tokens there.
"""

import ctypes
import threading
import time
from array import array
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from llguidance import LLExecutor, LLMatcher, LLParserLimits

from shunter._core import InvalidInput
from shunter.generation.grammar.trial import unenforceable
from shunter.generation.grammar.unique_items import UniqueItems
from shunter.generation.grammar.vocabulary import GrammarVocabulary, allows
from shunter.text.json_schema.rewrite import without_probes

LEXER_STATES = (2048, 16_384, 65_536, 250_000)  # The last is llguidance's default.
# llguidance reports no sizes. These estimates are a little above what its heap grew by for large schemas.
STATE_BYTES = 1024
BYTES_PER_CHARACTER = 160
BYTES_PER_CPU_SECOND = 20 << 20
REPLAY_TOKENS = 256  # Consuming tokens holds the GIL, so a long replay goes in steps of this many.

_this_thread = threading.local()


class MaskJob(NamedTuple):
    matcher: "GrammarMatcher"
    tokens: Sequence[int]  # The choice's tokens since its last job.
    drafts: Sequence[int]


class Grammar:
    """Any thread may use it, but masks are computed by one at a time."""

    def __init__(self, source: str, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self.mask_seconds = 0.0  # What recent masks have cost. Whoever schedules them keeps it up to date.
        self._source = source
        self._level = 0  # This indexes LEXER_STATES.
        # A thread that waited for llguidance's own lock would hold the GIL meanwhile.
        self._lock = threading.Lock()
        began = time.thread_time()
        self._compile()
        seconds = time.thread_time() - began
        self.compiled_bytes = int(BYTES_PER_CHARACTER * len(source) + BYTES_PER_CPU_SECOND * seconds)
        (first,) = self.bitmasks([MaskJob(GrammarMatcher(self), (), ())])
        if isinstance(first, InvalidInput):
            raise first
        self.first_mask = first

    @property
    def held_bytes(self) -> int:
        """The memory that it is known to need. A lexer with a higher limit has outgrown the one below."""
        return self.compiled_bytes + (STATE_BYTES * LEXER_STATES[self._level - 1] if self._level else 0)

    @property
    def most_bytes(self) -> int:
        """The memory that it can grow to before it is compiled again."""
        return self.compiled_bytes + STATE_BYTES * LEXER_STATES[self._level]

    def bitmasks(self, jobs: Sequence[MaskJob]) -> list[bytes | InvalidInput]:
        """For each job, gives the next bitmask and one after each draft that the grammar allows."""
        with self._lock:
            for job in jobs:
                job.matcher.history.extend(job.tokens)
            found = self._attempt(jobs)
            return [
                self._retry(job) if masks is None else masks for job, masks in zip(jobs, found, strict=True)
            ]

    def _compile(self) -> None:
        # Unless verbose_errors is off, an error quotes the whole grammar.
        limits = LLParserLimits(max_lexer_states=LEXER_STATES[self._level], verbose_errors=False)
        indexed, plain = self.vocabulary.indexed, without_probes(self._source)
        self._start = LLMatcher(indexed, plain, log_level=0, limits=limits)
        self._probed_start = (
            None if plain == self._source else LLMatcher(indexed, self._source, log_level=0, limits=limits)
        )

    def _retry(self, job: MaskJob) -> bytes | InvalidInput:
        """A job is at fault only if it also fails alone, on a new lexer of the largest size."""
        at_fault = False
        while True:
            assert job.matcher.cursor is not None
            cursor, job.matcher.cursor = job.matcher.cursor, None
            if cursor.origin is self._start:
                self._level = min(self._level + 1, len(LEXER_STATES) - 1)
                self._compile()
                if at_fault:
                    return unenforceable(cursor.error())
                at_fault = self._level == len(LEXER_STATES) - 1
            if (masks := self._attempt([job])[0]) is not None:
                return masks

    def _attempt(self, jobs: Sequence[MaskJob]) -> list[bytes | InvalidInput | None]:
        """Gives None for a job on which llguidance failed."""
        results: list[bytes | InvalidInput | None] = [None] * len(jobs)
        ready = []  # Each has a job's index, its cursor, its first row in the table, and its drafts.
        rows = 0
        for index, (matcher, _, drafts) in enumerate(jobs):
            if matcher.cursor is None:
                matcher.cursor = _Cursor(self._start, self._probed_start, self.vocabulary)
            try:
                matcher.cursor.catch_up(matcher.history)
            except InvalidInput as error:
                results[index] = error
                continue
            usable = matcher.cursor.usable_drafts(drafts) if drafts else []
            ready.append((index, matcher.cursor, rows, usable))
            rows += 1 + len(usable)
        table = self._fill([(cursor.matcher, row, drafts) for _, cursor, row, drafts in ready], rows)
        for index, cursor, row, drafts in ready:
            try:
                masks = cursor.read_masks(table, row, drafts)
                results[index] = None if cursor.error() else masks
            except InvalidInput as error:
                results[index] = None if cursor.error() else error
        return results

    def _fill(self, entries: list[tuple[LLMatcher, int, list[int]]], rows: int) -> memoryview:
        """Computes a table of masks. It gives up the GIL once for all of them, since getting it back from a
        busy event loop takes far longer than a mask does."""
        width = self.vocabulary.indexed_mask_bytes
        table = bytearray(max(rows, 1) * width)
        address = ctypes.addressof(ctypes.c_char.from_buffer(table))
        if not hasattr(_this_thread, "executor"):
            _this_thread.executor = LLExecutor(1)  # In a shared pool, one grammar would wait for another.
        executor: LLExecutor = _this_thread.executor
        if plain := [(matcher, row) for matcher, row, drafts in entries if not drafts]:
            executor.unsafe_compute_mask_ptr(plain, address, width, rows)
        if drafted := [entry for entry in entries if entry[2]]:
            executor.unsafe_compute_mask_ptr_with_draft_token(drafted, address, width, rows)
        return memoryview(table)


class _Cursor:
    """A choice's place on one of a grammar's lexers."""

    def __init__(self, origin: LLMatcher, probed: LLMatcher | None, vocabulary: GrammarVocabulary) -> None:
        self.origin = origin
        self.matcher = origin.deep_copy()
        self._sets = None if probed is None else UniqueItems(probed.deep_copy(), vocabulary)
        self._vocabulary = vocabulary
        self._consumed = 0

    def catch_up(self, history: "array[int]") -> None:
        while tokens := history[self._consumed : self._consumed + REPLAY_TOKENS].tolist():
            self._consumed += len(tokens)
            self.matcher.consume_tokens(tokens)
            if self._sets is not None:
                self._sets.consume(tokens)

    def usable_drafts(self, drafts: Sequence[int]) -> list[int]:
        usable = list(takewhile(lambda draft: draft not in self._vocabulary.end_tokens, drafts))
        return usable if self._sets is None else self._sets.safe_drafts(usable)

    def read_masks(self, table: memoryview, row: int, drafts: list[int]) -> bytes:
        width, size = self._vocabulary.indexed_mask_bytes, self._vocabulary.mask_bytes
        masks = [bytes(table[row * width : row * width + size])]
        if self._sets is not None:
            masks[0] = self._sets.restrict(masks[0], self.matcher)
        for place, draft in enumerate(drafts, row + 1):
            if not allows(masks[-1], draft):
                break
            masks.append(bytes(table[place * width : place * width + size]))
        return b"".join(masks)

    def error(self) -> str:
        return self.matcher.get_error() or ("" if self._sets is None else self._sets.probed.get_error())


class GrammarMatcher:
    """One choice's position in a grammar. It holds nothing of llguidance's until the choice has a token.
    Only one thread at a time may use it."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.history = array("i")
        self.cursor: _Cursor | None = None

    def copy(self) -> "GrammarMatcher":
        other = GrammarMatcher(self.grammar)
        other.history.extend(self.history)
        return other

    def bitmasks(self, tokens: Sequence[int] = (), drafts: Sequence[int] = ()) -> bytes:
        """Consumes the `tokens` since the last call. Returns the next bitmask, and one after each draft token
        that the grammar allows."""
        if not (tokens or drafts or self.history):
            return self.grammar.first_mask
        (masks,) = self.grammar.bitmasks([MaskJob(self, tokens, drafts)])
        if isinstance(masks, InvalidInput):
            raise masks
        return masks
