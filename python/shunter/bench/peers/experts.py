"""The two grouped GEMMs of an experts case. Peers leave out the activation between them."""

import importlib.metadata
import importlib.util
from collections.abc import Callable

import torch

from shunter.bench.ops.kernels import Experts
from shunter.bench.peers.timing import BEYOND_CACHES, LAUNCHES, TORCH, median_us, replayed_us
from shunter.bench.report import Peer
from shunter.model_info.formats import Format

BLOCK = 128

Launch = Callable[[], object]
Gemm = Callable[[Experts, int, int, str], Launch]  # It makes operands with so many inputs and outputs.


def time_peers(case: Experts, device: str) -> list[Peer]:
    if device == "cpu" or case.format != Format.FP8:
        return [Peer("PyTorch's batched GEMM in BF16", _time(_torch_bf16, case, device), TORCH)]
    peers = [Peer("PyTorch's grouped GEMM, scaled by rows", _time(_torch_fp8, case, device), TORCH)]
    if importlib.util.find_spec("deep_gemm") is not None:
        peers.append(Peer("DeepGEMM", _time(_deep_gemm, case, device), _version_of("deep_gemm")))
    return peers


def _version_of(module: str) -> str:
    """Names the distribution too, since DeepGEMM is published under several names."""
    names = importlib.metadata.packages_distributions().get(module, [])
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names) or "version unknown"


def _time(gemm: Gemm, case: Experts, device: str) -> float:
    count = min(1 + BEYOND_CACHES // (3 * case.experts * case.hidden * case.inner), LAUNCHES)
    copies = [
        (gemm(case, case.hidden, 2 * case.inner, device), gemm(case, case.inner, case.hidden, device))
        for _ in range(count)
    ]

    def launch_all() -> None:
        for launch in range(LAUNCHES):
            for product in copies[launch % count]:
                product()

    return (median_us(launch_all) if device == "cpu" else replayed_us(launch_all)) / LAUNCHES


def _draw(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


def _codes(device: str, *shape: int) -> torch.Tensor:
    return (100 * _draw(device, *shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def _torch_bf16(case: Experts, inputs: int, outputs: int, device: str) -> Launch:
    rows = _draw(device, case.experts, case.tokens_each, inputs)
    weights = _draw(device, case.experts, outputs, inputs)
    return lambda: torch.bmm(rows, weights.mT)


def _torch_fp8(case: Experts, inputs: int, outputs: int, device: str) -> Launch:
    rows = _codes(device, case.experts * case.tokens_each, inputs)
    weights = _codes(device, case.experts, outputs, inputs)
    scales = torch.rand(len(rows), device=device), torch.rand(case.experts, outputs, device=device)
    ends = case.tokens_each * torch.arange(1, case.experts + 1, dtype=torch.int32, device=device)
    return lambda: torch._scaled_grouped_mm(rows, weights.mT, *scales, offs=ends, out_dtype=torch.bfloat16)


def _deep_gemm(case: Experts, inputs: int, outputs: int, device: str) -> Launch:
    """DeepGEMM runs in its masked layout, with PDL on and the scales already as it wants them."""
    import deep_gemm

    deep_gemm.set_pdl(True)
    room = -(-case.tokens_each // BLOCK) * BLOCK
    row_scales = torch.rand(case.experts, room, inputs // BLOCK, device=device)
    rows = _codes(device, case.experts, room, inputs), deep_gemm.get_mn_major_tma_aligned_tensor(row_scales)
    weight_scales = torch.rand(case.experts, outputs // BLOCK, inputs // BLOCK, device=device)
    weights = _codes(device, case.experts, outputs, inputs), weight_scales
    out = _draw(device, case.experts, room, outputs)
    counts = torch.full([case.experts], case.tokens_each, dtype=torch.int32, device=device)
    return lambda: deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(rows, weights, out, counts, case.tokens_each)
