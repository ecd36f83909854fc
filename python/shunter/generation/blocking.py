"""Runs choices on the calling thread, for callers that have the engine to themselves."""

import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from shunter._core import Error, InvalidInput, Output, Overloaded
from shunter.generation.choice import Choice, Delta
from shunter.generation.model import Model

POLL_SECONDS = 0.1  # Ctrl-C is seen between polls.
# Cancelled requests hold their places in the queue until the next step. A queue that stays full for longer
# than this, with none of the caller's requests in it, will not clear.
FULL_QUEUE_SECONDS = 120


class Failure(NamedTuple):
    choice: Choice
    cause: Error


class ChoicesFailed(Error):
    def __init__(self, causes: dict[Choice, str]) -> None:
        super().__init__("; ".join(dict.fromkeys(causes.values())))
        self.choices = causes.keys()


class ChoiceRunner:
    """Feeds the engine as its queue's budgets allow. A choice that fails does not stop the others."""

    def __init__(self, model: Model) -> None:
        self._engine = model.engine
        self._most_at_once = self._at_once = model.queue_limit
        self._live: dict[int, Choice] = {}
        self._busy_at = time.monotonic()
        self.backlog: deque[Choice] = deque()  # The caller appends choices, which wait here for the engine.

    @property
    def idle(self) -> bool:
        return not (self._live or self.backlog)

    def step(self, timeout: float = POLL_SECONDS) -> Iterable[Delta | Failure]:
        """Submits what fits, and yields what the engine has made. It waits up to `timeout` for the first."""
        yield from self._submit()
        for output in self._engine.poll(timeout):
            if (choice := self._live.get(output.request)) is None:
                continue
            if output.in_prompt:
                choice.prompt_scores.append(output)
            else:
                yield self._advance(choice, output)

    def cancel(self, choices: Collection[Choice]) -> None:
        """No further event names one of `choices`, even in a `step` that is under way."""
        self.backlog = deque(choice for choice in self.backlog if choice not in choices)
        for request in [request for request, choice in self._live.items() if choice in choices]:
            self._engine.cancel(request)
            del self._live[request]

    def close(self) -> None:
        """Cancels what is left."""
        while self._live:
            self._engine.cancel(self._live.popitem()[0])

    def _submit(self) -> Iterable[Failure]:
        """The engine takes all of a batch or none, so a batch that it refuses is halved."""
        if self._live or not self.backlog:
            self._busy_at = time.monotonic()
        while batch := list(islice(self.backlog, self._at_once)):
            try:
                requests = self._engine.submit([choice.request for choice in batch])
            except (Overloaded, InvalidInput) as refusal:
                self._at_once = max(len(batch) // 2, 1)
                if len(batch) > 1:
                    continue
                if isinstance(refusal, Overloaded) and time.monotonic() - self._busy_at < FULL_QUEUE_SECONDS:
                    return
                yield Failure(self.backlog.popleft(), refusal)
            else:
                for request in requests:
                    self._live[request] = self.backlog.popleft()
                self._busy_at = time.monotonic()
                self._at_once = min(2 * self._at_once, self._most_at_once)

    def _advance(self, choice: Choice, output: Output) -> Delta | Failure:
        if output.finish == "error":
            cause = (InvalidInput if output.no_token_left else Error)(output.error)
            return Failure(self._live.pop(output.request), cause)
        delta = choice.advance(output)
        if delta.finish_reason is not None:
            del self._live[output.request]
            if output.finish is None:
                self._engine.cancel(output.request)
        elif (drafts := output.next_drafts) is not None:
            try:
                self._engine.guide(output.request, choice.next_bitmasks(drafts))
            except InvalidInput as error:
                self._engine.cancel(output.request)
                return Failure(self._live.pop(output.request), error)
        return delta


def run_choices(model: Model, choices: Sequence[Choice]) -> Generator[Delta, None, None]:
    """Closing the generator cancels what is left. ChoicesFailed comes after the other choices' last token."""
    failed: dict[Choice, str] = {}
    with closing(ChoiceRunner(model)) as runner:
        runner.backlog += choices
        while not runner.idle:
            for event in runner.step():
                if isinstance(event, Failure):
                    failed[event.choice] = str(event.cause)
                else:
                    yield event
    if failed:
        raise ChoicesFailed(failed)
