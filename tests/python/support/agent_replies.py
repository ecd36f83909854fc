"""Runs an API's adapter on scripted output, with no model, and checks its JSON against a client's types."""

import json
from functools import cache
from itertools import pairwise

import httpx2
import pydantic
from hypothesis import strategies

from serving import strict_json
from shunter.api.neutral.events import (
    ArgumentText,
    CallClosed,
    CallOpened,
    Choice,
    Delta,
    Generation,
    Reasoning,
)
from shunter.http.errors import ApiError

CONTEXT, PROMPT_TOKENS, CACHED_TOKENS = 103, 100, 64
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, arguments):
    """The parts of a call, whose arguments come in two pieces."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return [
        CallOpened("functions.same:0", name),
        ArgumentText(text[:3]),
        ArgumentText(text[3:]),
        CallClosed(),
    ]


def parse(route, body):
    return route(json.dumps(body).encode())


def conversation(route, body):
    return parse(route, body).to_request().input


def turns(route, body):
    """The messages as a chat template gets them."""
    return [message.for_template() for message in conversation(route, body).messages]


def refusal(route, body):
    try:
        parse(route, body).to_request()
    except ApiError as error:
        return error
    raise AssertionError(f"{body} was accepted")


def script(route, body, tokens, finish="stop", stop_reason=None):
    """A reply and its deltas. Each token is a part or a list of parts, and an end token follows them."""
    parsed = parse(route, body)
    request = parsed.to_request()
    choice = Choice([0] * PROMPT_TOKENS, request.sampling, None, None)
    choice.token_count, choice.cached_tokens = len(tokens) + 1, CACHED_TOKENS
    deltas = []
    for position, token in enumerate([*tokens, ""]):
        parts = token if isinstance(token, list) else [token]
        text = "".join(part for part in parts if isinstance(part, str))
        ending = (finish, stop_reason) if position == len(tokens) else (None, None)
        kept = () if isinstance(token, str) else parts
        deltas.append(Delta(choice, position, position, text, 0, -0.5, [(7, -0.25)], *ending, kept))
    generation = Generation(
        request=request,
        choices=[choice],
        model_name="m",
        tokenizer=None,
        max_model_len=CONTEXT,
        id="ab" * 16,
        created=1700000000,
    )
    return parsed.reply(generation), deltas


def whole(route, body, *output, **ending):
    reply, deltas = script(route, body, *output, **ending)
    return strict_json(reply.whole(deltas))


def streamed(route, body, *output, cuts=(), **ending):
    """The bytes of the stream, from tokens that arrive in batches which end at `cuts`."""
    reply, deltas = script(route, body | {"stream": True}, *output, **ending)
    batches = pairwise([0, *sorted(cuts), None])
    return b"".join(reply.events(deltas[start:end]) for start, end in batches) + reply.last_events()


def named_events(data):
    assert data.endswith(b"\n\n")
    events = []
    for text in data.split(b"\n\n")[:-1]:
        name, payload = text.splitlines()
        events.append(strict_json(payload.removeprefix(b"data: ")))
        assert name == f"event: {events[-1]['type']}".encode()
    return events


def client_of(kind, stream):
    """An official client that opens no socket, and gets `stream` for any request."""
    response = httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=stream)
    http_client = httpx2.Client(transport=httpx2.MockTransport(lambda request: response), trust_env=False)
    return kind(base_url="http://127.0.0.1", api_key="none", http_client=http_client)


_adapter = cache(pydantic.TypeAdapter)


def validated(kind, value):
    """The clients build their objects without checking them, so a missing field would pass unseen."""
    return _adapter(kind).validate_python(value)


# Any text, with the characters that could break a byte template or an event.
texts = strategies.text('a %d%b"\\\n\r\u2028é🚃', max_size=5)


@strategies.composite
def outputs(draw, tools):
    """Tokens in any order that a parser can give, some with several parts."""
    parts = [Reasoning(text) for text in draw(strategies.lists(texts, max_size=3))]
    calls = strategies.builds(
        call, strategies.sampled_from(tools), strategies.fixed_dictionaries({"input": texts})
    )
    for run in draw(strategies.lists(strategies.lists(texts, max_size=3) | calls, max_size=4)):
        parts += run
    tokens = []
    for part in parts:
        if tokens and draw(strategies.booleans()):
            tokens[-1] = [*(tokens[-1] if isinstance(tokens[-1], list) else [tokens[-1]]), part]
        else:
            tokens.append(part)
    return tokens


def joined(tokens, kind):
    """All the text in the parts of one type."""
    parts = [part for token in tokens for part in (token if isinstance(token, list) else [token])]
    return "".join(getattr(part, "text", part) for part in parts if isinstance(part, kind))
