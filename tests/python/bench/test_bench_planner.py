"""Tests `shunter bench planner` at a small size."""

import pytest

from shunter import InvalidInput
from shunter.bench.engine.planner import Planner
from shunter.bench.report import Machine

HOST = Machine("cpu", "a host", 1)


def test_the_ranks_are_full_and_every_guided_request_gets_a_mask_in_each_step():
    figures = (
        Planner(dp_ranks=8, requests_each=64, arrivals=5, system_tokens=3200, steps=40).measure(HOST).values
    )
    assert 0.95 * 8 * 64 < figures["tokens"] <= 8 * 64
    assert figures["masks"] == pytest.approx(figures["tokens"] / 10, rel=0.1)
    assert figures["cached_percent"] == pytest.approx(100 * 3200 / 3400)
    assert figures["engine_loop_ms"] > 0


@pytest.mark.parametrize(
    ("case", "cause"),
    [(Planner(arrivals=10_000), "too many"), (Planner(system_tokens=1 << 20), "the limit is")],
)
def test_a_case_that_cannot_run_is_refused(case, cause):
    with pytest.raises(InvalidInput, match=cause):
        case.measure(HOST)
