"""The reply to a chat completion request."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from shunter.api.neutral.events import ArgumentText, CallOpened, Choice, Delta, Generation, Reasoning
from shunter.api.openai.logprobs import finite, token_name
from shunter.api.openai.reply import OpenAIReply
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.text.messages import JsonObject


class ChatReply(OpenAIReply):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    PLAIN_CHOICE = b'{"delta":{"content":%b},"index":%d,"logprobs":null,"finish_reason":null}'

    def __init__(self, body: OpenAIGenerationRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._streamed = generation.request.stream
        self._calls_opened: Counter[Choice] = Counter()

    def _opening(self, index: int) -> list[JsonObject]:
        # The role goes alone, as from OpenAI, whose client counts a first chunk's log-probabilities twice.
        role = {"role": "assistant", "content": ""}
        return [{"delta": role, "index": index, "logprobs": None, "finish_reason": None}]

    def _content(self, text: str, deltas: Sequence[Delta]) -> JsonObject:
        thoughts: list[str] = []
        call_parts: list[CallOpened | ArgumentText] = []
        for delta in deltas:
            for part in delta.parts:
                if isinstance(part, Reasoning):
                    thoughts.append(part.text)
                elif isinstance(part, (CallOpened, ArgumentText)):
                    call_parts.append(part)
        message: JsonObject = {} if self._streamed else {"role": "assistant"}
        if reasoning := "".join(thoughts):
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := call_parts and self._calls(deltas[0].choice, call_parts):
            message["tool_calls"] = calls
        message["content"] = None if (reasoning or calls) and not text else text
        return {"delta" if self._streamed else "message": message}

    def _calls(self, choice: Choice, parts: Sequence[CallOpened | ArgumentText]) -> list[JsonObject]:
        """In a stream, only a call's first piece has its id and name."""
        calls: dict[int, JsonObject] = {}
        texts: defaultdict[int, list[str]] = defaultdict(list)
        for part in parts:
            if isinstance(part, CallOpened):
                opening = {"id": part.id, "type": "function", "function": {"name": part.name}}
                calls[self._calls_opened[choice]] = opening
                self._calls_opened[choice] += 1
            else:
                texts[self._calls_opened[choice] - 1].append(part.text)
        for index, pieces in texts.items():
            call = calls.setdefault(index, {"function": {}})
            call["function"]["arguments"] = "".join(pieces)
            if self._streamed:
                call["index"] = index
        return [calls[index] for index in texts]

    def _logprobs(self, deltas: Sequence[Delta]) -> JsonObject:
        tokenizer = self._generation.tokenizer

        def entry(token: int, logprob: float) -> JsonObject:
            data = tokenizer.token_bytes(token) if tokenizer else b""
            return {"token": token_name(token, tokenizer), "logprob": finite(logprob), "bytes": list(data)}

        return {
            "content": [
                entry(delta.token, delta.logprob)
                | {"top_logprobs": [entry(*top) for top in delta.top_logprobs or ()]}
                for delta in deltas
            ]
        }
