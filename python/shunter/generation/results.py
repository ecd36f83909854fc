"""What `LLM` returns. The names are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass

from shunter.generation.choice import Delta, FinishReason
from shunter.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    decoded_token: str | None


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


def completion_output(
    index: int, deltas: Sequence[Delta], tokenizer: Tokenizer | None, *, logprobs: bool
) -> CompletionOutput:
    def candidates(delta: Delta) -> dict[int, Logprob]:
        return {
            token: Logprob(
                logprob, tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None
            )
            for token, logprob in [(delta.token, delta.logprob), *(delta.top_logprobs or ())]
        }

    return CompletionOutput(
        index=index,
        text="".join(delta.text for delta in deltas),
        token_ids=[delta.token for delta in deltas],
        cumulative_logprob=sum(delta.logprob for delta in deltas),
        logprobs=[candidates(delta) for delta in deltas] if logprobs else None,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )
