"""The envelope around a reply's choices, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from io import BytesIO
from typing import ClassVar

from msgspec import Raw
from msgspec.json import encode

from shunter.api.neutral.events import Choice, Delta, Generation, Reasoning, finish_reason
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.generation.results import prompt_logprobs
from shunter.http.errors import ApiError
from shunter.http.sse import event
from shunter.text.messages import JsonObject
from shunter.text.tool_calls.events import CallEvent

# Each choice repeats its prompt's ids, so a short request could otherwise ask for gigabytes.
MAX_RETURNED_PROMPT_IDS = 1 << 24


class ChoiceOutput:
    """The sum of consecutive deltas of one choice: all of them, or the one in a chunk."""

    __slots__ = ("calls", "first", "last", "logprobs", "texts", "thoughts", "tokens")

    def __init__(self, first: Delta) -> None:
        self.first = self.last = first
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[CallEvent] = []
        self.tokens: list[int] = []
        # Log-probabilities are most of an answer that has them, so they are encoded as they come. Each value
        # is a JSON array that has a comma in place of its closing bracket.
        self.logprobs: dict[str, bytearray] = {}


class OpenAIReply(ABC):
    REPEATS_LOGPROBS = False  # A stream sends each once, so a decoder that resumes it needs no earlier ones.
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    # The fast path: what `_content` encodes to for a token that has only content, or only reasoning.
    PLAIN_CONTENT: ClassVar[bytes]
    PLAIN_REASONING: ClassVar[bytes] = b""

    def __init__(self, body: OpenAIGenerationRequest, generation: Generation) -> None:
        self._generation = generation
        self._index = {choice: index for index, choice in enumerate(generation.choices)}
        self._choices_opened = 0
        self._with_logprobs = generation.request.sampling.logprobs is not None
        self._with_ids = bool(body.return_token_ids)
        options = body.stream_options
        self._with_usage = bool(options and options.include_usage)
        self._with_running_usage = bool(options and options.include_usage and options.continuous_usage_stats)
        self._plain = not (self._with_logprobs or self._with_running_usage)
        if self._with_ids and sum(len(one.prompt) for one in generation.choices) > MAX_RETURNED_PROMPT_IDS:
            message = f"the choices' prompts pass the limit of {MAX_RETURNED_PROMPT_IDS} returned token ids"
            raise ApiError(400, message, param="return_token_ids")
        self._header: JsonObject = {
            "id": f"{self.ID_PREFIX}-{generation.id}",
            "created": generation.created,
            "model": generation.model_name,
        }
        self._chunk_header = self._header | {"object": self.CHUNK_OBJECT}
        if self._with_usage:
            self._chunk_header["usage"] = None
        start = b'data: %b,"choices":[{' % encode(self._chunk_header)[:-1].replace(b"%", b"%%")
        end = b',"index":%d,"logprobs":null,"finish_reason":null%b}]}\n\n'
        self._content_event = start + self.PLAIN_CONTENT + end
        self._reasoning_event = start + self.PLAIN_REASONING + end

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        """Encodes each choice as it ends, since one call of the encoder keeps every other thread waiting."""
        envelope = self._header | {"object": self.WHOLE_OBJECT, "usage": self._usage()} | self._once()
        body = BytesIO()
        body.write(b'%b,"choices":[' % encode(envelope)[:-1])
        unwritten = deque(self._generation.choices)
        outputs: dict[Choice, ChoiceOutput] = {}
        for delta in deltas:
            if (output := outputs.get(delta.choice)) is None:
                output = outputs[delta.choice] = ChoiceOutput(delta)
            self._add(output, delta)
            if delta.finish_reason is None:
                continue
            while unwritten and unwritten[0] in outputs and outputs[unwritten[0]].last.finish_reason:
                body.write(encode(self._choice(outputs.pop(unwritten.popleft()))))
                body.write(b"," if unwritten else b"]}")
        assert not unwritten  # Each choice's last delta has a finish reason.
        return body.getvalue()

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """Each token gets an event of its own."""
        events = []
        plain, index = self._plain, self._index
        for delta in deltas:
            parts = delta.parts
            ids = b',"token_ids":[%d]' % delta.token if self._with_ids else b""
            if not (plain and delta.position) or delta.finish_reason:
                events.append(self._events_of(delta))
            elif not parts:
                events.append(self._content_event % (encode(delta.text), index[delta.choice], ids))
            elif len(parts) == 1 and type(part := parts[0]) is Reasoning:
                text = encode(part.text)
                events.append(self._reasoning_event % (text, text, index[delta.choice], ids))
            else:
                events.append(self._events_of(delta))
        return b"".join(events)

    def last_events(self) -> bytes:
        usage = self._chunk_header | {"choices": [], "usage": self._usage()}
        return (event(encode(usage)) if self._with_usage else b"") + event(b"[DONE]")

    def _opening(self, index: int) -> list[JsonObject]:
        """The chunks that a stream sends for a choice before its first token."""
        return []

    def _once(self) -> JsonObject:
        """The fields beside `choices` that only a whole reply and a stream's first opening chunk have."""
        return {}

    @abstractmethod
    def _content(self, output: ChoiceOutput) -> JsonObject:
        """The fields of a choice that hold its text and its calls."""

    @abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, list[object]]:
        """What a token adds to each of the arrays in its choice's `logprobs`."""

    def _prompt_logprobs(self, choice: Choice) -> JsonObject:
        """The field with the scores of a choice's prompt, if the request has asked for it."""
        generation, sampling = self._generation, self._generation.request.sampling
        if sampling.prompt_logprobs is None:
            return {}
        first = generation.choices[self._index[choice] // sampling.n * sampling.n]
        places = prompt_logprobs(first, sampling.prompt_logprobs, generation.tokenizer)
        return {"prompt_logprobs": Raw(b"[%b]" % b",".join(map(encode, places)))}

    def _events_of(self, delta: Delta) -> bytes:
        events = []
        # OpenAI's client needs the choices to open in order, but their first tokens can come in any.
        while (index := self._choices_opened) <= self._index[delta.choice]:
            for opening in self._opening(index):
                chunk = self._chunk(opening, self._generation.choices[index], 0)
                events.append(event(encode(chunk if index else chunk | self._once())))
            self._choices_opened += 1
        self._add(output := ChoiceOutput(delta), delta)
        tokens = min(delta.position + 1, delta.choice.token_count)  # An echo alone counts no token.
        events.append(event(encode(self._chunk(self._choice(output), delta.choice, tokens))))
        return b"".join(events)

    def _chunk(self, body: JsonObject, choice: Choice, output_tokens: int) -> JsonObject:
        chunk = self._chunk_header | {"choices": [body]}
        if self._with_running_usage:  # As in vLLM, it counts the chunk's own choice only.
            chunk["usage"] = _token_counts(len(choice.prompt), output_tokens)
        return chunk

    def _add(self, output: ChoiceOutput, delta: Delta) -> None:
        output.last = delta
        if delta.text:
            output.texts.append(delta.text)
        for part in delta.parts:
            if isinstance(part, Reasoning):
                output.thoughts.append(part.text)
            elif not isinstance(part, str):
                output.calls.append(part)
        if self._with_ids and delta.choice.token_count:
            output.tokens.append(delta.token)
        if self._with_logprobs:
            for name, values in self._logprobs(delta).items():
                if (array := output.logprobs.get(name)) is None:
                    array = output.logprobs[name] = bytearray(b"[")
                array += encode(values)[1:-1] + b","

    def _choice(self, output: ChoiceOutput) -> JsonObject:
        last = output.last
        body = self._content(output)
        body["index"] = self._index[last.choice]
        for array in output.logprobs.values():
            array[-1:] = b"]"
        body["logprobs"] = {name: Raw(array) for name, array in output.logprobs.items()} or None
        body["finish_reason"] = finish_reason(last)
        if last.finish_reason is not None:
            body["stop_reason"] = last.stop_reason
        if self._with_ids:
            body["token_ids"] = output.tokens
            if output.first.position == 0:
                body["prompt_token_ids"] = list(last.choice.prompt)
        return body

    def _usage(self) -> JsonObject:
        usage = self._generation.usage()
        details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
        return _token_counts(usage.prompt_tokens, usage.output_tokens) | details


def _token_counts(prompt: int, output: int) -> JsonObject:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
