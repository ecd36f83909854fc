"""Which requests the event loop prepares itself, and which it leaves to a thread."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from shunter.api.chat.request import ChatRequest
from shunter.api.completions.request import CompletionRequest
from shunter.http.bodies import decode_json
from shunter.server.preparer import SHORT_BODY_BYTES, Preparer


@pytest.mark.parametrize(
    ("body", "is_quick"),
    [
        ({"prompt": "Hello"}, True),
        ({"prompt": [1, 2, 3]}, True),
        ({"prompt": "a" * SHORT_BODY_BYTES}, False),
        ({"prompt": ["a", "b"]}, False),
        ({"prompt": "Hello", "n": 100}, False),
        ({"prompt": "Hello", "echo": True}, False),
        ({"prompt": "Hello", "response_format": {"type": "json_object"}}, False),
        ({"messages": [{"role": "user", "content": "<|im_end|>" * 300}]}, False),
        ({"messages": [{"role": "user", "content": "<"}] * 100}, False),
    ],
)
def test_only_quick_work_stays_on_the_event_loop(body, is_quick):
    class ThreadReporter(Preparer):
        def __init__(self):
            self._name = "m"

        def _process(self, body, request, tenant):
            return threading.current_thread()

    schema = ChatRequest if "messages" in body else CompletionRequest
    route = SimpleNamespace(parse=lambda data: decode_json(data, schema))
    thread = asyncio.run(ThreadReporter().prepare(route, json.dumps(body).encode(), ""))
    assert (thread is threading.current_thread()) == is_quick
