"""The body of a completion request. Null means the same as absent, except for max_tokens."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, cast

import msgspec

from shunter.api.completions.reply import CompletionReply
from shunter.api.completions.token_ids import SLICE_BYTES, parse_token_ids
from shunter.api.neutral.events import Generation
from shunter.api.neutral.request import GenerationRequest
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.generation.model import Prompt
from shunter.http.errors import ApiError

_TOKEN_IDS = re.compile(rb'"prompt"\s*:\s*\[[\s\[]*\d')


class CompletionRequest(OpenAIGenerationRequest, kw_only=True):
    # Parsing holds the GIL, and tuples make it shorter: the garbage collector soon stops visiting them.
    prompt: str | tuple[int | str | tuple[int, ...], ...]
    max_tokens: int | None = 16
    logprobs: int | None = None
    tools: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None  # Only a chat can use tools.
    tool_choice: Literal["none", "auto"] | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if len(body) > SLICE_BYTES and _TOKEN_IDS.search(body):
            fields = msgspec.structs.asdict(_UnparsedPrompt.parse(body))
            if (prompts := parse_token_ids(bytes(fields.pop("prompt")))) is not None:
                return cls(prompt=cast(Any, prompts), **fields)
        return super().parse(body)

    def to_request(self) -> GenerationRequest:
        echo_only = bool(self.echo) and self.max_tokens == 0 and self.max_completion_tokens is None
        sampling = self._sampling(1 if echo_only else self.max_tokens, self.logprobs)
        return self._request(self._prompts(), sampling, echo_only=echo_only)

    def reply(self, generation: Generation) -> CompletionReply:
        return CompletionReply(self, generation)

    def _prompts(self) -> Sequence[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if int in kinds and len(kinds) > 1:
            raise ApiError(400, "prompt mixes token ids with whole prompts", param="prompt")
        return cast(Sequence[Prompt], [self.prompt] if kinds <= {int} else self.prompt)


class _UnparsedPrompt(CompletionRequest, kw_only=True):
    prompt: msgspec.Raw  # type: ignore[assignment]

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return super(CompletionRequest, cls).parse(body)
