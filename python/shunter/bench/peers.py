"""Other libraries, timed on the same shapes and in the same way. They need PyTorch."""

import importlib.util
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from shunter import _core
from shunter.bench.op_cases import Attention
from shunter.bench.report import Machine, Peer, Result

BEYOND_CACHES = 512 << 20
LAUNCHES = 32
REPLAYS = 11


def attention_beside_peer(case: Attention, machine: Machine) -> Result:
    if importlib.util.find_spec("torch") is None:
        raise _core.InvalidInput("--peers times PyTorch's attention, but torch is not installed")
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
    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        launch_all()
        with torch.cuda.graph(graph):
            launch_all()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return Peer("cuDNN, unpaged", median_us(replay) / LAUNCHES)


def median_us(work: Callable[[], None]) -> float:
    times = []
    for _ in range(REPLAYS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
