"""Attention over an unpaged cache, which is the easier job."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shunter.bench.ops.kernels import Attention
from shunter.bench.peers.timing import BEYOND_CACHES, LAUNCHES, TORCH, median_us, replayed_us
from shunter.bench.report import Peer


def time_peers(case: Attention, device: str) -> list[Peer]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, case.head_dim, dtype=torch.bfloat16, device=device)

    queries = draw(case.sequences, case.heads, case.new_tokens)
    caches = [draw(2, case.sequences, case.kv_heads, case.context)]
    caches += [caches[0].clone() for _ in range(min(BEYOND_CACHES // caches[0].nbytes, LAUNCHES - 1))]

    def launch_all() -> None:
        for launch in range(LAUNCHES):
            keys, values = caches[launch % len(caches)]
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=case.new_tokens > 1, enable_gqa=True
            )

    if device == "cpu":
        return [Peer("PyTorch, unpaged", median_us(launch_all) / LAUNCHES, TORCH)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        version = f"cuDNN {torch.backends.cudnn.version()} in {TORCH}"
        return [Peer("cuDNN, unpaged", replayed_us(launch_all) / LAUNCHES, version)]
