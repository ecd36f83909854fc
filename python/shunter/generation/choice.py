"""One continuation of one prompt: turns the engine's tokens into text and decides where it ends."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal

import msgspec

from shunter import _core
from shunter.generation.echo import Echo
from shunter.generation.grammar.matcher import MaskJob
from shunter.generation.sampling import SamplingParams
from shunter.generation.structured_output import GrammarMatcher
from shunter.text.chat.output_parser import OutputParser, OutputSpec, Part, Reasoning
from shunter.text.detokenizer import Detokenizer
from shunter.text.stop_strings import StopStrings
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.events import CallClosed, CallOpened

FinishReason = Literal["stop", "length"]


class Delta(msgspec.Struct, gc=False, array_like=True):
    """What one token adds to a choice. A buffered result is the sum of these, so it equals the stream."""

    choice: "Choice"
    position: int  # This counts the tokens generated before this one.
    token: int
    text: str
    text_offset: int  # This counts the characters decoded before this token, held back or not.
    logprob: float
    top_logprobs: list[tuple[int, float]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # The caller's stop string or stop token, if one ended the choice.
    # The token's content, reasoning and tool-call events in the order written. It is empty if the token has
    # only content, as nearly all do, so read `parts or [text]`.
    parts: Sequence[Part] = ()
    engine_finish: FinishReason | None = None  # The engine's own reason, which a replay of the token needs.


class Choice:
    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        request: _core.Request,
        tokenizer: Tokenizer | None,
        spec: OutputSpec | None = None,
        matcher: GrammarMatcher | None = None,
        echo: Echo | None = None,
    ) -> None:
        self.id = ""  # The ids of its tool calls are made from this.
        self.prompt = prompt
        self.echo = echo
        self.prompt_scores: list[_core.Output] = []  # These score the prompt from its second token on.
        self.request = request
        self.token_count = 0
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.called = False  # The choice has made tool calls, and has left none unfinished.
        self._params = params
        self._top_logprobs = params.logprobs or 0
        self._parser = None if spec is None else OutputParser(spec, constrained=matcher is not None)
        self._one_call = spec is not None and spec.one_call
        self._calls_opened = 0
        self._characters = 0 if echo is None else len(echo.text)
        self._matcher = matcher
        self._unmatched_tokens: list[int] = []
        self._detokenizer = None
        self._stops = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(
                tokenizer, skip_special_tokens=params.skip_special_tokens, kept=spec.markers if spec else ()
            )
        if params.stop_strings:
            self._stops = StopStrings(params.stop_strings, keep_match=params.include_stop_str_in_output)

    @property
    def steers_engine(self) -> bool:
        """Whether a token's text can end the choice, or decides the next token's mask."""
        return self._stops is not None or self._one_call or self._matcher is not None

    def advance(self, output: _core.Output) -> Delta:
        """Takes the next token. The engine knows nothing of text, so if the delta has a finish reason and
        `output` has none, the caller must cancel the request."""
        token, finish, position = output.token, output.finish, self.token_count
        assert finish != "error"  # A request that failed has no token, so its caller ends it.
        if position == 0:
            self.cached_tokens = output.cached_tokens
            if self.echo is not None and self.echo.alone:  # The engine always makes a token.
                self.finish_reason = "length"
                return Delta(self, 0, token, "", self._characters, output.logprob, None, "length", None)
        if self._matcher is not None:
            self._unmatched_tokens.append(token)
        self.token_count = position + 1
        if self._detokenizer is None:
            text = ""
        elif finish is None:
            text = self._detokenizer.push(token)
        else:
            shown = finish == "length" or self._params.include_stop_str_in_output
            text = (self._detokenizer.push(token) if shown else "") + self._detokenizer.flush()
        top = output.top_logprobs[: self._top_logprobs] if self._top_logprobs else None
        delta = Delta(self, position, token, text, self._characters, output.logprob, top, finish, None)
        self._characters += len(text)

        parts: list[Part] = [text] if self._parser is None else self._parser.push(text)
        if finish is not None:
            delta.engine_finish = finish
            if finish == "stop" and token in (self._params.stop_token_ids or ()):
                delta.stop_reason = token
            if self._parser is not None:
                parts += self._parser.flush(cut_short=finish == "length")
        elif not parts:
            delta.text = ""
            return delta
        elif len(parts) == 1:  # Nearly every token is one piece of reasoning or of content.
            if type(part := parts[0]) is Reasoning:
                delta.text, delta.parts = "", (part,)  # The garbage collector soon ignores a tuple.
                return delta
            if type(part) is str and self._stops is None:
                delta.text = part
                return delta
        self._apply(delta, parts)
        self.finish_reason = delta.finish_reason
        return delta

    def next_bitmasks(self, drafts: Sequence[int]) -> bytes:
        """The grammar bitmasks of a constrained choice. Any thread may call it while the engine waits."""
        job = self.mask_job(drafts)
        return job.matcher.bitmasks(job.tokens, drafts)

    def mask_job(self, drafts: Sequence[int]) -> MaskJob:
        """The work of `next_bitmasks`, for a caller that does it together with other choices'."""
        assert self._matcher is not None
        tokens, self._unmatched_tokens = self._unmatched_tokens, []
        return MaskJob(self._matcher, tokens, drafts)

    def _apply(self, delta: Delta, parts: list[Part]) -> None:
        """Puts `parts` into `delta`, up to where the choice ends. Stop strings apply to content only."""
        stops = self._stops
        kept: list[Part] = []
        text, only_content = "", True
        for part in parts:
            if isinstance(part, str):
                if (
                    content := part
                    if stops is None
                    else stops.push(part, may_match=delta.position >= self._params.min_tokens)
                ):
                    text += content
                    kept.append(content)
                if stops is not None and stops.match is not None:
                    delta.finish_reason, delta.stop_reason = "stop", stops.match
                    break
                continue
            kept.append(self._identified(part) if isinstance(part, CallOpened) else part)
            only_content = False
            if not isinstance(part, Reasoning):
                self.called = isinstance(part, CallClosed)
                if self.called and self._one_call:
                    delta.finish_reason = "stop"
                    break
        if stops is not None and delta.finish_reason and stops.match is None and (held := stops.flush()):
            text += held
            kept.append(held)
        delta.text = text
        if not only_content:
            delta.parts = kept

    def _identified(self, call: CallOpened) -> CallOpened:
        """Gives a call an id, unless the model has written one."""
        self._calls_opened += 1
        digest = blake2b(f"{self.id}-{self._calls_opened}".encode(), digest_size=12)
        return CallOpened(call.id or f"call_{digest.hexdigest()}", call.name)
