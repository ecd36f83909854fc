"""Runs two models over one text, one after the other. The first one's logits wait in a temporary file."""

import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from shunter import _core
from shunter._core import InvalidInput
from shunter.checkpoint.files import FileVersions
from shunter.evaluate.windows import vocabulary_size
from shunter.generation.blocking import POLL_SECONDS
from shunter.generation.options import EngineOptions
from shunter.generation.progress import loading_bar

LOGIT_BYTES = 4
STEP_LOGITS = 256  # A step returns this many rows of logits, which is 156 MB with Qwen's vocabulary.

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


@dataclass(frozen=True)
class Side:
    role: str
    folder: Path
    options: EngineOptions


@dataclass(frozen=True)
class Comparison:
    tokens: int  # This counts the tokens that were predicted.
    reference_perplexity: float
    candidate_perplexity: float
    kl_divergence: float  # This is the mean, in nats.
    kl_divergence_p99: float
    top1_agreement: float


def compare(
    reference: Side,
    candidate: Side,
    windows: list[list[int]],
    progress: Progress = lambda title: nullcontext(lambda done, total: None),
) -> Comparison:
    row_bytes = vocabulary_size(reference.folder) * LOGIT_BYTES
    _require_space(_predictions(windows) * row_bytes)
    # The candidate may be the reference's own folder, which is then read twice.
    with tempfile.TemporaryFile() as saved, FileVersions(candidate.folder).unchanged():
        with closing(_predict(reference, windows, progress)) as outputs:
            saved.writelines(output.logits for output in outputs)
        saved.seek(0)
        with closing(_predict(candidate, windows, progress)) as outputs:
            rows = [_core.compare_logits(saved.read(row_bytes), out.logits, out.token) for out in outputs]
    first, second, divergences, agreements = zip(*rows, strict=True)
    return Comparison(
        tokens=len(rows),
        reference_perplexity=_perplexity(reference, first),
        candidate_perplexity=_perplexity(candidate, second),
        kl_divergence=statistics.fmean(divergences),
        kl_divergence_p99=sorted(divergences)[math.ceil(0.99 * len(rows)) - 1],
        top1_agreement=statistics.fmean(agreements),
    )


def _predictions(windows: list[list[int]]) -> int:
    return sum(len(window) - 1 for window in windows)


def _require_space(needed: int) -> None:
    folder = tempfile.gettempdir()
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InvalidInput(
            f"the reference's logits need {needed / 1e9:.2f} GB, but {folder} has {free / 1e9:.2f} GB free: "
            "lower --max-tokens, or set TMPDIR"
        )


def _perplexity(model: Side, logprobs: tuple[float, ...]) -> float:
    loss = -statistics.fmean(logprobs)
    if not loss < math.log(sys.float_info.max):
        raise InvalidInput(
            f"the {model.role}, {model.folder}, has no finite perplexity: its weights are damaged"
        )
    return math.exp(loss)


def _predict(
    model: Side, windows: list[list[int]], progress: Progress
) -> Generator[_core.Output, None, None]:
    """Yields an output for each token of a window but the first. Windows run one at a time, to bound
    memory."""
    settings = model.options.for_engine(model.folder)
    settings.max_prompt_logits = STEP_LOGITS
    with loading_bar() as on_progress:
        engine = _core.Engine(settings, on_progress)
    sampling = _core.SamplingParams()
    sampling.max_tokens = 1
    with closing(engine), progress(f"Running the {model.role}") as on_progress:
        if len(windows[0]) >= (limit := engine.info().max_model_len):
            raise InvalidInput(f"--context must be less than the {model.role}'s maximum length, {limit}")
        done, total = 0, _predictions(windows)
        for window in windows:
            engine.submit([_core.Request(window, sampling, prompt_logits=True)])
            for output in _prompt_outputs(engine, model):
                yield output
                done += 1
                on_progress(done, total)


def _prompt_outputs(engine: _core.Engine, model: Side) -> Iterator[_core.Output]:
    while True:
        for output in engine.poll(POLL_SECONDS):
            if output.finish == "error":
                raise InvalidInput(f"the {model.role}, {model.folder}, failed on the text: {output.error}")
            if output.finish is not None:
                return
            yield output
