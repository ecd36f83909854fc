"""Cuts a text file into the windows of tokens that both models read."""

from pathlib import Path
from typing import Any

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_json
from shunter.text.tokenizer import GuardedText, Tokenizer

CHARACTERS_PER_TOKEN = 32  # This is far above any text's mean. It bounds what is read of a large file.


def read_sample(path: Path, max_tokens: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_tokens * CHARACTERS_PER_TOKEN)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}") from error
    if "\0" in text:
        raise InvalidInput(f"{path} is not UTF-8 text (it has zero bytes, as UTF-16 does): save it as UTF-8")
    if not text.strip():
        raise InvalidInput(f"{path} is empty")
    return text


def vocabulary_size(folder: Path) -> int:
    """The checkpoint must have passed `check_model`."""
    config = read_json(folder / "config.json", dict[str, Any])
    return int((config.get("text_config") or config)["vocab_size"])


def shared_windows(
    reference: Path, candidate: Path, text: str, context: int, max_tokens: int
) -> list[list[int]]:
    """Each window has up to `context` tokens, and starts as a prompt would."""
    tokenizers = first, second = _find_tokenizer(reference), _find_tokenizer(candidate)
    size, other_size = vocabulary_size(reference), vocabulary_size(candidate)
    if size != other_size:
        raise InvalidInput(f"{reference} has a vocabulary of {size} tokens, but {candidate} of {other_size}")
    different = f"{reference} and {candidate} have different tokenizers"
    for token in range(size):
        if (one := first.token_bytes(token)) != (other := second.token_bytes(token)):
            raise InvalidInput(f"{different}: token {token} is {one!r} in one and {other!r} in the other")
    windows, others = (_cut(tokenizer, text, context, max_tokens) for tokenizer in tokenizers)
    if windows != others:
        raise InvalidInput(f"{different}: they split the text differently")
    if not windows:
        raise InvalidInput("the text is a single token, so there is nothing to predict")
    return windows


def _find_tokenizer(folder: Path) -> Tokenizer:
    if (tokenizer := Tokenizer.find(folder)) is None:
        raise InvalidInput(f"{folder} has neither tokenizer.json nor tiktoken.model")
    return tokenizer


def _cut(tokenizer: Tokenizer, text: str, context: int, max_tokens: int) -> list[list[int]]:
    start = tokenizer.encode("", limit=1)[:1]
    plain = GuardedText(tokenizer.guard(text))
    tokens = tokenizer.encode(plain, limit=len(text), add_special_tokens=False)[:max_tokens]
    step = context - len(start)
    windows = (start + tokens[first : first + step] for first in range(0, len(tokens), step))
    return [window for window in windows if len(window) > 1]
