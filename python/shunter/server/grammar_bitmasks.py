"""Computes grammar bitmasks on worker threads, so that a hard schema holds up only its own requests.

A grammar has one thread at a time, which computes its requests' masks together. Grammars take turns, and
those whose masks have been slow take theirs on other threads.
"""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from shunter import _core
from shunter.generation.choice import Choice
from shunter.generation.grammar.matcher import Grammar, GrammarMatcher, MaskJob

# A grammar is known to be slow only after a slow mask. With this many, several can have their first at once.
QUICK_THREADS = 16
SLOW_THREADS = 2
MASKS_PER_TURN = 64
# These are limits on `Grammar.mask_seconds`. Only a mask that is computed alone can be timed in CPU time.
ALONE_SECONDS = 0.002
SLOW_SECONDS = 0.01
DECAY = 0.9  # With each turn, this share of a slow mask's cost is remembered.
LONG_TURN_SECONDS = 0.05  # After a turn of this length, some masks are timed alone.


class _Waiting(NamedTuple):
    request: int
    matcher: "weakref.ref[GrammarMatcher]"  # It dies with a request whose client has left.
    tokens: Sequence[int]
    drafts: Sequence[int]


_Turns = SimpleQueue[Grammar | None]  # None ends a thread.


class BitmaskWorkers:
    """`on_failure` gets a request's id and the cause, on the event loop that constructed the workers."""

    def __init__(self, engine: _core.Engine, on_failure: Callable[[int, Exception], None]) -> None:
        self._engine = engine
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._quick, self._slow = _Turns(), _Turns()
        self._threads: list[tuple[threading.Thread, _Turns]] = []
        self._closed = False
        self._lock = threading.Lock()
        # A grammar is here from when it is queued for a turn, until a turn leaves it with nothing to do.
        self._waiting: dict[Grammar, deque[_Waiting]] = {}

    def submit(self, request: int, choice: Choice, drafts: Sequence[int]) -> None:
        """The engine samples no further token for the request until it has the bitmasks."""
        matcher, tokens, _ = choice.mask_job(drafts)
        if not self._threads:
            self._start()
        with self._lock:
            if (waiting := self._waiting.get(matcher.grammar)) is None:
                waiting = self._waiting[matcher.grammar] = deque()
                self._queue(matcher.grammar)
            waiting.append(_Waiting(request, weakref.ref(matcher), tokens, drafts))

    def close(self) -> None:
        self._closed = True
        for _, turns in self._threads:
            turns.put(None)
        for thread, _ in self._threads:
            thread.join()

    def _start(self) -> None:
        for turns in [self._quick] * QUICK_THREADS + [self._slow] * SLOW_THREADS:
            thread = threading.Thread(target=self._run, args=(turns,), name="shunter-masks", daemon=True)
            self._threads.append((thread, turns))
            thread.start()

    def _queue(self, grammar: Grammar) -> None:
        (self._slow if grammar.mask_seconds > SLOW_SECONDS else self._quick).put(grammar)

    def _run(self, turns: _Turns) -> None:
        while (grammar := turns.get()) is not None and not self._closed:
            most = 1 if grammar.mask_seconds > ALONE_SECONDS else MASKS_PER_TURN
            with self._lock:
                waiting = self._waiting[grammar]
                batch = [waiting.popleft() for _ in range(min(most, len(waiting)))]
            self._take_turn(grammar, batch)
            with self._lock:
                if waiting:
                    self._queue(grammar)
                else:
                    del self._waiting[grammar]
            del grammar  # An idle thread must not keep it alive.

    def _take_turn(self, grammar: Grammar, batch: list[_Waiting]) -> None:
        jobs = {
            one.request: MaskJob(matcher, one.tokens, one.drafts)
            for one in batch
            if (matcher := one.matcher())
        }
        began, cpu_began = time.monotonic(), time.thread_time()
        results: Sequence[bytes | Exception]
        try:
            results = grammar.bitmasks(list(jobs.values()))
        except Exception as error:
            results = [error] * len(jobs)
        if len(jobs) == 1:
            seconds = time.thread_time() - cpu_began
        else:
            seconds = 2 * ALONE_SECONDS if time.monotonic() - began > LONG_TURN_SECONDS else 0
        grammar.mask_seconds = max(seconds, DECAY * grammar.mask_seconds)
        for request, masks in zip(jobs, results, strict=True):
            try:
                if isinstance(masks, Exception):
                    raise masks
                self._engine.guide(request, masks)
            except Exception as error:
                self._loop.call_soon_threadsafe(self._on_failure, request, error)
