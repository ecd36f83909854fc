"""`shunter eval`"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from shunter import InvalidInput, _core
from shunter.cli.engine_flags import MODEL_HELP, with_engine_flags
from shunter.cli.progress import progress_bar
from shunter.evaluate.compare import Comparison, Side, compare
from shunter.evaluate.windows import read_sample, shared_windows
from shunter.generation.options import EngineOptions


@with_engine_flags
def evaluate(
    reference: Annotated[str, typer.Argument(help=MODEL_HELP)],
    candidate: Annotated[
        str | None, typer.Argument(help="Likewise. With --quantization it is by default the reference.")
    ] = None,
    *,
    text: Annotated[Path, typer.Option(help="A UTF-8 text file.")],
    max_tokens: Annotated[int, typer.Option(min=2, max=1 << 24, help="Tokens to read of the text.")] = 4096,
    context: Annotated[
        int, typer.Option(min=2, help="The text is read in windows of this many tokens.")
    ] = 512,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    engine: EngineOptions,
) -> None:
    """Compare two checkpoints on a text. Engine flags apply to both, --quantization to the candidate."""
    if candidate is None and engine.quantization is None:
        raise InvalidInput("there is nothing to compare with: name a candidate, or give --quantization")
    if engine.load_format == "dummy":
        raise InvalidInput("random weights cannot be evaluated: leave out --load-format dummy")
    sample = read_sample(text, max_tokens)
    located = replace(engine, revision=None)
    first = Side("reference", engine.locate(reference), replace(located, quantization=None))
    second = Side("candidate", first.folder if candidate is None else engine.locate(candidate), located)
    for side in (first, second):
        _core.check_model(side.folder)  # A fault in the candidate should not wait for the reference's run.
    windows = shared_windows(first.folder, second.folder, sample, context, max_tokens)
    result = compare(first, second, windows, progress_bar)
    print(json.dumps(asdict(result), indent=2) if as_json else _table(result))


def _table(result: Comparison) -> str:
    change = result.candidate_perplexity / result.reference_perplexity - 1
    return (
        f"predicted tokens      {result.tokens}\n"
        f"reference perplexity  {result.reference_perplexity:.4f}\n"
        f"candidate perplexity  {result.candidate_perplexity:.4f} ({change:+.2%})\n"
        f"KL divergence         {result.kl_divergence:.5f} (99th percentile {result.kl_divergence_p99:.5f})\n"
        f"top-1 agreement       {result.top1_agreement:.2%}"
    )
