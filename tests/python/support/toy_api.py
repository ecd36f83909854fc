"""`shunter`, with one more API. Its requests, events, errors and key header all differ from OpenAI's."""

import msgspec
from msgspec.json import encode

from shunter import SamplingParams
from shunter.api.neutral.adapter import Api, GenerationRoute, QueryRoute
from shunter.api.neutral.events import ArgumentText, CallClosed, CallOpened, Reasoning, finish_reason
from shunter.api.neutral.request import Conversation, GenerationRequest
from shunter.api.registry import APIS
from shunter.cli import main
from shunter.http import sse
from shunter.http.bodies import decode_json
from shunter.http.errors import ErrorFormat
from shunter.text.messages import Message


def named_event(name, data):
    return b"event: %b\n%b" % (name.encode(), sse.event(encode(data)))


def blocks(deltas):
    """Yields a kind and a text for each part of the output."""
    for part in (part for delta in deltas for part in delta.parts or [delta.text]):
        match part:
            case Reasoning(text):
                yield "thought", text
            case CallOpened(_, name):
                yield "call", name
            case ArgumentText(text):
                yield "arguments", text
            case CallClosed():
                yield "called", ""
            case text if text:
                yield "say", text


class ToyReply:
    def __init__(self, generation):
        self._generation = generation
        self._last = None

    def whole(self, deltas):
        self._last = deltas[-1]
        return encode({"blocks": list(blocks(deltas)), "summary": self._summary()})

    def events(self, deltas):
        opening = b"" if self._last else named_event("begin", self._generation.model_name)
        self._last = deltas[-1]
        return opening + b"".join(named_event(*block) for block in blocks(deltas))

    def last_events(self):
        return named_event("summary", self._summary())

    def _summary(self):
        usage = self._generation.usage()
        return {"why": finish_reason(self._last), "read": usage.prompt_tokens, "written": usage.output_tokens}


class ToyBody(msgspec.Struct, rename={"model": "who"}):
    question: str
    model: str | None = None
    functions: list[str] = []  # OpenAI's APIs refuse a field of this name.
    budget: int | None = None
    live: bool = False
    endless: bool = False

    def to_request(self):
        sampling = SamplingParams(max_tokens=self.budget, temperature=0, ignore_eos=self.endless)
        return GenerationRequest(input=self._conversation(), sampling=sampling, stream=self.live)

    def reply(self, generation):
        return ToyReply(generation)

    def answer(self, model):
        return {"size": len(model.encode(self._conversation().render(model), add_special_tokens=False))}

    def _conversation(self):
        tools = [{"function": {"name": name}} for name in self.functions]
        return Conversation(messages=[Message("user", self.question)], tools=tools)


def parse(body):
    return decode_json(body, ToyBody)


def fault(error):
    return {"fault": error.status, "because": error.message}


TOY_API = Api(
    routes=[GenerationRoute("/toy/ask", parse), QueryRoute("/toy/size", parse)],
    errors=ErrorFormat(
        body=lambda error: encode(fault(error)), event=lambda error: named_event("fault", fault(error))
    ),
    key_header="X-Api-Key",
)

if __name__ == "__main__":
    APIS.append(TOY_API)
    main()
