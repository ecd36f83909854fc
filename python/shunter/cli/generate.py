"""`shunter generate`"""

import io
import sys
from typing import Annotated

import typer

from shunter.cli.engine_flags import MODEL_HELP, with_engine_flags
from shunter.generation.blocking import run_choices
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.generation.sampling import SamplingParams
from shunter.text.messages import Message


@with_engine_flags
def generate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    *,
    max_tokens: Annotated[int | None, typer.Option(help="By default, until the model ends its turn.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. By default the checkpoint's.")
    ] = None,
    engine: EngineOptions,
) -> None:
    """Answer one chat message, streamed to the terminal."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=engine.seed)
    loaded = Model(model, engine)
    tokens = loaded.encode(loaded.chat.render([Message("user", prompt)]), add_special_tokens=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model writes characters that some locales lack.
    for delta in run_choices(loaded, loaded.make_choices(tokens, params)):
        print(delta.text, end="", flush=True)
    print()
