"""The ranks that work together."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Self, TypedDict, Unpack

import torch
import torch.distributed as dist

from shunter._core import InvalidInput
from shunter.ep import _native
from shunter.transfer import Statistics

AllGather = Callable[[bytes], Sequence[bytes]]
STARTUP_TIMEOUT = 600.0


class GroupOptions(TypedDict, total=False):
    sms: int
    ranks_per_node: int
    transport: str
    nics: Sequence[str]
    startup_timeout: float


def exact_device(device: torch.device | str) -> torch.device:
    """Normalises `device` to the form that its tensors report: a GPU has an index, and the CPU has none."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InvalidInput(f"device must be cpu or cuda, but is {device}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class Group:
    """Every rank constructs it together. If one fails, all raise its error.

    Args:
        all_gather: Takes this rank's bytes and returns every rank's, such as mpi4py's `comm.allgather`. Only
            the constructors of a Group, an Exchange and an AllReduce, and `Exchange.save_timeline`, call it.
        device: "cpu", "cuda" for the current GPU, or one such as "cuda:3".
        sms: The most SMs that a kernel occupies. 0: all.
        ranks_per_node: This many consecutive ranks map each other's memory. 0: as many as can.
        transport: The TransferEngine's provider between nodes, such as "efa", "verbs" or "tcp".
        nics: Empty: those nearest the GPU, and for tcp the loopback interface.
        startup_timeout: Seconds, for each wait until the end of an exchange's first step. `all_gather`
            keeps its own, such as that of the process group.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        all_gather: AllGather,
        *,
        device: torch.device | str,
        sms: int = 0,
        ranks_per_node: int = 0,
        transport: str = "auto",
        nics: Sequence[str] = (),
        startup_timeout: float = STARTUP_TIMEOUT,
    ) -> None:
        self.rank = rank
        self.ranks = ranks
        self.all_gather = all_gather
        self.device = exact_device(device)
        self._native = _native.Group(
            rank, ranks, all_gather, self.device.index, sms, ranks_per_node, transport, nics, startup_timeout
        )

    @classmethod
    def from_process_group(
        cls,
        process_group: dist.ProcessGroup | None = None,
        *,
        device: torch.device | str,
        **options: Unpack[GroupOptions],
    ) -> Self:
        """Builds on a process group of any back end, or the default one. No token travels through it."""
        if process_group is None:
            if not dist.is_initialized():
                raise InvalidInput("pass a process group, or call torch.distributed.init_process_group first")
            process_group = dist.group.WORLD
        device = exact_device(device)
        ranks = process_group.size()

        def all_gather(mine: bytes) -> list[bytes]:
            blobs = [b""] * ranks
            # NCCL stages on the current GPU, and gloo's threads may not write to inference tensors.
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            with on_device, torch.inference_mode(False):
                dist.all_gather_object(blobs, mine, group=process_group)
            return blobs

        return cls(process_group.rank(), ranks, all_gather, device=device, **options)

    @classmethod
    def of_threads(
        cls, ranks: int, *, device: torch.device | str, **options: Unpack[GroupOptions]
    ) -> list[Self]:
        """Every rank of a group within this process, on one device. Give each to a thread of its own."""
        device = exact_device(device)
        gathers = _native.gather_between_threads(ranks, options.get("startup_timeout", STARTUP_TIMEOUT))

        with ThreadPoolExecutor(ranks) as threads:
            return list(
                threads.map(
                    lambda rank: cls(rank, ranks, gathers[rank], device=device, **options), range(ranks)
                )
            )

    @property
    def ranks_per_node(self) -> int:
        return self._native.ranks_per_node()

    @property
    def peer_memory(self) -> str:
        """How this node shares: "pointers", "shared memory", "cuMem descriptors" or "fabric handles"."""
        return self._native.peer_memory()

    @property
    def transport(self) -> str:
        """The provider between nodes. It is empty if there is one node."""
        return self._native.transport()

    def statistics(self) -> Statistics:
        """What this rank has written to other nodes."""
        return self._native.statistics()
