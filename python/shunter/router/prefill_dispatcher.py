"""Sends one client request's prefill requests to prefillers, retrying until each succeeds or cannot."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from shunter.http.errors import context_overflow, request_failure
from shunter.http.protocol import FILL_PATH, REORDER_PATH, PrefillRequest, PrefillResult, ReissueRequest
from shunter.router.failures import (
    MAX_ATTEMPTS,
    Refused,
    ReplicaError,
    Unreachable,
    final_error,
    out_of_attempts,
)
from shunter.router.interruptible import Interruptible
from shunter.router.metrics import Metrics
from shunter.router.replica import Replica
from shunter.router.replica_client import ReplicaClient, read_small
from shunter.router.replica_pool import ReplicaPool
from shunter.text.context_overflow import ContextOverflow


@dataclass
class _Sequence:
    order: PrefillRequest  # This is the latest one. It makes any earlier one void.
    failures: list[ReplicaError] = field(default_factory=list)
    tried: set[str] = field(default_factory=set)  # This and `refusing` hold prefillers' instance ids.
    refusing: set[str] = field(default_factory=set)


def choose_prefiller(candidates: Iterable[Replica], order: PrefillRequest, tried: set[str]) -> Replica | None:
    def cost(prefiller: Replica) -> tuple[bool, bool, int, float]:
        return (
            order.tokens >= prefiller.status.max_model_len,
            prefiller.status.instance in tried,
            prefiller.load.total + order.tokens - prefiller.cache.cached_tokens(order.prefixes),
            prefiller.last_chosen,
        )

    return min(candidates, key=cost, default=None)


class PrefillDispatcher:
    """A failure that ends the request interrupts `waiting`."""

    def __init__(self, decoder: Replica, pool: ReplicaPool, client: ReplicaClient, metrics: Metrics) -> None:
        self.waiting = Interruptible()
        self.tasks: set[asyncio.Task[None]] = set()
        self._decoder = decoder
        self._pool = pool
        self._client = client
        self._metrics = metrics
        self._sequences: dict[int, _Sequence] = {}

    def start(self, order: PrefillRequest) -> None:
        sequence = self._sequences.setdefault(order.sequence, _Sequence(order))
        sequence.order = order
        task = asyncio.create_task(self._run(sequence, order))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def end(self, *, grace: float = 0) -> None:
        """Stops sending. Prefillers that are still answering get `grace` seconds to finish."""
        self._sequences.clear()
        for task in self.tasks:
            if grace:
                asyncio.get_running_loop().call_later(grace, task.cancel)
            else:
                task.cancel()

    def _is_wanted(self, order: PrefillRequest) -> bool:
        sequence = self._sequences.get(order.sequence)
        return sequence is not None and sequence.order is order

    async def _run(self, sequence: _Sequence, order: PrefillRequest) -> None:
        try:
            await self._dispatch(sequence, order)
        except Exception as error:
            if self._is_wanted(order):
                self.waiting.interrupt(error)

    async def _dispatch(self, sequence: _Sequence, order: PrefillRequest) -> None:
        while self._is_wanted(order):
            prefiller = self._next_prefiller(sequence)
            instance = prefiller.status.instance
            try:
                await self._prefill(prefiller, order)
            except ReplicaError as failure:
                if not self._is_wanted(order):
                    return
                sequence.failures.append(failure)
                sequence.tried.add(instance)
                if not isinstance(failure, Refused | Unreachable):
                    # This follows the last attempt too: the KV may have arrived, and only the decoder knows.
                    await self._reissue(order)
                    return
                sequence.refusing.add(instance)
            else:
                if self._is_wanted(order):
                    # If the sequence is preempted later, it starts with all its attempts again.
                    del self._sequences[order.sequence]

    def _next_prefiller(self, sequence: _Sequence) -> Replica:
        matching = self._pool.prefillers_for(self._decoder)
        if matching and sequence.order.tokens >= (limit := self._pool.longest_prefill(self._decoder)):
            raise context_overflow(ContextOverflow(limit, sequence.order.tokens))
        willing = (prefiller for prefiller in matching if prefiller.status.instance not in sequence.refusing)
        prefiller = choose_prefiller(willing, sequence.order, sequence.tried)
        if prefiller is None or out_of_attempts(sequence.failures):
            if sequence.failures:
                raise final_error("prefill", sequence.failures)
            raise self._pool.unusable(self._decoder)
        if sequence.failures:
            self._metrics.retries["prefill"].inc()
        return prefiller

    async def _prefill(self, prefiller: Replica, order: PrefillRequest) -> None:
        prefiller.last_chosen = time.monotonic()
        prefiller.load.add(order.tokens)
        try:
            async with self._client.post(prefiller, FILL_PATH, order.order) as answer:
                prefiller.cache.add(order.prefixes)
                filled = msgspec.msgpack.decode(await read_small(answer), type=PrefillResult)
        finally:
            prefiller.load.remove(order.tokens)
        if filled.error is not None and not filled.worth_retrying:
            raise request_failure(filled.error)
        if filled.error is not None:
            raise self._client.failure(prefiller, filled.error)

    async def _reissue(self, order: PrefillRequest) -> None:
        body = msgspec.msgpack.encode(ReissueRequest(order.sequence))
        timeout = self._client.timeout
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            try:
                async with asyncio.timeout(timeout), self._client.post(self._decoder, REORDER_PATH, body):
                    return
            except (ReplicaError, TimeoutError) as error:
                if not attempts_left or not self._is_wanted(order):
                    cause = error.cause if isinstance(error, ReplicaError) else f"no answer in {timeout:g} s"
                    raise ReplicaError(self._decoder, f"it did not renew an order: {cause}") from error
