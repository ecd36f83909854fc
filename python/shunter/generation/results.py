"""What `LLM` returns. The names are vLLM's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shunter.generation.choice import Choice, Delta, FinishReason
from shunter.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    decoded_token: str | None
    rank: int | None = (
        None  # 1 is the likeliest. A generated token has none if it is not among those reported.
    )


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    # Each position has the chosen token, and then the likeliest ones.
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None  # This is None if the prompt came as token ids.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


def completion_output(
    index: int, deltas: Sequence[Delta], tokenizer: Tokenizer | None, *, logprobs: bool
) -> CompletionOutput:
    def candidates(delta: Delta) -> dict[int, Logprob]:
        return _candidates(delta.token, delta.logprob, None, delta.top_logprobs or (), tokenizer)

    return CompletionOutput(
        index=index,
        text="".join(delta.text for delta in deltas),
        token_ids=[delta.token for delta in deltas],
        cumulative_logprob=sum(delta.logprob for delta in deltas),
        logprobs=[candidates(delta) for delta in deltas] if logprobs else None,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )


def prompt_logprobs(
    choice: Choice, count: int, tokenizer: Tokenizer | None
) -> Iterator[dict[int, Logprob] | None]:
    """Each token of the prompt, with the `count` likeliest in its place. Nothing predicts the first."""
    yield None
    for score in choice.prompt_scores:
        yield _candidates(score.token, score.logprob, score.rank, score.top_logprobs[:count], tokenizer)


def _candidates(
    token: int,
    logprob: float,
    rank: int | None,
    top: Sequence[tuple[int, float]],
    tokenizer: Tokenizer | None,
) -> dict[int, Logprob]:
    ranked = [(token, logprob, rank), *((*one, place) for place, one in enumerate(top, 1))]
    return {
        token: Logprob(
            logprob, tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None, rank
        )
        for token, logprob, rank in ranked
    }
