"""The `serve` command's parser, which takes a vLLM launch line before typer sees the flags."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typer.core import TyperOption

from shunter._core import InvalidInput
from shunter.cli.launch_line import vllm_flags
from shunter.cli.launch_line.config_file import read_config_file
from shunter.cli.launch_line.help import GroupedCommand
from shunter.cli.launch_line.reader import Line, Vocabulary, read_words
from shunter.cli.launch_line.translate import Translation
from shunter.cli.launch_line.vllm_flags import Arity

NOTE = "shunter.note"  # This key of the context's `meta` holds the log line about ignored flags.


class UnusableFlags(InvalidInput):
    """Its message has a line for each flag."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class LaunchCommand(GroupedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            option.opts[0].removeprefix("--"): option
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
        }
        line = _read(args, _vocabulary(options))
        if "help" in line.flags:
            return super().parse_args(ctx, ["--help"])
        exit_status = 2 if line.problems else 1  # As in every command, 2 means that the line is malformed.
        translation = Translation(line, options)
        if line.problems:
            raise UnusableFlags(_describe(line.problems), exit_status)
        os.environ.update(translation.environment)
        ctx.meta[NOTE] = translation.note
        return super().parse_args(ctx, _words(line, options))


def _vocabulary(options: Mapping[str, TyperOption]) -> Vocabulary:
    own = {
        name: Arity.SWITCH if option.is_flag else Arity.SEVERAL if option.multiple else Arity.ONE
        for name, option in options.items()
    }
    arities = {name: flag.arity for name, flag in vllm_flags.FLAGS.items()} | own
    short_names = {short: name for name, option in options.items() for short in option.opts[1:]}
    return Vocabulary(
        arities,
        {short: name for short, name in vllm_flags.SHORT_NAMES.items() if name in arities} | short_names,
        frozenset(name for name, option in options.items() if option.multiple) - {"served-model-name"},
    )


def _read(words: Sequence[str], vocabulary: Vocabulary) -> Line:
    """The command line overrules the --config file. The result's only positional word is the model."""
    line = Line()
    read_words(words, vocabulary, line)
    named = line.flags.get("model")
    if (config := line.flags.get("config")) is not None and "help" not in line.flags:
        line = read_config_file(Path(config.values[0]), vocabulary)
        read_words(words, vocabulary, line)
        del line.flags["config"]
    model = line.flags.pop("model", None)
    if named and line.positionals and named.values != line.positionals:
        line.problems.append(("--model", "It names another model than MODEL. Give only one."))
    if not line.positionals and model:
        line.positionals = model.values
    elif not line.positionals and len(line.last_of_several) > 1:  # A wrong guess could take a key for MODEL.
        lists = " and ".join(f"--{name}" for name in line.last_of_several)
        line.problems.append((lists, "Each may end in MODEL. Put MODEL first, or name it with --model."))
    elif not line.positionals and line.last_of_several:  # This is the case of `--api-key KEY MODEL`.
        name, word = line.last_of_several.popitem()
        line.flags[name].values = [value for value in line.flags[name].values if value != word] or [word]
        line.positionals = [word]
    return line


def _describe(problems: Sequence[tuple[str, str]]) -> str:
    if len(problems) == 1:
        return f"cannot use {problems[0][0]}: {problems[0][1]}"
    return "\n  ".join(
        [f"cannot use {len(problems)} of the flags:", *(f"{flag}: {advice}" for flag, advice in problems)]
    )


def _words(line: Line, options: Mapping[str, TyperOption]) -> list[str]:
    words = []
    for name, given in line.flags.items():
        option = options[name]
        if option.is_flag:
            words += option.opts[:1] if given.on else option.secondary_opts[:1]
        words += [f"--{name}={value}" for value in given.values]
    return [*words, "--", *line.positionals]
