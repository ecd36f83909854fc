"""Sends one client request's prefill requests to prefillers, retrying until each succeeds or cannot."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shunter.http.errors import ApiError, context_overflow, request_failure
from shunter.http.protocol import BLOCK_TOKENS, Accepted, Fill, PrefillRequest, PrefillResult, Reissue
from shunter.http.request_log import current_record
from shunter.router.affinity import prefiller_cost
from shunter.router.metrics import Metrics
from shunter.router.replicas.failures import (
    Refused,
    ReplicaError,
    Unanswered,
    Unreachable,
    backoff_seconds,
    final_error,
    is_full,
    is_gone,
    out_of_attempts,
)
from shunter.router.replicas.replica import Replica
from shunter.router.replicas.replica_client import ReplicaClient
from shunter.router.replicas.replica_link import Call
from shunter.router.replicas.replica_pool import ReplicaPool
from shunter.text.context_overflow import ContextOverflow

REPORT_SECONDS = 1  # A prefiller reports within this long that a KV cache has arrived.


@dataclass
class _Sequence:
    order: PrefillRequest  # This is the latest one. It makes any earlier one void.
    failures: list[ReplicaError] = field(default_factory=list)
    tried: set[str] = field(default_factory=set)  # This and `refusing` hold prefillers' instance ids.
    refusing: set[str] = field(default_factory=set)


def choose_prefiller(candidates: Iterable[Replica], order: PrefillRequest, tried: set[str]) -> Replica | None:
    def cost(prefiller: Replica) -> tuple[bool, bool, float, float]:
        return (
            order.tokens >= prefiller.status.max_model_len,
            prefiller.status.instance in tried,
            prefiller_cost(prefiller, order),
            prefiller.last_chosen,
        )

    return min(candidates, key=cost, default=None)


def _cancel_after(seconds: float, task: asyncio.Task[None]) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, task.cancel)
    task.add_done_callback(lambda _: timer.cancel())


class PrefillDispatcher:
    """A failure that ends the request is delivered to `call`. `patience` gives the seconds for which a
    prefill request may wait while every prefiller is full or down."""

    def __init__(
        self,
        decoder: Replica,
        call: Call,
        pool: ReplicaPool,
        client: ReplicaClient,
        metrics: Metrics,
        patience: Callable[[], float],
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._decoder = decoder
        self._call = call
        self._patience = patience
        self._pool = pool
        self._client = client
        self._metrics = metrics
        self._sequences: dict[int, _Sequence] = {}
        self._has_filled = False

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
                _cancel_after(grace, task)
            else:
                task.cancel()

    async def end_unfilled(self) -> bool:
        """Ends after the decoder's failure. Returns whether it had asked for a KV cache and got none."""
        has_asked = bool(self._sequences)
        self.end(grace=REPORT_SECONDS)
        if self.tasks and not self._has_filled:
            await asyncio.wait(self.tasks)
        return has_asked and not self._has_filled

    def _is_wanted(self, order: PrefillRequest) -> bool:
        sequence = self._sequences.get(order.sequence)
        return sequence is not None and sequence.order is order

    async def _run(self, sequence: _Sequence, order: PrefillRequest) -> None:
        try:
            await self._dispatch(sequence, order)
        except Exception as error:
            if self._is_wanted(order):
                self._call.deliver(error)

    async def _dispatch(self, sequence: _Sequence, order: PrefillRequest) -> None:
        began, waits = time.monotonic(), 0
        while self._is_wanted(order):
            try:
                prefiller = self._next_prefiller(sequence)
            except ApiError:
                patience = max(self._patience(), self._client.timeout if self._pool.is_reconnecting() else 0)
                if time.monotonic() - began >= patience or not self._can_wait_out(sequence):
                    raise
                waits += 1
                await asyncio.sleep(backoff_seconds(waits))
                continue
            instance = prefiller.status.instance
            try:
                await self._prefill(prefiller, order)
            except ReplicaError as failure:
                if not self._is_wanted(order):
                    return
                sequence.failures.append(failure.with_traceback(None))
                sequence.tried.add(instance)
                if not isinstance(failure, Refused | Unreachable):
                    # This follows the last attempt too: the KV may have arrived, and only the decoder knows.
                    self._call.send(Reissue(self._call.number, order.sequence))
                    return
                sequence.refusing.add(instance)
            else:
                self._has_filled = True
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
            self._metrics.retries["prefill"].add()
        return prefiller

    def _can_wait_out(self, sequence: _Sequence) -> bool:
        """If the prefillers are only full or down, forgets their refusals and returns True."""
        others = [failure for failure in sequence.failures if not (is_full(failure) or is_gone(failure))]
        is_passing = any(map(is_full, sequence.failures)) or not self._pool.prefillers_for(self._decoder)
        if not is_passing or out_of_attempts(others):
            return False
        sequence.failures = others
        sequence.refusing.clear()
        return True

    async def _prefill(self, prefiller: Replica, order: PrefillRequest) -> None:
        record = current_record()
        record.prefiller = prefiller.url
        prefiller.last_chosen = time.monotonic()
        cached = prefiller.cache.held(order).resumable
        computed = order.prefixes[cached // BLOCK_TOKENS :] if prefiller.status.reports_cache else []
        prefiller.load.add(order.tokens - cached)
        try:
            with self._client.call(prefiller) as call, prefiller.cache.expecting(computed):
                call.send(Fill(call.number, order.order, record.forwarded_headers(), cached))
                try:
                    filled = await call.receive()
                except ReplicaError as failure:
                    raise Unanswered(prefiller, failure.cause) from None
                if isinstance(filled, Accepted):
                    filled = await call.receive()
                if not isinstance(filled, PrefillResult):
                    raise self._client.unexpected(prefiller, call, filled)
                call.answered = True
        finally:
            prefiller.load.remove(order.tokens - cached)
        if filled.error is not None and not filled.worth_retrying:
            raise request_failure(filled.error)
        if filled.error is not None:
            raise self._client.failure(prefiller, filled.error)
