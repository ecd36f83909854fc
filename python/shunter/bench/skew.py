"""Uneven load by Zipf's law, under which the nth most common item has a weight of 1 / n ** skew."""

import random
from itertools import accumulate, pairwise

from shunter._core import InvalidInput

MAX_SKEW = 8


def _cumulative_weights(items: int, skew: float) -> list[float]:
    if not 0 <= skew <= MAX_SKEW:
        raise InvalidInput(f"the skew must be from 0 to {MAX_SKEW}, but is {skew}")
    return list(accumulate(rank**-skew for rank in range(1, items + 1)))


def zipf_counts(total: int, items: int, skew: float) -> list[int]:
    """Shares `total` among the items, the most common first. Some may get none."""
    weights = _cumulative_weights(items, skew)
    ends = [0, *(round(total * weight / weights[-1]) for weight in weights)]
    return sorted((end - begin for begin, end in pairwise(ends)), reverse=True)


def zipf_sample(total: int, items: int, skew: float, source: random.Random) -> list[int]:
    """Draws `total` numbers below `items`, of which 0 is the most common."""
    return source.choices(range(items), cum_weights=_cumulative_weights(items, skew), k=total)
