"""A long prompt of token ids is parsed in slices, and means what a short one does."""

import json
import tracemalloc

import pytest

from shunter.api.completions import request, token_ids
from shunter.api.completions.request import CompletionRequest
from shunter.http.errors import ApiError

PROMPTS = [
    "[1,22,333,4444,5,6,7]",
    "[ 1 ,\n 22.0 , -3 , 4 ]",
    "[[1, 2, 3, 4, 5], [], [6]]",
    "[1, 2, 3, 4294967296]",
    "[1, 2, 3, 4.5]",
    '[1, 2, 3, "4"]',
    "[1, 2, [3, 4, 5, 6], 7]",
    "[[1, 2, 3], 45]",
    "[[1, 2, 3], null]",
    '[[1, 2, 3], "a, b"]',
    "[[[1, 2, 3]]]",
    "[1, 2, 3, 4,]",
    '[1, 2, 3], "prompt": 45',
    '[1, 2, 3], "best_of": 2',
]


def outcome(body):
    try:
        parsed = CompletionRequest.parse(body).to_request()
    except ApiError as error:
        return str(error)
    return list(map(list, parsed.input)), parsed.sampling


@pytest.mark.parametrize("prompt", PROMPTS)
def test_slices_change_no_prompt_and_no_error(prompt, monkeypatch):
    body = b'{"max_tokens": 3, "prompt": %b, "seed": 4}' % prompt.encode()
    expected = outcome(body)
    for size in range(1, 9):
        for module in (request, token_ids):
            monkeypatch.setattr(module, "SLICE_BYTES", size)
        assert outcome(body) == expected


@pytest.mark.parametrize("batched", [False, True])
def test_a_long_prompt_is_never_all_python_integers(batched):
    ids = list(range(100_000, 300_000))
    body = json.dumps({"prompt": [ids] if batched else ids}).encode()
    tracemalloc.start()
    try:
        (prompt,) = CompletionRequest.parse(body).to_request().input
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(prompt) == ids
    assert peak < 28 * len(ids)
