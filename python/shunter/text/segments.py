"""Cuts a text into segments whose tokens, joined, are the whole text's, and caches their tokens.

An agent sends its history again on every turn. A cut depends only on the text near it and before it, so the
history falls into the same segments, and only the new ones are tokenized.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterator
from itertools import islice

from shunter.text.vocabularies import Vocabulary

SHORTEST = 1024  # In characters. A shorter segment would cost more in calls than it saves.
WINDOW = 32_768  # A segment with no special token in this many characters is cut between two words.
CONTEXT = 256  # A cut between words is tried on this many characters from each side.
CANDIDATES = 8  # Of the places that start like a special token, this many in a window are checked.
ENTRY_BYTES = 300  # What a cache's entry takes beyond its text and its tokens.
BYTES_PER_TOKEN = 10  # This is typical of an entry: the token's id, its text and its share of the above.
LEAST_CACHE_BYTES = 32 << 20
MOST_CACHE_BYTES = 1 << 30
MOST_SERVER_BYTES = 4 << 30  # For the caches of all of a server's front processes.

# One space or newline between other characters.
_AT_BLANK = r"[ \n](?<=\S.)(?=\w)"
# A Chinese comma or full stop after a letter. In a run of marks, the tokens depend on where the run began.
_AT_MARK = r"[\uff0c\u3002](?<=[^\W_].)(?=\w)"


class Segmenter:
    """`special` has the spellings that a chat template writes between messages."""

    def __init__(self, vocabulary: Vocabulary, special: Collection[str]) -> None:
        self._vocabulary = vocabulary
        initials = {spelling[0] for spelling in special}
        tails = {
            entry.content[place:]
            for entry in vocabulary.added.values()
            for place in range(1, len(entry.content))
            if entry.content[place] in initials
        }
        # A spelling that can start inside another added token may not be a token where it stands.
        self._special = tuple(
            spelling
            for spelling in special
            if vocabulary.splits_at_added
            and not any(tail.startswith(spelling) or spelling.startswith(tail) for tail in tails)
        )
        starts = sorted({re.escape(spelling[:2]) for spelling in self._special})
        self._special_start = re.compile("|".join(starts)) if starts else None
        breaks = _AT_BLANK if vocabulary.cuts_long_runs else f"{_AT_BLANK}|{_AT_MARK}"
        self._word_break = re.compile(breaks, re.DOTALL)

    def split(self, text: str) -> Iterator[str]:
        start, searched = 0, SHORTEST
        while searched < len(text):
            cut = self._at_special_token(text, searched) or self._between_words(text, searched + WINDOW)
            if cut is None:
                searched += WINDOW
            else:
                yield text[start:cut]
                start, searched = cut, cut + SHORTEST
        yield text[start:]

    def _at_special_token(self, text: str, start: int) -> int | None:
        if self._special_start is None:
            return None
        candidates = islice(self._special_start.finditer(text, start, start + WINDOW), CANDIDATES)
        return next((it.start() for it in candidates if text.startswith(self._special, it.start())), None)

    def _between_words(self, text: str, start: int) -> int | None:
        if not self._vocabulary.splits_words:
            return None
        if (found := self._word_break.search(text, start, start + WINDOW)) is None:
            return None
        cut = found.end() if found[0] == "\n" else found.start()
        before, after, encode = text[cut - CONTEXT : cut], text[cut : cut + CONTEXT], self._vocabulary.encode
        return cut if encode(before) + encode(after) == encode(before + after) else None


class SegmentCache:
    """Any thread may use it. Entries are apart by salt, since a quick answer shows that a text is known."""

    def __init__(self) -> None:
        self.max_bytes = LEAST_CACHE_BYTES
        self.bytes = 0
        self._tokens = OrderedDict[tuple[bytes, str], "array[int]"]()  # The least recently used is first.
        self._lock = threading.Lock()

    def fit(self, tokens: int) -> None:
        """Makes room for the text of this many tokens, within limits."""
        self.max_bytes = min(max(BYTES_PER_TOKEN * tokens, LEAST_CACHE_BYTES), MOST_CACHE_BYTES)

    def share(self, process_count: int) -> None:
        self.max_bytes = min(self.max_bytes, MOST_SERVER_BYTES // process_count)

    def get(self, salt: bytes, segment: str) -> "array[int] | None":
        with self._lock:
            if (tokens := self._tokens.get((salt, segment))) is not None:
                self._tokens.move_to_end((salt, segment))
            return tokens

    def put(self, salt: bytes, segment: str, tokens: list[int]) -> None:
        compact = array("i", tokens)
        with self._lock:
            if self._tokens.setdefault((salt, segment), compact) is compact:
                self.bytes += _size(segment, compact)
            while self.bytes > self.max_bytes:
                (_, oldest), its_tokens = self._tokens.popitem(last=False)
                self.bytes -= _size(oldest, its_tokens)


def _size(segment: str, tokens: "array[int]") -> int:
    # The tokenizer leaves a UTF-8 copy inside any string that is not ASCII.
    text_bytes = len(segment) if segment.isascii() else 2 * sys.getsizeof(segment)
    return ENTRY_BYTES + text_bytes + tokens.itemsize * len(tokens)
