"""Runs choices on the calling thread, for callers that have the engine to themselves."""

from collections.abc import Generator, Sequence
from contextlib import suppress

from shunter._core import Error, Overloaded
from shunter.generation.choice import Choice, Delta
from shunter.generation.model import Model

POLL_SECONDS = 0.1  # Ctrl-C is seen between polls.


class ChoicesFailed(Error):
    def __init__(self, causes: dict[Choice, str]) -> None:
        super().__init__("; ".join(dict.fromkeys(causes.values())))
        self.choices = causes.keys()


def run_choices(model: Model, choices: Sequence[Choice]) -> Generator[Delta, None, None]:
    """Feeds the engine as its queue allows. Closing the generator cancels what is left.

    A choice that fails does not stop the others: ChoicesFailed comes after their last token.
    """
    engine = model.engine
    live: dict[int, Choice] = {}
    failed: dict[Choice, str] = {}
    submitted = 0
    try:
        while live or submitted < len(choices):
            if batch := choices[submitted : submitted + model.queue_limit - len(live)]:
                # Cancelled requests may still hold places in the queue, until the next step.
                with suppress(Overloaded):
                    live.update(zip(engine.submit([choice.request for choice in batch]), batch, strict=True))
                    submitted += len(batch)
            for output in engine.poll(POLL_SECONDS):
                if (choice := live.get(output.request)) is None:
                    continue
                if output.finish == "error":
                    failed[live.pop(output.request)] = output.error
                    continue
                delta = choice.advance(output)
                if delta.finish_reason is not None:
                    del live[output.request]
                    if output.finish is None:
                        engine.cancel(output.request)
                yield delta
        if failed:
            raise ChoicesFailed(failed)
    finally:
        for request in live:
            engine.cancel(request)
