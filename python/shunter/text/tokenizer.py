"""Text to token ids, and a token id to its bytes."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shunter._core import InvalidInput
from shunter.text.context_overflow import ContextOverflow
from shunter.text.vocabularies import JsonVocabulary, TiktokenVocabulary, Vocabulary

# The files are listed in order of preference.
VOCABULARIES: dict[str, Callable[[Path], Vocabulary]] = {
    "tokenizer.json": JsonVocabulary,
    "tiktoken.model": TiktokenVocabulary,
}
# A long text is counted a slice at a time, so that refusing it costs no more than accepting one that fits.
SLICE_CHARACTERS = 32_768
# A cut between slices is taken to add this many tokens at worst. It splits one word or one added token.
TOKENS_PER_CUT = 64
# DeepSeek does not flag its turn markers as special. Tags such as </think> must stay whole for templates.
MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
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
        self._guarded = [
            entry.content for entry in added.values() if entry.special or MARKER.fullmatch(entry.content)
        ]
        self._initials = {spelling[0] for spelling in self._guarded}

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        return next((cls(folder / name) for name in VOCABULARIES if (folder / name).exists()), None)

    def guard(self, text: str) -> str:
        """Marks `text` so that, within a `GuardedText`, none of it becomes a special token or a marker."""
        _require_unicode(text)
        if not any(initial in text for initial in self._initials):
            return text
        for spelling in self._guarded:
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
        """Gives up early on a prompt that is far past `limit` tokens, which is the context's length unless
        it has another name."""
        text = str(prompt)
        _require_unicode(text)
        if len(text) > max(4 * limit, SLICE_CHARACTERS):
            self._refuse_if_past(limit, limit_name, text)
        first, *rest = prompt.marked.split(CUT) if isinstance(prompt, GuardedText) else [text]
        ids = self._vocabulary.encode(first, add_special_tokens)
        for piece in rest:
            ids += self._vocabulary.encode(piece, False)
        return ids

    def token_id(self, text: str) -> int | None:
        return self._vocabulary.token_id(text)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that `token` adds to a text. They are empty for the ids that pad a model's vocabulary."""
        return self._vocabulary.token_bytes(token)

    def _refuse_if_past(self, limit: int, limit_name: str | None, text: str) -> None:
        at_least = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            at_least += (
                len(self._vocabulary.encode(text[start : start + SLICE_CHARACTERS], False)) - TOKENS_PER_CUT
            )
            if at_least > limit and limit_name is None:
                raise ContextOverflow(limit, at_least, at_least=True)
            if at_least > limit:
                raise InvalidInput(
                    f"the prompt of {len(text)} characters has over {at_least} tokens, "
                    f"but {limit_name} is {limit}"
                )
