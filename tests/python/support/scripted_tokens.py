"""Chat replies that are fed tokens by a test, with no engine. Each token is the byte of the same number."""

import json
from types import SimpleNamespace

from shunter.api.chat.request import ChatRequest
from shunter.api.neutral.events import Choice, Generation
from shunter.http.bodies import decode_json
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.tool_calls.formats import CALL_FORMATS
from shunter.text.tool_calls.tools import read_tools
from tool_call_texts import WEATHER, hermes

CALL = hermes([("weather", {"city": "Oslo"})])
TEXT = f'<think>100% "é€"\n\nso.</think>\n\nTwo %s calls.{CALL}{CALL}'.encode()
SPEC = OutputSpec(may_reason=True, calls=CALL_FORMATS["hermes"], tools=read_tools([WEATHER]))


class ByteTokenizer:
    special_ids = frozenset()

    def __init__(self):
        self.token_texts = {}

    def token_bytes(self, token):
        return bytes([token])

    def token_id(self, text):
        return None


def chat(identity="a" * 32, prompt=(7, 8, 9), **fields):
    """The generation and the reply of a request with these fields."""
    body = decode_json(json.dumps({"messages": []} | fields).encode(), ChatRequest)
    request, tokenizer = body.to_request(), ByteTokenizer()
    choices = [Choice(prompt, request.sampling, None, tokenizer, SPEC) for _ in range(request.sampling.n)]
    generation = Generation(
        request=request, choices=choices, model_name="5%b", tokenizer=tokenizer, id=identity, created=12
    )
    return generation, body.reply(generation)


def output(token, *, last=False, request=0):
    """Stands in for the engine's Output."""
    return SimpleNamespace(
        request=request,
        token=token,
        finish="length" if last else None,
        logprob=-1.0,
        top_logprobs=[(65, -0.5), (200, -2.0)],
        cached_tokens=0,
        queued_seconds=0.0,
        in_prompt=False,
        next_drafts=None,
    )


def recite(*arguments, n=2, **fields):
    """A reply, and the deltas of `n` choices that each say TEXT."""
    generation, reply = chat(*arguments, n=n, **fields)
    return reply, [
        choice.advance(output(token, last=place == len(TEXT)))
        for place, token in enumerate(TEXT, 1)
        for choice in generation.choices
    ]
