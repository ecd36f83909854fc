"""The two kinds of file in which checkpoints keep their vocabulary."""

import base64
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import tokenizers
from tokenizers import normalizers

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_text
from shunter.checkpoint.tokenizer_config import AddedToken, read_added_tokens

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary(Protocol):
    added: dict[int, AddedToken]
    around: tuple[list[int], list[int]]  # The special tokens that go before and after a prompt, such as BOS.
    splits_at_added: bool  # The text on one side of an added token has no effect on the other side's tokens.
    splits_words: bool  # No token spans two words, and a text gets no prefix.
    cuts_long_runs: bool  # Text with no blank is cut at fixed distances from where it starts.

    def encode(self, text: str) -> list[int]: ...

    def token_id(self, text: str) -> int | None: ...

    def token_bytes(self, token: int) -> bytes:
        """Returns b"" for an id that is not in the vocabulary."""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_OF_LETTER = _byte_level_alphabet()


class JsonVocabulary:
    """The vocabulary of a tokenizer.json."""

    cuts_long_runs = False

    def __init__(self, path: Path) -> None:
        source = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise InvalidInput(f"{path} is malformed: {error}") from error
        # Some files keep these settings from training, and they would silently change prompts.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added = {token: AddedToken(entry.content, entry.special) for token, entry in added.items()}
        self._bytes: dict[int, bytes] = {token: entry.content.encode() for token, entry in added.items()}
        self._byte_level = self._join(["\u0120"]) == " "
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        self.around = self._tokens_around()
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        # DeepSeek's added tokens are matched after a normalizer that is an empty sequence.
        plain = normalizer is None or (isinstance(normalizer, normalizers.Sequence) and not len(normalizer))
        self.splits_at_added = not any(
            entry.lstrip or entry.single_word or (entry.normalized and not plain) for entry in added.values()
        )
        self.splits_words = (
            self._byte_level and splitter is not None and len(splitter.pre_tokenize_str("a b c")) == 3
        )

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL. A batch of one stays on this thread, so it does
        # not queue in the library's pool.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def token_id(self, text: str) -> int | None:
        token: int | None = self._backend.token_to_id(text)
        return token

    def token_bytes(self, token: int) -> bytes:
        known = self._bytes.get(token)
        if known is None:
            piece = self._backend.id_to_token(token)
            known = self._bytes[token] = b"" if piece is None else self._piece_bytes(piece)
        return known

    def _tokens_around(self) -> tuple[list[int], list[int]]:
        probe = self._backend.encode("a")
        own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])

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


# tiktoken.model holds only the merges. The rest of the scheme is in Kimi's own code, which is never run.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_RESERVED_TOKENS = 256
# Kimi cuts a run of blanks, or of anything else, at this length. A far longer one overflows tiktoken's stack.
LONGEST_RUN = 25_000
LONG_RUN = re.compile(rf"(?<!\s)\s{{{LONGEST_RUN + 1},}}|(?<!\S)\S{{{LONGEST_RUN + 1},}}")


class TiktokenVocabulary:
    """Kimi's tiktoken.model, with the added tokens that tokenizer_config.json names."""

    def __init__(self, path: Path) -> None:
        import tiktoken  # Only Kimi's checkpoints should pay for it at start-up.

        self.around: tuple[list[int], list[int]] = ([], [])
        self.splits_at_added = self.splits_words = self.cuts_long_runs = True
        ranks = _read_ranks(path)
        added = read_added_tokens(path.parent)
        if taken := [token for token in added if token < len(ranks)]:
            raise InvalidInput(f"tokenizer_config.json adds token {taken[0]}, but {path} has {len(ranks)}")
        reserved = range(len(ranks), len(ranks) + KIMI_RESERVED_TOKENS)
        self.added = {token: AddedToken(f"<|reserved_token_{token}|>", True) for token in reserved} | added
        spelled = {entry.content: token for token, entry in self.added.items()}
        self._ids = ranks | {text.encode(): token for text, token in spelled.items()}
        self._bytes = {token: piece for piece, token in ranks.items()}
        self._bytes |= {token: entry.content.encode() for token, entry in self.added.items()}
        # Added tokens are matched here and not by tiktoken, so that no cut in a long run falls inside one.
        self._added = re.compile(f"({'|'.join(map(re.escape, sorted(spelled, key=len, reverse=True)))})")
        self._backend = tiktoken.Encoding(
            path.name, pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._added.split(text)):
            if index % 2:
                ids.append(self._ids[part.encode()])
                continue
            for start, end in pairwise([0, *_cuts(part), len(part)]):
                ids += self._backend.encode_ordinary(part[start:end])
        return ids

    def token_id(self, text: str) -> int | None:
        return self._ids.get(text.encode())

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token, b"")


def _cuts(text: str) -> Iterator[int]:
    for run in LONG_RUN.finditer(text):
        yield from range(run.start() + LONGEST_RUN, run.end(), LONGEST_RUN)


def _read_ranks(path: Path) -> dict[bytes, int]:
    # tiktoken's own reader will not do: it caches the file and does not notice when it changes.
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if line.strip():
                piece, rank = line.split()
                ranks[base64.b64decode(piece, validate=True)] = int(rank)
        except ValueError as error:
            raise InvalidInput(f"{path}, line {number}: expected a token in base64 and its id") from error
    # tiktoken would panic on either of these faults.
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise InvalidInput(f"{path} is malformed: its ids must run from 0 without gaps or repeats")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise InvalidInput(f"{path} is malformed: it must have a token for each of the 256 bytes")
    return ranks
