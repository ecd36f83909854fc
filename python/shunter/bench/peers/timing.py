"""Times PyTorch code in the way that src/bench times an op."""

import statistics
import time
from collections.abc import Callable

import torch

BEYOND_CACHES = 512 << 20
LAUNCHES = 32
REPLAYS = 11
TORCH = f"torch {torch.__version__}"


def replayed_us(launch: Callable[[], None]) -> float:
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return median_us(replay)


def median_us(work: Callable[[], object], repeats: int = REPLAYS) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
