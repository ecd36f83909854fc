"""The shapes of one exchange's rows: allocating them, and checking those that a caller brings."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from shunter._core import InvalidInput
from shunter.ep.records import ExpertRows
from shunter.ep.tensors import ROW_ALIGNMENT, address, describe, require_tensor

SCALE_BLOCK = 128  # This many channels share an FP8 scale.

Payload = Literal["plain", "fp8", "fp8_power_of_two", "mxfp8", "mxfp4", "nvfp4"]


def leading_shape(name: str, values: torch.Tensor) -> tuple[int, ...]:
    """The `*rows` of ExpertRows."""
    if not isinstance(values, torch.Tensor) or values.ndim not in (2, 3):
        raise InvalidInput(
            f"{name} must be [rows, hidden] or [local experts, stride, hidden], but is {describe(values)}"
        )
    return tuple(values.shape)[:-1]


def expert_stride(rows: tuple[int, ...]) -> int:
    return rows[1] if len(rows) == 2 else 0


@dataclass(frozen=True)
class RowLayout:
    device: torch.device
    payload: Payload
    plain_dtype: torch.dtype
    hidden: int
    ranks: int
    local_experts: int
    tag_bytes: int

    @property
    def blocks(self) -> int:
        """The number of 32-bit words of scales in a row."""
        return self.hidden // 64 + 1 if self.payload == "nvfp4" else -(-self.hidden // SCALE_BLOCK)

    @property
    def width(self) -> int:
        return self.hidden // 2 if self.dtype == torch.uint8 else self.hidden

    @property
    def dtype(self) -> torch.dtype:
        if self.payload in ("mxfp4", "nvfp4"):
            return torch.uint8
        return torch.float8_e4m3fn if self.is_quantized else self.plain_dtype

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.payload in ("fp8", "fp8_power_of_two") else torch.int32

    @property
    def is_quantized(self) -> bool:
        return self.payload != "plain"

    def allocate(self, rows: tuple[int, ...], column_major_scales: bool, sources: bool) -> ExpertRows:
        def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=self.device)

        scales = None
        if self.is_quantized and column_major_scales:
            scales = empty(self.scale_dtype, *rows[:-1], self.blocks, rows[-1]).mT
        elif self.is_quantized:
            scales = empty(self.scale_dtype, *rows, self.blocks)
        return ExpertRows(
            values=empty(self.dtype, *rows, self.width),
            scales=scales,
            counts=empty(torch.int32, self.local_experts),
            starts=empty(torch.int32, self.local_experts),
            spans=empty(torch.int32, self.local_experts, self.ranks, 2) if sources else None,
            tokens=empty(torch.int32, *rows) if sources else None,
            tags=empty(torch.uint8, *rows, self.tag_bytes) if self.tag_bytes else None,
        )

    def arguments(self, out: ExpertRows) -> tuple[int, int, int, int, bool, int, int, int, int, int]:
        """The fields of the C++ ExpertRows, in order."""
        rows, device, experts = leading_shape("rows.values", out.values), self.device, self.local_experts
        if len(rows) == 2 and (rows[0] != experts or rows[1] == 0):
            raise InvalidInput(
                f"rows.values must have rows for {experts} local experts, but is {describe(out.values)}"
            )
        scales, column_major = self._scales(out.scales, rows)
        return (
            address("rows.values", out.values, (*rows, self.width), self.dtype, device, ROW_ALIGNMENT),
            math.prod(rows),
            expert_stride(rows),
            scales,
            column_major,
            address("rows.counts", out.counts, (experts,), torch.int32, device),
            address("rows.starts", out.starts, (experts,), torch.int32, device),
            address("rows.spans", out.spans, (experts, self.ranks, 2), torch.int32, device),
            address("rows.tokens", out.tokens, rows, torch.int32, device),
            address("rows.tags", out.tags, (*rows, self.tag_bytes), torch.uint8, device),
        )

    def _scales(self, scales: torch.Tensor | None, rows: tuple[int, ...]) -> tuple[int, bool]:
        """Returns the scales' address, and whether they are column-major."""
        if not self.is_quantized:
            if scales is not None:
                raise InvalidInput(f"rows.scales is {describe(scales)}, but the payload is plain")
            return 0, False
        shape = (*rows, self.blocks)
        require_tensor("rows.scales", scales, shape, self.scale_dtype, self.device)
        if scales is not None and not scales.is_contiguous() and scales.mT.is_contiguous():
            return scales.data_ptr(), True
        return address("rows.scales", scales, shape, self.scale_dtype, self.device), False
