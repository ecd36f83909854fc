"""The reply to a completion request."""

from collections.abc import Sequence

from shunter._core import Output
from shunter.api.neutral.events import Delta
from shunter.api.openai.logprobs import finite, token_name
from shunter.api.openai.reply import OpenAIReply
from shunter.text.messages import JsonObject


class CompletionReply(OpenAIReply):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"
    PLAIN_CHOICE = b'{"text":%b,"index":%d,"logprobs":null,"finish_reason":null}'

    def _content(self, text: str, deltas: Sequence[Delta]) -> JsonObject:
        echo = deltas[0].choice.echo
        return {"text": echo.text + text if echo and deltas[0].position == 0 else text}

    def _logprobs(self, deltas: Sequence[Delta]) -> JsonObject:
        """An echoed prompt goes in front of its choice's first token."""
        tokenizer = self._generation.tokenizer

        def candidates(one: Delta | Output) -> dict[str, float]:
            named: dict[str, float] = {}
            for token, logprob in [*(one.top_logprobs or ()), (one.token, one.logprob)]:
                named.setdefault(token_name(token, tokenizer), finite(logprob))
            return named

        choice = deltas[0].choice
        echo = choice.echo if deltas[0].position == 0 else None
        generated = () if echo and echo.alone else deltas
        unscored = choice.prompt[:1] if echo else []  # Nothing predicts a prompt's first token.
        scored: list[Delta | Output] = [*(choice.prompt_scores if echo else ()), *generated]
        return {
            "tokens": [token_name(token, tokenizer) for token in [*unscored, *(one.token for one in scored)]],
            "token_logprobs": [None for _ in unscored] + [finite(one.logprob) for one in scored],
            "top_logprobs": [None for _ in unscored] + [candidates(one) for one in scored],
            "text_offset": [*(echo.offsets if echo else ()), *(delta.text_offset for delta in generated)],
        }
