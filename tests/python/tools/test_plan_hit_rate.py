"""`shunter plan --prefix-cache-hit-rate`"""

import pytest

from plans import layout_of, planned, printed
from shunter import InvalidInput

AGENTS = ("qwen3-30b-fp8", "--gpus", 2, "--traffic", "30000:300")


def test_hits_spare_the_prefill_of_cached_tokens_but_not_the_attention_to_them():
    plans = [planned(*AGENTS, "--prefix-cache-hit-rate", rate) for rate in (0, 0.9)]
    cold, warm = (layout_of(plan, 1, 1) for plan in plans)
    assert 5 < warm["prefill"]["requests_per_second"] / cold["prefill"]["requests_per_second"] < 10
    assert warm["combined"]["requests_per_second"] > 2 * cold["combined"]["requests_per_second"]
    assert warm["decode"]["requests_per_second"] == cold["decode"]["requests_per_second"]
    assert plans[1]["prefix_cache_hit_rate"] == 0.9
    assert any("90.0% of each prompt" in caveat for caveat in plans[1]["caveats"])


@pytest.mark.parametrize("rate", [-0.1, 1, 95, "nan"])
def test_a_hit_rate_that_is_no_share_is_refused(rate):
    with pytest.raises(InvalidInput, match="--prefix-cache-hit-rate"):
        printed(*AGENTS, "--prefix-cache-hit-rate", rate)
