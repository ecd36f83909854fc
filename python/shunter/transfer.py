"""One-sided RDMA writes between NumPy arrays and PyTorch tensors. transfer.pyi documents every name."""

from shunter._core.transfer import (
    MAX_MESSAGE_BYTES,
    Flag,
    Operation,
    PeerGroup,
    PeerStatus,
    Region,
    RemoteRegion,
    Statistics,
    TransferEngine,
    TransferError,
    Watcher,
)

__all__ = [
    "MAX_MESSAGE_BYTES",
    "Flag",
    "Operation",
    "PeerGroup",
    "PeerStatus",
    "Region",
    "RemoteRegion",
    "Statistics",
    "TransferEngine",
    "TransferError",
    "Watcher",
]
