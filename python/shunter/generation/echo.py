"""A prompt that comes back in front of its completion."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from shunter.text.detokenizer import Detokenizer
from shunter.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # These are the positions in `text` at which the tokens start.
    alone: bool  # The client wants only the prompt, and no generated tokens.

    @classmethod
    def of(cls, tokens: Sequence[int], text: str | None, tokenizer: Tokenizer | None, *, alone: bool) -> Self:
        """`text` is what the client sent, unless that was `tokens`."""
        if tokenizer is None:
            return cls("", [0] * len(tokens), alone)
        detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
        pieces = [detokenizer.push(token) for token in tokens]
        spelled = "".join(pieces) + detokenizer.flush()
        text = spelled if text is None else text
        added = max(spelled.find(text), 0)  # The tokenizer may have put text in front, such as a BOS token.
        starts = accumulate(map(len, pieces[:-1]), initial=-added)
        return cls(text, [min(max(start, 0), len(text)) for start in starts], alone)
