"""Makes transformers choose the other expert wherever rounding could have.

A token whose last choice is nearly a tie may get another expert from any engine that rounds. That is rare, so
one rounded run of transformers says little of the error that it brings. These two contexts measure it.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import topk

# A tie is near within this many times the scores' mean rounding error.
REACH = 8


@contextmanager
def _choosing_by(choose):
    """Routers choose groups and experts with `topk`, and indexers keys. Nothing else in a model calls it."""

    def patched(scores, k, dim=-1, sorted=True):
        assert dim == -1
        return torch.return_types.topk(choose(scores, k))

    with patch.object(torch, "topk", patched), patch.object(torch.Tensor, "topk", patched):
        yield


@contextmanager
def recorded_routing():
    """Yields a list that gets the scores of every choice. It stays empty for a dense model."""
    recorded = []

    def choose(scores, k):
        recorded.append(scores.float())
        return topk(scores, k)

    with _choosing_by(choose):
        yield recorded


def swapped_near_ties(rounded):
    """For a float32 run. `rounded` is what `recorded_routing` gave for its tokens at a lower precision."""
    rounded = iter(rounded)

    def choose(scores, k):
        other = next(rounded)
        if k == scores.shape[-1]:
            return topk(scores, k)
        best, indices = topk(scores, k + 1)
        noise = (other.gather(-1, indices) - best).abs().nan_to_num(0).mean(-1)  # Masked keys score -inf.
        near = best[..., k - 1] - best[..., k] < REACH * noise.clamp(min=noise.median())
        indices[..., k - 1] = torch.where(near, indices[..., k], indices[..., k - 1])
        return scores.gather(-1, indices[..., :k]), indices[..., :k]

    return _choosing_by(choose)
