"""Running choices on the calling thread, for callers that have the engine to themselves."""

from collections.abc import Generator, Sequence
from contextlib import suppress

from shunter._core import Overloaded
from shunter.generation.choice import Choice, Delta
from shunter.generation.model import Model

POLL_SECONDS = 0.1  # Ctrl-C is seen between polls.


def run_choices(model: Model, choices: Sequence[Choice]) -> Generator[Delta, None, None]:
    """Feeds the engine as its queue allows. Closing the generator cancels what is left."""
    engine = model.engine
    live: dict[int, Choice] = {}
    submitted = 0
    try:
        while live or submitted < len(choices):
            if batch := choices[submitted : submitted + model.queue_limit - len(live)]:
                # Cancelled requests may still hold places in the queue, until the next step.
                with suppress(Overloaded):
                    live.update(zip(engine.submit([choice.request for choice in batch]), batch, strict=True))
                    submitted += len(batch)
            for output in engine.poll(POLL_SECONDS):
                if (choice := live.get(output.request)) is not None:
                    delta = choice.advance(output)
                    if delta.finish_reason is not None:
                        del live[output.request]
                        if output.finish is None:
                            engine.cancel(output.request)
                    yield delta
    finally:
        for request in live:
            engine.cancel(request)
