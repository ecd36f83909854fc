"""Other libraries, timed on the same shapes and in the same way. They need PyTorch."""

import importlib.util
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from shunter import _core
from shunter.bench.exchange_cases import Exchange, Figures
from shunter.bench.op_cases import Attention
from shunter.bench.report import Machine, Peer, Result

BEYOND_CACHES = 512 << 20
LAUNCHES = 32
REPLAYS = 11


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise _core.InvalidInput("--peers times PyTorch, but torch is not installed")


def attention_beside_peer(case: Attention, machine: Machine) -> Result:
    require_torch()
    if case.new_tokens not in (1, case.context):
        raise _core.InvalidInput(
            f"the peer takes 1 new token or the whole context of {case.context}, not {case.new_tokens}"
        )
    return replace(case.measure(machine), live_peer=torch_attention(case, machine.device))


def torch_attention(case: Attention, device: str) -> Peer:
    """Over an unpaged cache, which is the easier job."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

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
        return Peer("PyTorch, unpaged", median_us(launch_all) / LAUNCHES)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return Peer("cuDNN, unpaged", replayed_us(launch_all) / LAUNCHES)


def exchange_beside_peer(case: Exchange, machine: Machine) -> Result | Figures:
    require_torch()
    result = case.measure(machine)
    if isinstance(result, Figures):
        return result
    return replace(result, live_peer=torch_permutation(case, machine.device))


def torch_permutation(case: Exchange, device: str) -> Peer:
    """The same rows moved by one process that holds all ranks' tokens, so nothing is signalled or awaited."""
    import torch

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

    return Peer("a PyTorch permutation", (median_us if device == "cpu" else replayed_us)(launch_all) / steps)


def replayed_us(launch: Callable[[], None]) -> float:
    import torch

    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return median_us(replay)


def median_us(work: Callable[[], None]) -> float:
    times = []
    for _ in range(REPLAYS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
