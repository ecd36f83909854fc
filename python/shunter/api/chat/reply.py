"""The reply to a chat completion request."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from shunter.api.neutral.events import ArgumentText, CallOpened, Choice, Delta, Generation
from shunter.api.openai.logprobs import CACHED_TOKENS, finite, token_name
from shunter.api.openai.reply import ChoiceOutput, OpenAIReply
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.text.messages import JsonObject
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.events import CallEvent


class _Candidate(msgspec.Struct, gc=False):
    token: str
    bytes: tuple[int, ...]
    logprob: float


class _Chosen(_Candidate, gc=False):
    top_logprobs: list[_Candidate]


class ChatReply(OpenAIReply):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    PLAIN_CONTENT = b'"delta":{"content":%b}'
    PLAIN_REASONING = b'"delta":{"reasoning":%b,"reasoning_content":%b,"content":null}'

    def __init__(self, body: OpenAIGenerationRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._streamed = generation.request.stream
        self._with_reasoning = body.include_reasoning is not False
        self._plain &= self._with_reasoning
        self._calls_opened: Counter[Choice] = Counter()

    def _opening(self, index: int) -> list[JsonObject]:
        # The role goes alone, as from OpenAI, whose client counts a first chunk's log-probabilities twice.
        role = {"role": "assistant", "content": ""}
        return [{"delta": role, "index": index, "logprobs": None, "finish_reason": None}]

    def _once(self) -> JsonObject:
        first = self._generation.choices[0]
        return self._prompt_logprobs(first) | (
            {"prompt_token_ids": list(first.prompt)} if self._with_ids else {}
        )

    def _content(self, output: ChoiceOutput) -> JsonObject:
        text = "".join(output.texts)
        message: JsonObject = {} if self._streamed else {"role": "assistant"}
        if (reasoning := "".join(output.thoughts)) and self._with_reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := output.calls and self._calls(output.last.choice, output.calls):
            message["tool_calls"] = calls
        message["content"] = None if (reasoning or calls) and not text else text
        return {"delta" if self._streamed else "message": message}

    def _calls(self, choice: Choice, parts: Sequence[CallEvent]) -> list[JsonObject]:
        """In a stream, only a call's first piece has its id and name."""
        calls: dict[int, JsonObject] = {}
        texts: defaultdict[int, list[str]] = defaultdict(list)
        for part in parts:
            if isinstance(part, CallOpened):
                opening = {"id": part.id, "type": "function", "function": {"name": part.name}}
                calls[self._calls_opened[choice]] = opening
                self._calls_opened[choice] += 1
            elif isinstance(part, ArgumentText):
                texts[self._calls_opened[choice] - 1].append(part.text)
        for index, pieces in texts.items():
            call = calls.setdefault(index, {"function": {}})
            call["function"]["arguments"] = "".join(pieces)
            if self._streamed:
                call["index"] = index
        return [calls[index] for index in texts]

    def _logprobs(self, delta: Delta) -> dict[str, list[object]]:
        tokenizer = self._generation.tokenizer
        top = [
            _Candidate(*_spelling(token, tokenizer), finite(logprob))
            for token, logprob in delta.top_logprobs or ()
        ]
        return {"content": [_Chosen(*_spelling(delta.token, tokenizer), finite(delta.logprob), top)]}


@lru_cache(CACHED_TOKENS)
def _spelling(token: int, tokenizer: Tokenizer | None) -> tuple[str, tuple[int, ...]]:
    return token_name(token, tokenizer), tuple(tokenizer.token_bytes(token) if tokenizer else b"")
