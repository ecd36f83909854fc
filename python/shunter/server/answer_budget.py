"""Limits the memory of answers that the server holds before it can send them."""

from shunter._core import EngineInfo
from shunter.api.neutral.events import Generation
from shunter.http.errors import ApiError
from shunter.http.shared import Number

MAX_ANSWER_BYTES = 1 << 30
# The total has room for about 32,000 packed tokens of every sequence that the engine can run at once.
TOTAL_BYTES_PER_SEQUENCE = 1 << 20
MIN_TOTAL_BYTES = 2 << 30
# New answers may fill only this share of the total, so that those under way have room to grow.
ADMITTED_SHARE = 0.75
# What a token, and each of its log-probabilities, are taken to add to an answer's JSON.
TOKEN_BYTES = 8
LOGPROB_BYTES = 72
PROMPT_SCORE_BYTES = 400  # The engine's record of one scored prompt token takes this much beside its JSON.


class AnswerBudget:
    """`held` counts the bytes of all of a server's front processes."""

    def __init__(self, held: Number, info: EngineInfo) -> None:
        self.held = held
        sequences = info.max_num_seqs * info.data_parallel_size
        self.limit = max(MIN_TOTAL_BYTES, sequences * TOTAL_BYTES_PER_SEQUENCE)


class Reservation:
    """One answer's part of the budget. A stream holds only its prompt's scores. Raises ApiError."""

    def __init__(self, budget: AnswerBudget, generation: Generation) -> None:
        self._budget = budget
        self._held = 0
        request, sampling = generation.request, generation.request.sampling
        self._token_bytes = TOKEN_BYTES + _logprob_bytes(sampling.logprobs)
        score_bytes = _logprob_bytes(sampling.prompt_logprobs)
        score_bytes += _logprob_bytes(sampling.logprobs) if request.echo else 0
        prompt_tokens = sum(len(choice.prompt) for choice in generation.choices)
        self.prompt_bytes = prompt_tokens * (score_bytes + PROMPT_SCORE_BYTES) if score_bytes else 0
        size = self.prompt_bytes
        if not request.stream:
            longest = sampling.max_tokens or 0
            self.json_bytes(len(generation.choices) * longest)
            # Most answers end long before max_tokens, so only the length that is certain is reserved.
            shortest = longest if sampling.ignore_eos else sampling.min_tokens
            size = self.json_bytes(len(generation.choices) * max(shortest, 1))
        self._grow(size, int(budget.limit * ADMITTED_SHARE))

    def json_bytes(self, tokens: int) -> int:
        """Estimates the body's size with so many tokens, and refuses one that is too large."""
        if (size := self.prompt_bytes + tokens * self._token_bytes) > MAX_ANSWER_BYTES:
            message = (
                f"{tokens} tokens would take about {size} bytes, past the limit of {MAX_ANSWER_BYTES} for an "
                "answer that is not streamed; stream it, or lower n, max_tokens or the number of logprobs"
            )
            raise ApiError(400, message, code="answer_too_large")
        return size

    def grow_to(self, size: int) -> None:
        self._grow(size, self._budget.limit)

    def close(self) -> None:
        self._budget.held.add(-self._held)
        self._held = 0

    def _grow(self, size: int, limit: int) -> None:
        if size <= self._held:
            return
        if not self._budget.held.try_add(size - self._held, limit):
            message = (
                f"the answers that wait to be sent would pass their limit of {limit} bytes in all; "
                "try again, or stream this one"
            )
            raise ApiError(429, message, code="answers_full")
        self._held = size


def _logprob_bytes(top: int | None) -> int:
    return 0 if top is None else (1 + top) * LOGPROB_BYTES
