"""All replicas, and which of them can take work together."""

import logging
from collections.abc import Callable

from shunter.http.errors import ApiError
from shunter.router.replicas.addresses import ROLES, Address, Role
from shunter.router.replicas.replica import NOUNS, Replica

STATES = ("healthy", "unmatched", "draining", "down")

log = logging.getLogger(__name__)


class ReplicaPool:
    """The lists are rebuilt when a replica changes, so that a request only reads them."""

    def __init__(self) -> None:
        self.replicas: dict[Address, Replica] = {}
        self.decoders: list[Replica] = []  # These decoders take work and have a matching prefiller.
        self.on_capacity: Callable[[], None] = lambda: None
        self._prefillers: dict[frozenset[str], list[Replica]] = {}
        self._states: dict[Replica, str] = {}
        self._logged: dict[Replica, str] = {}

    def prefillers_for(self, decoder: Replica) -> list[Replica]:
        return self._prefillers.get(decoder.settings, [])

    def longest_prefill(self, decoder: Replica) -> int:
        """The greatest `max_model_len` among the decoder's prefillers, of which there must be one."""
        return max(prefiller.status.max_model_len for prefiller in self.prefillers_for(decoder))

    def reachable(self, role: Role) -> list[Replica]:
        """The replicas that are up, draining or not. A process with several addresses appears once."""
        found: dict[str, Replica] = {}
        for replica in sorted(self.replicas.values(), key=lambda replica: replica.draining):
            if replica.role == role and replica.problem is None:
                found.setdefault(replica.status.instance, replica)
        return list(found.values())

    def count(self, role: Role, state: str) -> int:
        return sum(replica.role == role and its == state for replica, its in self._states.items())

    def mark_down(self, replica: Replica, problem: str) -> None:
        """The replica gets no new work until it answers a poll."""
        if replica.problem != problem:
            replica.problem, replica.is_new = problem, False
            self.changed()

    def changed(self) -> None:
        prefillers, decoders = map(self._ready, ROLES)
        self._prefillers = {}
        for prefiller in prefillers:
            self._prefillers.setdefault(prefiller.settings, []).append(prefiller)
        self.decoders = [decoder for decoder in decoders if decoder.settings in self._prefillers]
        self._states = {replica: "down" for replica in self.replicas.values() if replica.problem}
        self._states |= {one: "draining" for role in ROLES for one in self.reachable(role) if one.draining}
        for ours, theirs in ((prefillers, decoders), (decoders, prefillers)):
            offered = {replica.settings for replica in theirs}
            for replica in ours:
                self._states[replica] = (
                    "unmatched" if offered and replica.settings not in offered else "healthy"
                )
        self._log_changes()
        self.on_capacity()

    def is_reconnecting(self) -> bool:
        """While this holds, a request that finds no replica waits, since one may be back in a moment."""
        return any(replica.is_reconnecting for replica in self.replicas.values())

    def check_usable(self) -> None:
        if not self.decoders:
            raise self.unusable()

    def unusable(self, decoder: Replica | None = None) -> ApiError:
        """The error that says why there is no matching pair, or no prefiller for `decoder`."""
        prefillers, decoders = self._ready("prefill"), [decoder] if decoder else self._ready("decode")
        if prefillers and decoders:
            return ApiError(503, mismatch(prefillers[0], decoders[0]), code="replicas_differ")
        missing = [role for role, ready in zip(ROLES, (prefillers, decoders), strict=True) if not ready]
        return ApiError(503, "; ".join(map(self._why_none, missing)), code="no_replica")

    def _ready(self, role: Role) -> list[Replica]:
        return [replica for replica in self.reachable(role) if not replica.draining]

    def _why_none(self, role: Role) -> str:
        causes = [
            f"{replica}: {replica.problem or 'it is draining'}"
            for replica in self.replicas.values()
            if replica.role == role
        ]
        return f"no {NOUNS[role]} is healthy ({'; '.join(causes) or 'none is listed'})"

    def _log_changes(self) -> None:
        lines = {replica: self._describe(replica, state) for replica, state in self._states.items()}
        for replica, line in lines.items():
            if self._logged.get(replica) != line:
                log.info("The %s is %s", replica.with_url(), line)
        self._logged = lines

    def _describe(self, replica: Replica, state: str) -> str:
        if replica.is_new:
            return "listed"
        if state == "unmatched":
            other = self._ready("decode" if replica.role == "prefill" else "prefill")[0]
            return f"unmatched: {mismatch(replica, other)}"
        return f"down: {replica.problem}" if state == "down" else state


def mismatch(one: Replica, other: Replica, name: Callable[[Replica], str] = str) -> str:
    def only_in(this: Replica, that: Replica) -> str:
        return ", ".join(setting for setting in this.status.settings if setting not in that.settings)

    return (
        f"the {name(one)} and the {name(other)} do not match: "
        f"the first has {only_in(one, other) or 'no such setting'}, "
        f"and the second has {only_in(other, one) or 'no such setting'}"
    )
