"""Sums over the ranks of a tensor-parallel group."""

from typing import Self

import torch

from shunter._core import InvalidInput
from shunter.ep import _native
from shunter.ep.group import Group
from shunter.ep.layout import SCALE_BLOCK
from shunter.ep.tensors import ROW_ALIGNMENT, address, current_stream, require_matrix


class AllReduce:
    """Every rank of the group constructs it together, and those that sum together make the same calls.

    Terms are added in float32, and all ranks get the same bits. On a GPU a call only queues kernels on the
    current stream, so it can be captured in a CUDA graph. T is a call's tokens and H is `hidden`.

    Args:
        hidden: A multiple of 8, up to 16,384.
        size: This many consecutive ranks sum together, and must be in one node. 0: the whole group.
        dtype: bfloat16, or on the CPU float32.
        one_shot_tokens: Up to this many tokens go in one shot. None: as many as make 2 MiB leave a rank.
        multicast: Lets the NVLink switch do larger sums, if it passes a check at start-up.
        timeout: Seconds, for each wait for other ranks.
        startup_timeout: For the first call. None: the group's.
    """

    def __init__(
        self,
        group: Group,
        *,
        hidden: int,
        max_tokens: int,
        size: int = 0,
        dtype: torch.dtype = torch.bfloat16,
        one_shot_tokens: int | None = None,
        multicast: bool = True,
        timeout: float = 30,
        startup_timeout: float | None = None,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise InvalidInput(f"dtype must be torch.bfloat16 or torch.float32, but is {dtype}")
        self.group = group
        self.hidden = hidden
        self.dtype = dtype
        self._native = _native.AllReduce(
            group._native,
            hidden,
            max_tokens,
            size,
            dtype == torch.float32,
            one_shot_tokens,
            multicast,
            timeout,
            startup_timeout,
        )

    def buffer(self) -> torch.Tensor:
        """[max_tokens, H]. Its first rows save a copy, as `x` or as `sum`'s `out`. A call may change it."""
        return torch.from_dlpack(self._native.buffer())

    def form_for(self, tokens: int) -> str:
        """One of "one_shot", "two_shot" and "multicast"."""
        return self._native.form_for(tokens)

    def sum(
        self, x: torch.Tensor, *, weights: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns `out`, [T, H], which may be `x` if there are no weights.

        Args:
            x: [T, H]; or with `weights`, [T * K, H], of which each token's K rows are first summed.
            weights: [T, K] of float32. A row whose weight is 0 is not read.
        """
        partial = self._partial(x, weights)
        out = self._empty(partial[0]) if out is None else out
        self._native.sum(*partial, self._rows("out", out, partial[0]), current_stream(self.group.device))
        return out

    def sum_add_norm(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        norm_weight: torch.Tensor,
        epsilon: float,
        *,
        weights: torch.Tensor | None = None,
        scale: float = 1,
        out: torch.Tensor | None = None,
        fp8_out: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Adds `scale` times the sum to `residual` in place, and returns `out`, the RMS norm of that.

        Args:
            x, weights: As in `sum`.
            residual, out: [T, H].
            norm_weight: [H] of float32.
            fp8_out: Gets `out` again, as [T, H] of float8_e4m3fn and [T, ceil(H / 128)] of float32 scales.
        """
        partial = self._partial(x, weights)
        tokens, device = partial[0], self.group.device
        out = self._empty(tokens) if out is None else out
        codes, scales = fp8_out or (None, None)
        self._native.sum_add_norm(
            *partial,
            self._rows("residual", residual, tokens),
            scale,
            address("norm_weight", norm_weight, (self.hidden,), torch.float32, device, ROW_ALIGNMENT),
            epsilon,
            self._rows("out", out, tokens),
            address(
                "the FP8 codes", codes, (tokens, self.hidden), torch.float8_e4m3fn, device, ROW_ALIGNMENT
            ),
            address(
                "the FP8 scales", scales, (tokens, -(-self.hidden // SCALE_BLOCK)), torch.float32, device
            ),
            current_stream(device),
        )
        return out

    def check(self) -> None:
        """Raises RankFailure, for good, once a rank was late or passed another T. It waits for no stream.

        A call that fails makes its outputs and the residual NaN.
        """
        self._native.check()

    def waited(self) -> float:
        """The seconds that the calls that have run so far waited for other ranks."""
        return self._native.waited()

    def close(self) -> None:
        """Waits for this rank's kernels, and frees the memory once no `buffer` tensor is left."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _partial(self, x: torch.Tensor, weights: torch.Tensor | None) -> tuple[int, int, int, int]:
        """The tokens, the addresses of the rows and their weights, and K."""
        tokens, top_k = (
            (require_matrix("x", x)[0], 1) if weights is None else require_matrix("weights", weights)
        )
        factors = address("weights", weights, (tokens, top_k), torch.float32, self.group.device)
        return tokens, self._rows("x", x, tokens * top_k), factors, top_k

    def _rows(self, name: str, tensor: torch.Tensor, rows: int) -> int:
        return address(name, tensor, (rows, self.hidden), self.dtype, self.group.device, ROW_ALIGNMENT)

    def _empty(self, rows: int) -> torch.Tensor:
        return torch.empty(rows, self.hidden, dtype=self.dtype, device=self.group.device)
