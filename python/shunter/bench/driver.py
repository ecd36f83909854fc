"""Loads engines and runs token ids through them."""

import random
from collections.abc import Sequence
from pathlib import Path

from shunter import _core
from shunter.bench.report import CheckFailed
from shunter.model_info.facts import Config, as_folder

TIMEOUT_SECONDS = 600


def load(model: Path | Config, **settings: object) -> _core.Engine:
    """A folder is loaded with its weights, and a bare config gets random ones."""
    with as_folder(model) as folder:
        options = _core.EngineOptions()
        options.model = str(folder)
        if not isinstance(model, Path):
            options.load_format = "dummy"
        for name, value in settings.items():
            setattr(options, name, value)
        return _core.Engine(options)


def request(prompt: Sequence[int], **settings: object) -> _core.Request:
    sampling = _core.SamplingParams()
    for name, value in settings.items():
        setattr(sampling, name, value)
    return _core.Request(prompt, sampling)


def random_prompt(engine: _core.Engine, length: int, source: random.Random) -> list[int]:
    return source.choices(range(engine.info().vocab_size), k=length)


def next_outputs(engine: _core.Engine) -> list[_core.Output]:
    for _ in range(TIMEOUT_SECONDS):  # Short waits let Ctrl-C through.
        if outputs := engine.poll(1):
            for output in outputs:
                if output.finish == "error":
                    raise CheckFailed(f"a request failed: {output.error}")
            return outputs
    raise CheckFailed(f"the engine gave no token within {TIMEOUT_SECONDS} s")


def next_handoff(engine: _core.Engine) -> _core.HandoffEvent:
    """Waits for the next KV transfer event of an engine that has one request."""
    for _ in range(TIMEOUT_SECONDS):
        for event in engine.poll_handoffs(1):
            if event.kind == "failed":
                raise CheckFailed(f"the hand-off failed: {event.cause}")
            return event
    raise CheckFailed(f"a hand-off took over {TIMEOUT_SECONDS} s")


def complete(engine: _core.Engine, requests: Sequence[_core.Request]) -> list[list[_core.Output]]:
    answers: dict[int, list[_core.Output]] = {number: [] for number in engine.submit(requests)}
    unfinished = len(answers)
    while unfinished:
        for output in next_outputs(engine):
            if output.request in answers:
                answers[output.request].append(output)
                unfinished -= output.finish is not None
    return list(answers.values())
