"""Text to token ids, and a token id to its bytes."""

import hashlib
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shunter._core import InvalidInput
from shunter.text.cancellation import stop_if_abandoned
from shunter.text.context_overflow import ContextOverflow
from shunter.text.segments import SHORTEST, SegmentCache, Segmenter
from shunter.text.vocabularies import JsonVocabulary, TiktokenVocabulary, Vocabulary

# The files are listed in order of preference.
VOCABULARIES: dict[str, Callable[[Path], Vocabulary]] = {
    "tokenizer.json": JsonVocabulary,
    "tiktoken.model": TiktokenVocabulary,
}
# A long text is counted a slice at a time, so that refusing it costs no more than accepting one that fits.
SLICE_CHARACTERS = 32_768
# The library takes over 100 bytes for each byte that it tokenizes in one call.
MAX_SEGMENT_BYTES = 8 << 20
# A cut between slices is taken to add this many tokens at worst. It splits one word or one added token.
TOKENS_PER_CUT = 64
# DeepSeek does not flag its turn markers or its DSML token as special. Tags such as </think> must stay whole
# for templates.
MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>|\uff5c.+\uff5c")
# CUT splits the spelling of a special token in two. It is a lone surrogate, so no valid text holds it.
CUT = "\udfff"


@dataclass(frozen=True)
class GuardedText:
    """Text with parts that went through `Tokenizer.guard`."""

    marked: str

    def __str__(self) -> str:
        return self.marked.replace(CUT, "")


def _require_unicode(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"the prompt is not valid Unicode at character {error.start}") from error


class Tokenizer:
    """A checkpoint's tokenizer.json or tiktoken.model. Any thread may call it."""

    def __init__(self, path: Path) -> None:
        self._vocabulary = VOCABULARIES[path.name](path)
        added = self._vocabulary.added
        self.digest = hashlib.sha256(path.read_bytes() + repr(sorted(added.items())).encode()).hexdigest()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        # Detokenizers cache here the text of each token that is whole characters and not special.
        self.token_texts: dict[int, str] = {}
        guarded = [
            entry.content for entry in added.values() if entry.special or MARKER.fullmatch(entry.content)
        ]
        # DeepSeek has hundreds of spellings, but they start in only a few ways.
        self._guarded: dict[str, list[str]] = {}
        for spelling in guarded:
            self._guarded.setdefault(spelling[:2], []).append(spelling)
        self._segmenter = Segmenter(self._vocabulary, guarded)
        self.cache = SegmentCache()

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        return next((cls(folder / name) for name in VOCABULARIES if (folder / name).exists()), None)

    def guard(self, text: str) -> str:
        """Marks `text` so that, within a `GuardedText`, none of it becomes a special token or a marker."""
        _require_unicode(text)
        for start, spellings in self._guarded.items():
            if start[0] in text and start in text:  # A search for one character is many times quicker.
                for spelling in spellings:
                    text = text.replace(spelling, spelling[0] + CUT + spelling[1:])
        return text

    def encode(
        self,
        prompt: str | GuardedText,
        *,
        limit: int,
        add_special_tokens: bool = True,
        limit_name: str | None = None,
    ) -> list[int]:
        return self.encode_compact(
            prompt, limit=limit, add_special_tokens=add_special_tokens, limit_name=limit_name
        ).tolist()

    def encode_compact(
        self,
        prompt: str | GuardedText,
        *,
        limit: int,
        add_special_tokens: bool = True,
        limit_name: str | None = None,
        cache_salt: bytes | None = None,
    ) -> "array[int]":
        """Gives up early on a prompt that is far past `limit` tokens, which is the context's length unless
        it has another name. With a `cache_salt`, it uses the cache."""
        text = str(prompt)
        _require_unicode(text)
        # A prompt that is a little too long is counted to its end, so that the error can say by how much.
        is_long = len(text) > max(4 * limit, SLICE_CHARACTERS)
        most = limit if is_long else limit + limit // 4 + SLICE_CHARACTERS
        before, after = self._vocabulary.around if add_special_tokens else ([], [])
        ids = array("i", before)
        for piece in prompt.marked.split(CUT) if isinstance(prompt, GuardedText) else [text]:
            for segment in self._segmenter.split(piece):
                stop_if_abandoned()
                if (at_least := self._count_if_long(segment, len(ids), most)) > most:
                    if limit_name is None:
                        raise ContextOverflow(limit, at_least, at_least=True)
                    raise InvalidInput(
                        f"the prompt has at least {at_least} tokens, but {limit_name} is {limit}"
                    )
                ids.extend(self._encode_segment(segment, cache_salt))
        ids.extend(after)
        return ids

    def token_id(self, text: str) -> int | None:
        return self._vocabulary.token_id(text)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that `token` adds to a text. They are empty for the ids that pad a model's vocabulary."""
        return self._vocabulary.token_bytes(token)

    def _encode_segment(self, segment: str, salt: bytes | None) -> Sequence[int]:
        if salt is None or len(segment) < SHORTEST:
            return self._vocabulary.encode(segment)
        if (known := self.cache.get(salt, segment)) is not None:
            return known
        ids = self._vocabulary.encode(segment)
        self.cache.put(salt, segment, ids)
        return ids

    def _count_if_long(self, segment: str, count: int, most: int) -> int:
        """Adds to `count` a lower bound on the tokens of a segment that had no words to cut at, until that
        passes `most`."""
        if len(segment) <= 4 * SLICE_CHARACTERS:
            return count
        if (size := len(segment.encode())) <= min(most - count, MAX_SEGMENT_BYTES):
            return count
        for start in range(0, len(segment), SLICE_CHARACTERS):
            if count > most:
                return count
            stop_if_abandoned()
            count += len(self._vocabulary.encode(segment[start : start + SLICE_CHARACTERS])) - TOKENS_PER_CUT
        if count <= most and size > MAX_SEGMENT_BYTES:
            raise InvalidInput(
                f"the prompt has {size} bytes with no break in them, but the limit is {MAX_SEGMENT_BYTES}"
            )
        return count
