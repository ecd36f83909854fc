"""The TransferEngine beside a live peer. src/bench/transfer checks and times both."""

import json
import os
from dataclasses import asdict, dataclass

from shunter import _core


@dataclass(frozen=True)
class TransferResult:
    """A transfer has no floor: on one machine the limit is the cores that copy, not a link."""

    times: _core.TransferTimes
    nbytes: int  # The bytes of one operation.
    peer: str

    @property
    def device(self) -> str:
        return f"{len(os.sched_getaffinity(0))} CPU cores"

    def as_json(self, case: str) -> str:
        times = self.times
        row: dict[str, object] = {"case": case, "us": round(times.engine * 1e6, 3), "device": self.device}
        row["gb_s"] = round(self.nbytes / times.engine / 1e9, 4)
        if times.peer:
            row |= {"peer": self.peer, "peer_us": round(times.peer * 1e6, 3)}
        if times.peer_without_delivery:
            row["peer_without_delivery_us"] = round(times.peer_without_delivery * 1e6, 3)
        return json.dumps(row)

    def as_text(self, case: str) -> str:
        rows = [
            ("time", self.times.engine, "the engine"),
            ("peer", self.times.peer, f"{self.peer}, measured now"),
            ("peer", self.times.peer_without_delivery, "the same, completing before delivery"),
        ]
        lines = [
            f"  {label}   {seconds * 1e6:12,.2f} us  {self.nbytes / seconds / 1e9:7.3f} GB/s  {who}"
            for label, seconds, who in rows
            if seconds
        ]
        return "\n".join([f"{case} on {self.device}", *lines, "  check  every byte arrived"])


@dataclass(frozen=True)
class Writes:
    provider: str
    nbytes: int
    pages: int  # The pages in one paged write, or 0 for plain writes.
    depth: int

    def measure(self) -> TransferResult:
        peer = f"a bare libfabric loop at depth {self.depth}"
        return TransferResult(_core.measure_writes(**asdict(self)), self.nbytes * max(self.pages, 1), peer)


@dataclass(frozen=True)
class Scatter:
    provider: str
    peers: int
    nbytes: int

    def measure(self) -> TransferResult:
        peer = f"{self.peers} separate writes"
        return TransferResult(_core.measure_scatter(**asdict(self)), self.nbytes * self.peers, peer)
