"""What an exchange returns. In shapes, H is hidden, B ceil(H / 128), R the ranks and L a rank's experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shunter.ep import _native


@dataclass(frozen=True, kw_only=True)
class ExpertRows:
    """The output of dispatch: rows by expert, then by source rank, then by token.

    `*rows` is either [capacity], where each expert starts at the next aligned row, or [L, stride]. Rows that
    no token fills are not written. Build one from your own tensors, or with `Exchange.empty_rows`.

    Attributes:
        values: [*rows, H] of the exchange's dtype, or of float8_e4m3fn with an 8-bit payload. With a
            4-bit one, [*rows, H / 2] of uint8.
        scales: [*rows, B] of float32 with an FP8 payload, and of int32 with a microscaled one, where
            `.view(torch.uint8)` gives the scales. Its last two dimensions may be column-major.
        counts: [L] of int32: each expert's rows. All 0 once the exchange has failed.
        starts: [L] of int32: each expert's first row, with `*rows` flattened.
        spans: [L, R, 2] of int32: how many of an expert's rows came from each rank, and from lower ranks.
        tokens: [*rows] of int32: each row's token number on its source rank.
        tags: [*rows, tag_bytes] of uint8.
    """

    values: torch.Tensor
    scales: torch.Tensor | None = None
    counts: torch.Tensor | None = None
    starts: torch.Tensor | None = None
    spans: torch.Tensor | None = None
    tokens: torch.Tensor | None = None
    tags: torch.Tensor | None = None


@dataclass(frozen=True)
class Arrivals:
    """What `dispatch_receive` will deliver."""

    rows: int  # This is the capacity that the output needs, padding included.
    counts: list[int]  # This has the rows of each local expert.
    largest_vote: int


@dataclass(frozen=True)
class BufferSizes:
    wire_bytes: int  # This memory is registered with the NICs.
    node_bytes: int  # This memory holds the tokens that this node's ranks read, and the tables.
    results_bytes: int


class TimelineEvent(NamedTuple):
    track: str  # "device", "proxy" or "nic".
    name: str
    begin_us: float  # Times are Unix times, by this host's clock.
    end_us: float


def perfetto_trace(by_rank: Sequence[Sequence[TimelineEvent]]) -> str:
    """A JSON trace that Perfetto opens, from each rank's `Exchange.timeline`."""
    return _native.perfetto_trace(by_rank)
