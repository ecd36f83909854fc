"""The reply to a completion request."""

from shunter._core import Output
from shunter.api.neutral.events import Delta
from shunter.api.openai.logprobs import finite, token_name
from shunter.api.openai.reply import ChoiceOutput, OpenAIReply
from shunter.text.messages import JsonObject


class CompletionReply(OpenAIReply):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"
    PLAIN_CONTENT = b'"text":%b'

    def _content(self, output: ChoiceOutput) -> JsonObject:
        echo = output.first.choice.echo
        text = (echo.text if echo and output.first.position == 0 else "") + "".join(output.texts)
        return {"text": text} | self._prompt_logprobs(output.first.choice)

    def _logprobs(self, delta: Delta) -> dict[str, list[object]]:
        """An echoed prompt goes in front of its choice's first token."""
        tokenizer, count = self._generation.tokenizer, self._generation.request.sampling.logprobs

        def candidates(one: Delta | Output) -> dict[str, float]:
            named: dict[str, float] = {}
            for token, logprob in [*(one.top_logprobs or ())[:count], (one.token, one.logprob)]:
                named.setdefault(token_name(token, tokenizer), finite(logprob))
            return named

        choice = delta.choice
        echo = choice.echo if delta.position == 0 else None
        generated = () if echo and echo.alone else (delta,)
        unscored = choice.prompt[:1] if echo else []  # Nothing predicts a prompt's first token.
        scored: list[Delta | Output] = [*(choice.prompt_scores if echo else ()), *generated]
        nothing = [None] * len(unscored)
        return {
            "tokens": [token_name(token, tokenizer) for token in [*unscored, *(one.token for one in scored)]],
            "token_logprobs": [*nothing, *(finite(one.logprob) for one in scored)],
            "top_logprobs": [*nothing, *map(candidates, scored)],
            "text_offset": [*(echo.offsets if echo else ()), *(one.text_offset for one in generated)],
        }
