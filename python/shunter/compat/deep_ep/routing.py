"""Normal mode's arithmetic on expert ids. Nothing here indexes with an id that it has not bounded."""

import torch

from shunter._core import InvalidInput
from shunter.ep.layout import SCALE_BLOCK
from shunter.ep.tensors import describe, require_tensor


def _bounded(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """Returns the ids as int64, with `experts` in place of -1 and of anything else out of range."""
    if ids.dtype not in (torch.int64, torch.int32):
        raise InvalidInput(f"topk_idx must be of torch.int64 or torch.int32, but is {describe(ids)}")
    return ids.long().masked_fill((ids < 0) | (ids >= experts), experts)


def count_choices(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """[experts] of int32: how often each is chosen. Unlike torch.bincount, it does not wait for the GPU."""
    bins = _bounded(ids, experts).flatten()
    counts = bins.new_zeros(experts + 1, dtype=torch.int32)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[:experts]


def token_in_rank(ids: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
    """[T, ranks] of bool: which ranks hold one of a token's experts."""
    bounded = _bounded(ids, experts)
    owners = (bounded // -(-experts // ranks)).masked_fill_(bounded == experts, ranks)
    marks = ids.new_zeros((len(ids), ranks + 1), dtype=torch.bool)
    return marks.scatter_(1, owners, True)[:, :ranks].contiguous()


def rank_choices(in_rank: torch.Tensor, width: int) -> torch.Tensor:
    """[T, width] of int32: each token's ranks, once each, and then -1."""
    ranks = torch.arange(in_rank.shape[1], dtype=torch.int32, device=in_rank.device)
    return ranks.expand_as(in_rank).masked_fill(~in_rank, -1).topk(width).values.contiguous()


def invalid_choices(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """[T, K] of bool: which ids are out of range."""
    return (ids < -1) | (ids >= experts)


def find_invalid_expert(ids: torch.Tensor, experts: int) -> str | None:
    """Describes the first id that is out of range. It waits for the GPU."""
    invalid = invalid_choices(ids, experts).nonzero()
    if len(invalid) == 0:
        return None
    token, choice = invalid[0].tolist()
    return f"token {token} chose expert {int(ids[token, choice])} of {experts}, and that choice went nowhere"


def pack_tags(
    ids: torch.Tensor, weights: torch.Tensor | None, tokens: int, experts: int, device: torch.device
) -> torch.Tensor:
    """[T, 8 * K] of uint8: K int32 ids, then K float32 weights."""
    shape = (tokens, ids.shape[1])
    require_tensor("topk_idx", ids, shape, ids.dtype, device)
    bounded = _bounded(ids, experts)
    words = ids.new_zeros((tokens, 2, shape[1]), dtype=torch.int32)
    words[:, 0] = bounded.masked_fill_(bounded == experts, -1)
    if weights is not None:
        require_tensor("topk_weights", weights, shape, torch.float32, device)
        words[:, 1] = weights.view(torch.int32)
    return words.flatten(1).view(torch.uint8)


def unpack_tags(tags: torch.Tensor, first_expert: int, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Local ids and their weights, each [N, K]. Other ranks' experts get -1 and 0."""
    ids, weights = tags.view(torch.int32).chunk(2, dim=1)
    local = ids - first_expert
    elsewhere = (local < 0) | (local >= experts)
    return local.masked_fill_(elsewhere, -1), weights.view(torch.float32).masked_fill(elsewhere, 0)


def widen_scales(scales: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """[T, B] of float32. Dispatch only copies the bits, so packed exponents can travel there too."""
    tokens, blocks = len(values), -(-values.shape[1] // SCALE_BLOCK)
    columns = scales[:, None] if scales.ndim == 1 else scales
    if not (
        columns.ndim == 2
        and len(columns) == tokens
        and columns.shape[1] <= blocks
        and columns.dtype in (torch.float32, torch.int32)
    ):
        raise InvalidInput(
            f"the scales must be [{tokens}, up to {blocks}] of float32 or int32, but are {describe(scales)}"
        )
    words = torch.nn.functional.pad(columns.view(torch.int32), (0, blocks - columns.shape[1]))
    return words.contiguous().view(torch.float32)


def narrow_scales(received: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `widen_scales`."""
    words = received.view(like.dtype)
    return (words[:, 0] if like.ndim == 1 else words[:, : like.shape[1]]).contiguous()
