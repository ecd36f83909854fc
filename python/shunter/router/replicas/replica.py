"""What the router knows of one replica."""

from collections.abc import Hashable

from shunter.http.protocol import Status
from shunter.router.replicas.addresses import Address
from shunter.router.replicas.cache_mirror import CacheMirror
from shunter.router.replicas.interruptible import Interruptible
from shunter.router.replicas.load import Load
from shunter.router.replicas.replica_link import ReplicaLink

NOUNS = {"prefill": "prefiller", "decode": "decoder"}


class Replica:
    def __init__(self, address: Address, load: Load) -> None:
        self.number = load.place + 1
        self.role = address.role
        self.url = address.url
        self.listed = True
        self.is_new = True  # It has neither answered a poll nor been marked down.
        # This says why the replica is down, and is None while it is up.
        self.problem: str | None = "it has not answered yet"
        self.is_reconnecting = False  # It is down only for a lost link, and has not been asked since.
        self.load = load
        self.links: dict[int, ReplicaLink] = {}  # The keys are the indices of its front processes.
        self.queries = Interruptible()
        self.last_chosen = 0.0
        # The remaining fields describe the last process that answered a poll.
        self.status = Status(
            role=address.role,
            instance="",
            draining=False,
            model="",
            max_model_len=0,
            settings=[],
            kv_cache_tokens=0,
            max_num_seqs=0,
            sequences=0,
        )
        self.settings: frozenset[str] = frozenset()
        # A stream can move between decoders for which this is equal.
        self.answer_settings: Hashable = None
        self.cache = CacheMirror()

    def __str__(self) -> str:
        """The name in errors, which clients see. The log has each number beside its URL."""
        return f"{NOUNS[self.role]} {self.number}"

    def with_url(self) -> str:
        """The name in messages that only the operator sees."""
        return f"{self} at {self.url}"

    @property
    def draining(self) -> bool:
        return self.status.draining or not self.listed

    def update(self, status: Status) -> None:
        if status.instance != self.status.instance:
            self.cache = CacheMirror()
        self.status = status
        self.settings = frozenset(status.settings)
        self.answer_settings = (self.settings, status.model, status.max_model_len, status.text_settings)
        self.problem, self.is_new, self.is_reconnecting = None, False, False
        uncached_tokens = status.queued_tokens - status.cached_queued_tokens
        self.load.end_poll(uncached_tokens if self.role == "prefill" else status.sequences)
