"""The bodies of answers, whole or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.json import encode

from shunter.generation.choice import Choice, Delta
from shunter.server.logprobs import chat_logprobs, completion_logprobs
from shunter.server.requests import GenerationRequest
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.events import ArgumentText, CallOpened

Json = dict[str, Any]


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Reply(ABC):
    """`choices` holds each prompt's `n` choices in turn."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    PLAIN_CHOICE: ClassVar[
        bytes
    ]  # What `_choice` makes of a token's text and index, if it has no more to say.

    def __init__(
        self, request: GenerationRequest, choices: list[Choice], model_name: str, tokenizer: Tokenizer | None
    ) -> None:
        self.choices = choices
        self.streamed = bool(request.stream)
        self._index = {choice: index for index, choice in enumerate(choices)}
        self._calls_opened: Counter[Choice] = Counter()
        self._first_of_each_prompt = choices[:: request.n or 1]
        self._tokenizer = tokenizer
        self._with_logprobs = request.logprobs is not None and request.logprobs is not False
        self._with_ids = bool(request.return_token_ids)
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._header = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._chunk_header: Json = self._header | {"object": self.CHUNK_OBJECT}
        if self._with_usage:
            self._chunk_header["usage"] = None
        self._event_start = b'data: %b,"choices":[' % encode(self._chunk_header).removesuffix(b"}")

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        by_choice: dict[Choice, list[Delta]] = {choice: [] for choice in self.choices}
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = [self._choice(own) for own in by_choice.values()]
        return encode(
            self._header | {"object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage()}
        )

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """One event for each token."""
        parts: list[bytes] = []
        for delta in deltas:
            index = self._index[delta.choice]
            if delta.position == 0:
                parts += map(encode, self._opening(index))
            if (
                delta.finish_reason
                or delta.reasoning
                or delta.call_events
                or self._with_logprobs
                or self._with_ids
                or (delta.position == 0 and delta.choice.echo)
            ):
                parts.append(encode(self._choice((delta,))))
            else:
                parts.append(self.PLAIN_CHOICE % (encode(delta.text), index))
        return b"".join([b"%b%b]}\n\n" % (self._event_start, part) for part in parts])

    def last_events(self) -> bytes:
        usage = self._chunk_header | {"choices": [], "usage": self._usage()}
        return (event(encode(usage)) if self._with_usage else b"") + event(b"[DONE]")

    def _opening(self, index: int) -> list[Json]:
        """What a stream says of a choice just before its first token."""
        return []

    @abstractmethod
    def _content(self, text: str, deltas: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> Json: ...

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        last = deltas[-1]
        body = self._content("".join([delta.text for delta in deltas]), deltas)
        body["index"] = self._index[last.choice]
        body["logprobs"] = self._logprobs(deltas) if self._with_logprobs else None
        called = last.finish_reason == "stop" and last.choice.called
        body["finish_reason"] = "tool_calls" if called else last.finish_reason
        if last.finish_reason is not None:
            body["stop_reason"] = last.stop_reason
        if self._with_ids:
            body["token_ids"] = [delta.token for delta in deltas if last.choice.token_count]
            if deltas[0].position == 0:
                body["prompt_token_ids"] = last.choice.prompt
        return body

    def _usage(self) -> Json:
        prompt = sum(len(choice.prompt) for choice in self._first_of_each_prompt)
        cached = sum(choice.cached_tokens for choice in self._first_of_each_prompt)
        completion = sum(choice.token_count for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"
    PLAIN_CHOICE = b'{"text":%b,"index":%d,"logprobs":null,"finish_reason":null}'

    def _content(self, text: str, deltas: Sequence[Delta]) -> Json:
        echo = deltas[0].choice.echo
        return {"text": echo.text + text if echo and deltas[0].position == 0 else text}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        return completion_logprobs(deltas, self._tokenizer)


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    PLAIN_CHOICE = b'{"delta":{"content":%b},"index":%d,"logprobs":null,"finish_reason":null}'

    def _opening(self, index: int) -> list[Json]:
        # The role goes alone, as from OpenAI, whose client counts a first chunk's log-probabilities twice.
        role = {"role": "assistant", "content": ""}
        return [{"delta": role, "index": index, "logprobs": None, "finish_reason": None}]

    def _content(self, text: str, deltas: Sequence[Delta]) -> Json:
        message: Json = {} if self.streamed else {"role": "assistant"}
        if reasoning := "".join([delta.reasoning for delta in deltas]):
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := self._calls(deltas):
            message["tool_calls"] = calls
        message["content"] = None if (reasoning or calls) and not text else text
        return {"delta" if self.streamed else "message": message}

    def _calls(self, deltas: Sequence[Delta]) -> list[Json]:
        """In a stream, only a call's first piece has its id and name."""
        choice = deltas[0].choice
        calls: dict[int, Json] = {}
        texts: defaultdict[int, list[str]] = defaultdict(list)
        for part in (part for delta in deltas for part in delta.call_events):
            if isinstance(part, CallOpened):
                opening = {"id": part.id, "type": "function", "function": {"name": part.name}}
                calls[self._calls_opened[choice]] = opening
                self._calls_opened[choice] += 1
            elif isinstance(part, ArgumentText):
                texts[self._calls_opened[choice] - 1].append(part.text)
        for index, pieces in texts.items():
            call = calls.setdefault(index, {"function": {}})
            call["function"]["arguments"] = "".join(pieces)
            if self.streamed:
                call["index"] = index
        return [calls[index] for index in texts]

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        return chat_logprobs(deltas, self._tokenizer)
