"""Hands the engine's tokens to the requests that wait for them. Everything here runs on the event loop.

The engine's outputs wait in an inbox, become deltas in a request's backlog, and leave when the pacer flushes
that. Each turn of the loop does a slice of both stages, so probes and new requests are served in between.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shunter import _core
from shunter.api.neutral.adapter import Reply
from shunter.api.neutral.events import Generation
from shunter.generation.choice import Choice, Delta
from shunter.http.errors import ApiError, request_failure
from shunter.http.request_log import current_record
from shunter.server.answer_budget import AnswerBudget, Reservation
from shunter.server.delivery import Delivery
from shunter.server.grammar_bitmasks import BitmaskWorkers
from shunter.server.metrics import Metrics, RequestTimes
from shunter.server.write_pacer import WritePacer

OUTPUTS_PER_SLICE = 1024  # Reading them takes a few milliseconds at most.
WRITE_SLICE_SECONDS = 0.004
MAX_WRITE_LAG_SECONDS = 0.05  # The inbox is not read while writes are later than this.
TIMER_SECONDS = 0.001  # The event loop rounds a timer to this.

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _RequestState:
    delivery: Delivery
    choice: Choice
    queued_at: float
    first_token_at: float = 0
    last_token_at: float = 0
    defers: bool = False  # Its outputs may wait in `Delivery.unread`. A first token never does.


class OutputProcessor:
    def __init__(
        self, engine: _core.Engine, metrics: Metrics, budget: AnswerBudget, pacer: WritePacer
    ) -> None:
        self._engine = engine
        self._metrics = metrics
        self._budget = budget
        self._live: dict[int, _RequestState] = {}
        self._deliveries: set[Delivery] = set()
        self._closed: ApiError | None = None
        self._bitmasks = BitmaskWorkers(engine, self._refuse)
        self._pacer = pacer
        self._inbox: deque[tuple[list[_core.Output], float]] = deque()  # Each slice has its time of arrival.
        self._loop = asyncio.get_running_loop()
        self._next_turn: asyncio.Handle | None = None
        self._next_turn_at = 0.0

    @contextmanager
    def running(
        self, generation: Generation, reply: Reply, arrival: float, earlier: Sequence[Delta] = ()
    ) -> Iterator[Delivery]:
        """Submits the unfinished choices. However the block ends, even by a disconnect, the engine stops work
        on them. `earlier` has the tokens that a buffered answer got before it was resumed here."""
        if self._closed is not None:
            raise self._closed
        record = current_record()
        reservation = Reservation(self._budget, generation)
        delivery = Delivery(generation, reply, reservation, arrival, self._engine, self._wake)
        self._deliveries.add(delivery)
        try:
            delivery.restore(earlier)
            if choices := [choice for choice in generation.choices if choice.finish_reason is None]:
                queued_at = time.monotonic()
                requests = self._engine.submit([choice.request for choice in choices])
                for request, choice in zip(requests, choices, strict=True):
                    self._live[request] = _RequestState(delivery, choice, queued_at)
                delivery.unfinished.update(requests)
            yield delivery
        finally:
            self._deliveries.remove(delivery)
            self._cancel(delivery)
            delivery.close()
            reservation.close()
            if delivery.finish_reason is not None:
                self._metrics.longest_choice.observe(max(one.token_count for one in generation.choices))
            record.first_token_at, record.finish_reason = delivery.first_token_at, delivery.finish_reason
            record.prompt_tokens, record.cached_tokens, record.output_tokens = generation.usage()

    @property
    def is_behind(self) -> bool:
        """While this holds, leave new outputs with the engine. It waits once it has a few steps' worth."""
        return bool(self._inbox)

    def process_outputs(self, outputs: list[_core.Output]) -> None:
        now = time.monotonic()
        for start in range(0, len(outputs), OUTPUTS_PER_SLICE):
            self._inbox.append((outputs[start : start + OUTPUTS_PER_SLICE], now))
        self._turn()

    def close(self, error: ApiError) -> None:
        """Fails every running request with `error`, and any that is submitted later."""
        self._closed = self._closed or error
        for delivery in self._deliveries:
            self.fail(delivery, error)
        self._bitmasks.close()

    def delivery_of(self, request: int) -> Delivery | None:
        live = self._live.get(request)
        return None if live is None else live.delivery

    def fail(self, delivery: Delivery, error: Exception, *, reason: str = "abort") -> None:
        delivery.fail(error)
        self._cancel(delivery, reason)

    def _turn(self) -> None:
        if self._inbox and self._pacer.lag() < MAX_WRITE_LAG_SECONDS:
            self._read(*self._inbox.popleft())
        delay = self._pacer.write(WRITE_SLICE_SECONDS)
        if self._inbox or delay is not None:
            self._plan_turn(delay if delay and not self._inbox else 0)

    def _plan_turn(self, delay: float) -> None:
        at = time.monotonic() + delay
        if self._next_turn is not None:
            if self._next_turn_at <= at + TIMER_SECONDS * bool(delay):
                return
            self._next_turn.cancel()
        self._next_turn_at = at
        self._next_turn = self._loop.call_later(delay and delay + TIMER_SECONDS / 2, self._planned_turn)

    def _planned_turn(self) -> None:
        self._next_turn = None
        self._turn()

    def _wake(self, delivery: Delivery) -> None:
        self._pacer.hurry(delivery)
        self._plan_turn(0)

    def _read(self, outputs: list[_core.Output], now: float) -> None:
        """This loop runs for every token, so all that is rare happens in other methods."""
        live_requests, pacer = self._live, self._pacer
        previous_times = []
        for output in outputs:
            if (live := live_requests.get(output.request)) is None:
                continue
            delivery = live.delivery
            if live.defers and output.finish is None:
                if not delivery.unread:
                    pacer.add(delivery)
                delivery.unread.append(output)
                previous_times.append(live.last_token_at)
                live.last_token_at = now
                continue
            if output.in_prompt:
                live.choice.prompt_scores.append(output)
                continue
            try:
                if output.finish == "error":
                    if output.no_token_left:
                        raise ApiError(400, output.error)
                    log.error("A request failed: %s", output.error)
                    raise request_failure(output.error)
                if live.defers:
                    delivery.read_unread()
                delta = live.choice.advance(output)
                backlog = delivery.backlog
                backlog.append(delta)
                if len(backlog) == delivery.flush_at:
                    (pacer.add if delivery.streamed else pacer.hurry)(delivery)
                if not live.first_token_at:
                    live.first_token_at, live.defers = now, delivery.defers
                    self._begin(delivery, now)
                else:
                    previous_times.append(live.last_token_at)
                live.last_token_at = now
                if delta.finish_reason is not None:
                    self._finish(output, delta.finish_reason, now)
                elif (drafts := output.next_drafts) is not None:
                    self._bitmasks.submit(output.request, live.choice, drafts)
            except Exception as error:  # A fault in one request's output must not end the others.
                self.fail(delivery, error, reason="error")
        self._metrics.generated.add(len(previous_times))
        counts = Counter(previous_times)
        pacer.count(len(previous_times) - counts[now])  # A choice's tokens of one batch share a write anyway.
        for previous, count in counts.items():
            self._metrics.between_tokens.observe(now - previous, count)

    def _begin(self, delivery: Delivery, now: float) -> None:
        """A choice's first token waits for no round of writes."""
        self._metrics.generated.add(1)
        self._metrics.first_token.observe(now - delivery.arrival)
        delivery.first_token_at = delivery.first_token_at or now
        if delivery.streamed:
            self._pacer.hurry(delivery)

    def _finish(self, output: _core.Output, reason: str, now: float) -> None:
        live = self._live.pop(output.request)
        if output.finish is None:
            self._engine.cancel(output.request)
        live.delivery.unfinished.remove(output.request)
        scheduled_at = live.queued_at + output.queued_seconds
        times = RequestTimes(live.delivery.arrival, live.queued_at, scheduled_at, live.first_token_at, now)
        self._metrics.finished(live.choice, reason, times)
        self._pacer.hurry(live.delivery)

    def _refuse(self, request: int, cause: Exception) -> None:
        if (delivery := self.delivery_of(request)) is not None:
            self.fail(delivery, ApiError(400 if isinstance(cause, _core.InvalidInput) else 500, str(cause)))

    def _cancel(self, delivery: Delivery, reason: str = "abort") -> None:
        while delivery.unfinished:
            request = delivery.unfinished.pop()
            del self._live[request]
            self._engine.cancel(request)
            self._metrics.aborted(reason)
