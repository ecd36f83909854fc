"""Gives the engine the tokens that a request may not draw."""

from collections.abc import Collection, Sequence

from shunter import _core
from shunter._core import InvalidInput
from shunter.generation.sampling import MAX_BAD_WORD_TOKENS, SamplingParams, check_range
from shunter.text.chat.output_parser import END_THINK, THINK, OutputSpec
from shunter.text.tokenizer import Tokenizer


def spell_bad_words(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word's tokens at the start of a text, and after a space."""
    spellings: dict[tuple[int, ...], None] = {}
    count = 0
    for word in dict.fromkeys(map(str.lstrip, words)):
        bare, spaced = (
            tuple(tokenizer.encode(text, limit=MAX_BAD_WORD_TOKENS, add_special_tokens=False))
            for text in (word, f" {word}")
        )
        if not bare:
            raise InvalidInput("a word of bad_words is blank, or has no tokens")
        for tokens in [bare] if spaced[-len(bare) :] == bare else [bare, spaced]:
            spellings[tokens] = None
            count += len(tokens)
        check_range("the number of tokens in bad_words", count, 0, MAX_BAD_WORD_TOKENS)
    return [list(tokens) for tokens in spellings if tokens]


def set_bans(
    sampling: _core.SamplingParams,
    params: SamplingParams,
    words: list[list[int]],
    end_tokens: Collection[int],
) -> None:
    """`words` is from `spell_bad_words`. As in vLLM, `min_tokens` bans ignored end tokens too."""
    check_range("min_tokens", params.min_tokens, 0, sampling.max_tokens or 0)
    sampling.min_tokens = params.min_tokens
    sampling.ignored_eos_ids = sorted(end_tokens) if params.ignore_eos else []
    sampling.bad_words = words
    if params.allowed_token_ids is None:
        return
    sampling.allowed_token_ids = list(params.allowed_token_ids)
    banned = {word[0] for word in words if len(word) == 1}
    if params.min_tokens:
        banned.update(end_tokens, sampling.stop_token_ids)
    if banned.issuperset(params.allowed_token_ids):
        raise InvalidInput("every token of allowed_token_ids is banned by bad_words or min_tokens")


def check_first_token(sampling: _core.SamplingParams, mask: bytes) -> None:
    """`mask` has a bit for each token that a grammar may start with. Only the engine can tell if none is left
    later on."""
    banned = {word[0] for word in sampling.bad_words if len(word) == 1}

    def count_in_mask(tokens: set[int]) -> int:
        return sum(mask[token // 8] >> token % 8 & 1 for token in tokens if token // 8 < len(mask))

    if allowed := sampling.allowed_token_ids:
        left = count_in_mask(set(allowed) - banned)
    else:
        left = int.from_bytes(mask, "little").bit_count() - count_in_mask(banned)
    if not left:
        raise InvalidInput("allowed_token_ids and bad_words leave no token to start the structured output")


def set_thinking_budget(
    sampling: _core.SamplingParams,
    budget: int,
    prompt: Sequence[int],
    spec: OutputSpec | None,
    tokenizer: Tokenizer,
) -> None:
    """Call it once the other fields of `sampling` are set. `spec` is None if the output is not parsed."""
    if not 0 <= budget < (sampling.max_tokens or 0):
        return
    start, end = tokenizer.token_id(THINK), tokenizer.token_id(END_THINK)
    if start is None or end is None:
        raise InvalidInput(f"a thinking budget needs {THINK} and {END_THINK} to be tokens of this model")
    if [end] in sampling.bad_words or end not in (sampling.allowed_token_ids or [end]):
        raise InvalidInput(f"a thinking budget needs {END_THINK}, but bad_words or allowed_token_ids bans it")
    if spec is None:
        words = (token for token in reversed(prompt) if tokenizer.token_bytes(token).strip())
        begun = next(words, None) == start
    else:
        begun = spec.reasoning_begun
    sampling.thinking_budget = _core.ThinkingBudget(budget, end, None if begun else start)
