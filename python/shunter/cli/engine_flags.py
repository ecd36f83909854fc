"""Gives a command one flag for each field of EngineOptions."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from shunter.cli.launch_line.reader import expand_size
from shunter.generation.options import EngineOptions

MODEL_HELP = "A checkpoint's folder, or its name on the Hugging Face hub."


def parse_count(given: str | int) -> int:
    try:
        return int(expand_size(str(given)))
    except ValueError:
        raise typer.BadParameter(f"{given!r} is not a whole number, such as 32768, 32K or 32.5k") from None


def _annotation_for(option: Field[Any]) -> Any:
    short = option.metadata["short_flag"]
    names = (f"--{option.name.replace('_', '-')}", short) if short else ()
    kind = option.metadata["flag_type"] or option.type
    size: dict[str, Any] = {"parser": parse_count, "metavar": "N"} if kind in (int, int | None) else {}
    return Annotated[
        kind, typer.Option(*names, help=option.metadata["help"], rich_help_panel="Engine", **size)
    ]


def with_engine_flags(command: Callable[..., None], only: Collection[str] = ()) -> Callable[..., None]:
    """Replaces the parameter `engine: EngineOptions` in the signature that typer reads.

    If `only` names some fields, the others get no flag and keep their defaults.
    """
    flags = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=_annotation_for(option),
        )
        for option in fields(EngineOptions)
        if not only or option.name in only
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        engine = EngineOptions(**{flag.name: arguments.pop(flag.name) for flag in flags})
        command(**arguments, engine=engine)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "engine"]
    return with_parameters(run, [*own, *flags])


def with_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Sets the signature that typer reads."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
