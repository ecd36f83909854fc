"""A choice's deltas give its reasoning, content and calls in the order in which the model wrote them."""

import random
from itertools import groupby, pairwise
from types import SimpleNamespace

import pytest

from shunter import SamplingParams
from shunter.generation.choice import Choice
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.tool_calls.formats import CALL_FORMATS
from shunter.text.tool_calls.tools import read_tools
from tool_call_texts import WEATHER, hermes

CALL = hermes([("weather", {"city": "Oslo"})])
TEXT = f"<think>Hm.</think>Before.{CALL}Between.{CALL}After. Be"
CALL_PARTS = [("CallOpened", ""), ("ArgumentText", '{"city": "Oslo"}'), ("CallClosed", "")]
START = [("Reasoning", "Hm."), ("str", "Before."), *CALL_PARTS]
WHOLE = [*START, ("str", "Between."), *CALL_PARTS, ("str", "After. Be")]


def deltas_of(pieces, stop, one_call):
    """Token i spells `pieces[i]`, and the last one reaches max_tokens."""
    tokenizer = SimpleNamespace(
        token_bytes=lambda token: pieces[token].encode(), special_ids=frozenset(), token_id=lambda text: None
    )
    tokenizer.token_texts = {}
    spec = OutputSpec(
        may_reason=True, calls=CALL_FORMATS["hermes"], tools=read_tools([WEATHER]), one_call=one_call
    )
    choice = Choice([0], SamplingParams(stop=stop), None, tokenizer, spec)
    for token in range(len(pieces)):
        finish = "length" if token == len(pieces) - 1 else None
        yield (
            delta := choice.advance(SimpleNamespace(token=token, finish=finish, cached_tokens=0, logprob=0))
        )
        if delta.finish_reason:
            return


@pytest.mark.parametrize(
    ("stop", "one_call", "expected"),
    [
        (None, False, WHOLE),
        (["Hm", "Oslo", "Best"], False, WHOLE),  # The last is held back until the end.
        ("ween", False, [*START, ("str", "Bet")]),
        (None, True, START),
    ],
)
def test_parts_keep_their_order_however_the_text_is_cut(stop, one_call, expected):
    source = random.Random(0)
    for count in range(40):
        cuts = sorted(source.sample(range(1, len(TEXT)), count))
        pieces = [TEXT[start:end] for start, end in pairwise([0, *cuts, len(TEXT)])]
        parts = []
        for delta in deltas_of(pieces, stop, one_call):
            own = delta.parts or [delta.text]
            assert "".join(part for part in own if isinstance(part, str)) == delta.text
            parts += [part for part in own if part != ""]
        runs = [
            (kind.__name__, "".join(part if kind is str else getattr(part, "text", "") for part in run))
            for kind, run in groupby(parts, type)
        ]
        assert runs == expected, pieces
