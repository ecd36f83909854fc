"""One continuation of one prompt: turns the engine's tokens into text and decides where it ends."""

from typing import Literal

import msgspec

from shunter import _core
from shunter.generation.sampling import SamplingParams
from shunter.text.detokenizer import Detokenizer
from shunter.text.stop_strings import StopStrings
from shunter.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Delta(msgspec.Struct, gc=False):
    """What one token adds to a choice. A buffered result is the sum of these, so it equals the stream."""

    choice: "Choice"
    position: int  # Tokens generated before this one.
    token: int
    text: str
    text_offset: int  # Characters decoded before this token, held back or not.
    logprob: float
    top_logprobs: list[tuple[int, float]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # The caller's stop string or stop token, if one ended the choice.


class Choice:
    def __init__(
        self, prompt: list[int], params: SamplingParams, request: _core.Request, tokenizer: Tokenizer | None
    ) -> None:
        self.prompt = prompt
        self.request = request
        self.token_count = 0
        self.cached_tokens = 0
        self._params = params
        self._characters = 0
        self._detokenizer = None
        self._stops = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=params.skip_special_tokens)
        if params.stop_strings:
            self._stops = StopStrings(params.stop_strings, keep_match=params.include_stop_str_in_output)

    def advance(self, output: _core.Output) -> Delta:
        """The engine knows nothing of stop strings: cancel the request if this finishes before it does."""
        token, finish = output.token, output.finish
        if self.token_count == 0:
            self.cached_tokens = output.cached_tokens
        self.token_count += 1
        offset = self._characters
        text = self._decode(token, finish)
        self._characters += len(text)

        stop_reason: str | int | None = None
        if finish == "stop" and token in (self._params.stop_token_ids or ()):
            stop_reason = token
        if self._stops is not None:
            text = self._stops.push(text)
            if self._stops.match is not None:
                finish, stop_reason = "stop", self._stops.match
            elif finish is not None:
                text += self._stops.flush()
        top = output.top_logprobs if self._params.logprobs else None
        return Delta(
            self, self.token_count - 1, token, text, offset, output.logprob, top, finish, stop_reason
        )

    def _decode(self, token: int, finish: FinishReason | None) -> str:
        if self._detokenizer is None:
            return ""
        if finish is None:
            return self._detokenizer.push(token)
        shown = finish == "length" or self._params.include_stop_str_in_output
        return (self._detokenizer.push(token) if shown else "") + self._detokenizer.flush()
