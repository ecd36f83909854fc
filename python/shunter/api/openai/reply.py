"""The envelope around a reply's choices, whole or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec.json import encode

from shunter.api.neutral.events import Choice, Delta, Generation, finish_reason
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.http.sse import event
from shunter.text.messages import JsonObject


class OpenAIReply(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    # The fast path: what `_choice` encodes to for a token that has only text, given that text and the index.
    PLAIN_CHOICE: ClassVar[bytes]

    def __init__(self, body: OpenAIGenerationRequest, generation: Generation) -> None:
        self._generation = generation
        self._index = {choice: index for index, choice in enumerate(generation.choices)}
        self._choices_opened = 0
        self._with_logprobs = generation.request.sampling.logprobs is not None
        self._with_ids = bool(body.return_token_ids)
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._header = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": generation.model_name,
        }
        self._chunk_header: JsonObject = self._header | {"object": self.CHUNK_OBJECT}
        if self._with_usage:
            self._chunk_header["usage"] = None
        self._event_start = b'data: %b,"choices":[' % encode(self._chunk_header).removesuffix(b"}")

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        by_choice: dict[Choice, list[Delta]] = {choice: [] for choice in self._generation.choices}
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = [self._choice(own) for own in by_choice.values()]
        return encode(
            self._header | {"object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage()}
        )

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """Each token gets an event of its own."""
        chunks: list[bytes] = []
        for delta in deltas:
            index = self._index[delta.choice]
            if delta.position == 0:
                # OpenAI's client needs the choices to open in order, but their first tokens can come in any.
                while self._choices_opened <= index:
                    chunks += map(encode, self._opening(self._choices_opened))
                    self._choices_opened += 1
            if (
                delta.finish_reason
                or delta.parts
                or self._with_logprobs
                or self._with_ids
                or (delta.position == 0 and delta.choice.echo)
            ):
                chunks.append(encode(self._choice((delta,))))
            else:
                chunks.append(self.PLAIN_CHOICE % (encode(delta.text), index))
        return b"".join([b"%b%b]}\n\n" % (self._event_start, chunk) for chunk in chunks])

    def last_events(self) -> bytes:
        usage = self._chunk_header | {"choices": [], "usage": self._usage()}
        return (event(encode(usage)) if self._with_usage else b"") + event(b"[DONE]")

    def _opening(self, index: int) -> list[JsonObject]:
        """The chunks that a stream sends for a choice before its first token."""
        return []

    @abstractmethod
    def _content(self, text: str, deltas: Sequence[Delta]) -> JsonObject:
        """The fields of a choice that hold its output. `text` is the joined content of `deltas`."""

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> JsonObject: ...

    def _choice(self, deltas: Sequence[Delta]) -> JsonObject:
        last = deltas[-1]
        body = self._content("".join([delta.text for delta in deltas]), deltas)
        body["index"] = self._index[last.choice]
        body["logprobs"] = self._logprobs(deltas) if self._with_logprobs else None
        body["finish_reason"] = finish_reason(last)
        if last.finish_reason is not None:
            body["stop_reason"] = last.stop_reason
        if self._with_ids:
            body["token_ids"] = [delta.token for delta in deltas if last.choice.token_count]
            if deltas[0].position == 0:
                body["prompt_token_ids"] = last.choice.prompt
        return body

    def _usage(self) -> JsonObject:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
