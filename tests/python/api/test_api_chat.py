"""The chat adapter's stream, from neutral events in orders that a running engine gives only by chance."""

import io
from itertools import permutations

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from serving import read_events
from shunter.api.chat.request import ChatRequest
from shunter.api.neutral.events import Choice, Delta, Generation


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_openai_client_assembles_choices_that_start_in_any_order(order):
    body = ChatRequest(messages=[], n=3, stream=True)
    request = body.to_request()
    choices = [Choice([0], request.sampling, None, None) for _ in order]
    reply = body.reply(Generation(request=request, choices=choices, model_name="m", tokenizer=None))
    state = ChatCompletionStreamState()
    for index in order:
        delta = Delta(choices[index], 0, 0, f"text {index}", 0, 0.0, None, "stop", None)
        for chunk in read_events(io.BytesIO(reply.events([delta]))):
            state.handle_chunk(ChatCompletionChunk(**chunk))
    messages = [choice.message for choice in state.current_completion_snapshot.choices]
    assert [(it.role, it.content) for it in messages] == [("assistant", f"text {i}") for i in range(3)]
