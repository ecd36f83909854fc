"""An exchange's rows, moved by one process that holds all tokens, so nothing is signalled or awaited."""

import math

import torch

from shunter.bench.ops.exchange import Exchange
from shunter.bench.peers.timing import BEYOND_CACHES, LAUNCHES, TORCH, median_us, replayed_us
from shunter.bench.report import Peer


def time_peers(case: Exchange, device: str) -> list[Peer]:
    tokens, block = case.ranks * case.tokens, math.gcd(case.hidden, 128)
    values = torch.randn(tokens, case.hidden, dtype=torch.bfloat16, device=device)
    results = torch.randn(tokens * case.top_k, case.hidden, dtype=torch.bfloat16, device=device)
    weights, experts = torch.rand(tokens, case.experts, device=device).topk(case.top_k)
    pairs = torch.arange(tokens * case.top_k, device=device)
    steps = max(1, min(LAUNCHES, 8 * BEYOND_CACHES // results.nbytes)) if device == "cuda" else 1

    def launch_all() -> None:
        for _ in range(steps):
            blocks = values.view(tokens, -1, block)
            scales = blocks.abs().amax(2, keepdim=True).float() / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn).view(tokens, -1).view(torch.int64)
            order = experts.flatten().argsort(stable=True)
            sources = order // case.top_k
            codes.index_select(0, sources), scales.index_select(0, sources)
            rows = torch.empty_like(order).scatter_(0, order, pairs)
            gathered = results.index_select(0, rows).view(tokens, case.top_k, -1)
            torch.bmm(weights.to(torch.bfloat16).unsqueeze(1), gathered)

    us = median_us(launch_all) if device == "cpu" else replayed_us(launch_all)
    return [Peer("a PyTorch permutation", us / steps, TORCH)]
