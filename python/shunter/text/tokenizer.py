"""Text to token ids, and a token id to its bytes."""

import re
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_text

# A long text is counted a slice at a time, so that refusing it costs no more than accepting one that fits.
SLICE_CHARACTERS = 32_768
# How many tokens a cut between slices is taken to add at worst. It splits one word or one added token.
TOKENS_PER_CUT = 64
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Cuts the spelling of a special token in two. It is a lone surrogate, so no valid text holds it.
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


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_OF_LETTER = _byte_level_alphabet()


class Tokenizer:
    """A checkpoint's tokenizer.json. Any thread may call it."""

    def __init__(self, path: Path) -> None:
        source = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise InvalidInput(f"{path} is malformed: {error}") from error
        # Left over from training in some files, and would silently change prompts.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._special_spellings = [entry.content for entry in added.values() if entry.special]
        self._bytes: dict[int, bytes] = {token: entry.content.encode() for token, entry in added.items()}
        self._byte_level = self._join(["\u0120"]) == " "
        self._byte_fallback = self._join(["<0x41>"]) == "A"

    def guard(self, text: str) -> str:
        """Marks `text` so that, within a `GuardedText`, none of it becomes a special token."""
        _require_unicode(text)
        for spelling in self._special_spellings:
            text = text.replace(spelling, spelling[0] + CUT + spelling[1:])
        return text

    def encode(self, prompt: str | GuardedText, *, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Gives up early on a prompt that is far past `limit` tokens."""
        text = str(prompt)
        _require_unicode(text)
        if len(text) > max(4 * limit, SLICE_CHARACTERS):
            self._refuse_if_past(limit, text)
        first, *rest = prompt.marked.split(CUT) if isinstance(prompt, GuardedText) else [text]
        ids = self._encode(first, add_special_tokens)
        for piece in rest:
            ids += self._encode(piece, False)
        return ids

    def token_id(self, text: str) -> int | None:
        token: int | None = self._backend.token_to_id(text)
        return token

    def token_bytes(self, token: int) -> bytes:
        """What `token` adds to a text. Nothing, for the ids that pad a model's vocabulary."""
        known = self._bytes.get(token)
        if known is None:
            piece = self._backend.id_to_token(token)
            known = self._bytes[token] = b"" if piece is None else self._piece_bytes(piece)
        return known

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _refuse_if_past(self, limit: int, text: str) -> None:
        at_least = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            at_least += len(self._encode(text[start : start + SLICE_CHARACTERS], False)) - TOKENS_PER_CUT
            if at_least > limit:
                raise InvalidInput(
                    f"the prompt of {len(text)} characters has over {at_least} tokens, "
                    f"but the maximum context length is {limit}"
                )

    def _piece_bytes(self, piece: str) -> bytes:
        if self._byte_level and all(letter in BYTE_OF_LETTER for letter in piece):
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders strip the space before a text's first word, so decode the piece as a second one.
        return self._join(["a", piece]).removeprefix("a").encode()

    def _join(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))
