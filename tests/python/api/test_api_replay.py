"""A reply is a function of its generation's id and time, and of its tokens. Resuming a stream needs that."""

import io
import json
import random
from itertools import pairwise

import pytest

from scripted_tokens import TEXT, recite
from serving import read_events
from shunter.http.errors import ApiError

USAGE = {"include_usage": True, "continuous_usage_stats": True}


def chunks_of(**fields):
    reply, deltas = recite(stream=True, **fields)
    return list(read_events(io.BytesIO(reply.events(deltas) + reply.last_events())))[:-1]


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2, "stream_options": USAGE}])
def test_a_replay_gives_the_same_bytes_in_any_batches(fields):
    def stream(seed):
        reply, deltas = recite(stream=True, **fields)
        cuts = [0, *sorted(random.Random(seed).sample(range(1, len(deltas)), seed)), len(deltas)]
        return b"".join(reply.events(deltas[start:end]) for start, end in pairwise(cuts))

    assert len({stream(seed) for seed in (0, 1, 30, 300)}) == 1


def test_call_ids_differ_between_calls_choices_and_requests_but_not_replays():
    def call_ids(identity):
        reply, deltas = recite(identity)
        choices = json.loads(reply.whole(deltas))["choices"]
        return [call["id"] for choice in choices for call in choice["message"]["tool_calls"]]

    assert call_ids("a" * 32) == call_ids("a" * 32)
    assert len({*call_ids("a" * 32), *call_ids("b" * 32)}) == 8


@pytest.mark.parametrize("ids", [False, True])
def test_the_preformatted_events_equal_those_of_the_general_path(ids):
    general = chunks_of(stream_options=USAGE, return_token_ids=ids)
    for chunk in general[:-1]:
        chunk["usage"] = None
    assert chunks_of(stream_options={"include_usage": True}, return_token_ids=ids) == general
    thoughts = [chunk["choices"][0]["delta"].get("reasoning", "") for chunk in general[1:-1:2]]
    assert "".join(thoughts) == '100% "é€"\n\nso.'


def test_continuous_usage_counts_the_chunks_own_choice():
    *chunks, last = chunks_of(stream_options=USAGE)
    for index in range(2):
        assert [chunk["usage"] for chunk in chunks if chunk["choices"][0]["index"] == index] == [
            {"prompt_tokens": 3, "completion_tokens": count, "total_tokens": 3 + count}
            for count in range(len(TEXT) + 1)
        ]
    assert last["usage"]["completion_tokens"] == 2 * len(TEXT)
    assert not any("usage" in chunk for chunk in chunks_of(stream_options={"continuous_usage_stats": True}))


def test_a_chat_has_its_prompt_ids_at_the_top_and_in_its_first_chunk_only():
    reply, deltas = recite(return_token_ids=True)
    assert json.loads(reply.whole(deltas))["prompt_token_ids"] == [7, 8, 9]
    first, *rest = chunks_of(return_token_ids=True)
    assert first["prompt_token_ids"] == [7, 8, 9]
    assert not any("prompt_token_ids" in chunk for chunk in rest)
    with pytest.raises(ApiError, match="limit of 16777216 returned token ids"):
        recite(prompt=range(2**23 + 1), return_token_ids=True)
