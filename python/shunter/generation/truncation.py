"""Cuts a prompt down to a number of tokens, for `truncate_prompt_tokens`."""

from typing import Literal

from shunter.generation.model import Model, Prompt
from shunter.generation.sampling import check_range
from shunter.text.tokenizer import SLICE_CHARACTERS, TOKENS_PER_CUT, GuardedText, Tokenizer

Side = Literal["left", "right"]  # The end of the prompt that is dropped.


def encode_truncated(
    model: Model, prompt: Prompt, count: int, side: Side, *, max_tokens: int | None, add_special_tokens: bool
) -> list[int]:
    """A `count` of -1 keeps as much as leaves room for the output. What the tokenizer adds to a text, such as
    a BOS token, stays and counts."""
    room = max(model.info.max_model_len - (max_tokens or 1), 1)
    count = room if count == -1 else count
    check_range("truncate_prompt_tokens, unless it is -1,", count, 1, room)
    if not isinstance(prompt, str | GuardedText):
        return list(prompt[_kept(count, side)])
    tokenizer = model.require_tokenizer("a text prompt")
    tokens = _encode_end(tokenizer, prompt, count, side, add_special_tokens)
    added = tokenizer.encode("", limit=count, add_special_tokens=add_special_tokens)
    if len(added) >= count:
        return tokens[_kept(count, side)]
    before = next((place for place, token in enumerate(added) if tokens[place] != token), len(added))
    text = tokens[before : len(tokens) - len(added) + before]
    return [*added[:before], *text[_kept(count - len(added), side)], *added[before:]]


def _kept(count: int, side: Side) -> slice:
    return slice(-count, None) if side == "left" else slice(count)


def _encode_end(
    tokenizer: Tokenizer, prompt: str | GuardedText, count: int, side: Side, add_special_tokens: bool
) -> list[int]:
    """Tokenizes ever more of the end that stays, so that what is dropped costs little."""
    text = prompt.marked if isinstance(prompt, GuardedText) else prompt
    characters = max(count, SLICE_CHARACTERS)
    while True:
        end = text[_kept(characters, side)]
        tokens = tokenizer.encode(
            GuardedText(end) if isinstance(prompt, GuardedText) else end,
            limit=4 * characters,  # No character takes more tokens than that.
            add_special_tokens=add_special_tokens,
        )
        if characters >= len(text) or len(tokens) >= count + TOKENS_PER_CUT:
            return tokens
        characters *= 2
