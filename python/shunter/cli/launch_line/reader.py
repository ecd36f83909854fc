"""Reads flags in each of the spellings that vLLM takes."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from shunter.cli.launch_line.vllm_flags import Arity

_FLAG = re.compile(r"--?[A-Za-z]")  # A negative number is a value.
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", re.ASCII)


@dataclass
class Given:
    spelling: str  # This is how the user wrote the flag, for messages.
    values: list[str] = field(default_factory=list)
    on: bool = True  # It is false for a switch that was turned off.


@dataclass(frozen=True)
class Vocabulary:
    """Names have dashes, and none in front."""

    arities: Mapping[str, Arity]
    short_names: Mapping[str, str]
    # Each use of these adds to the earlier ones. Of any other flag, the last use counts.
    cumulative: frozenset[str]

    def find(self, spelling: str) -> tuple[str, bool] | None:
        """The flag's name, and whether this spelling turns it on."""
        if spelling in self.short_names:
            return self.short_names[spelling], True
        if not spelling.startswith("--"):
            return None
        name = spelling[2:].replace("_", "-")
        if name in self.arities:
            return name, True
        plain = name.removeprefix("no-")
        verb, _, rest = plain.partition("-")
        opposite = {"enable": f"disable-{rest}", "disable": f"enable-{rest}"}.get(verb, "")
        for switch, on in ((plain, plain == name), (opposite, plain != name)):
            if self.arities.get(switch) is Arity.SWITCH:
                return switch, on
        longer = [known for known in self.arities if known.startswith(name)]
        return (longer[0], True) if len(longer) == 1 else None  # As argparse does, take any unique beginning.

    def can_be_value(self, word: str) -> bool:
        """For the word right after a flag that needs one. A random key may begin with a dash."""
        return not word.startswith("--") and re.split("[=.]", _split_level(word))[0] not in self.short_names

    def guess(self, spelling: str) -> str:
        name = spelling.lstrip("-").replace("_", "-")
        close = [known for known in self.arities if known.startswith(name)]
        close = close or difflib.get_close_matches(name, self.arities, n=1, cutoff=0.8)
        if not close:
            return "There is no such flag. See --help."
        return f"There is no such flag. Did you mean {' or '.join(f'--{known}' for known in close[:3])}?"


@dataclass
class Line:
    flags: dict[str, Given] = field(default_factory=dict)
    positionals: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)  # Each is a flag and what to do about it.
    # For each flag that took several words, the last of them, which may be MODEL.
    last_of_several: dict[str, str] = field(default_factory=dict)

    def set_key(
        self, name: str, keys: Sequence[str], value: Any, spelling: str, *, extend: bool = False
    ) -> None:
        """Sets one value inside a flag that takes a JSON object."""
        given = self.flags.setdefault(name, Given(spelling, ["{}"]))
        try:
            tree = branch = json.loads(given.values[0])
            for key in keys[:-1]:
                branch = branch.setdefault(key, {})
            branch[keys[-1]] = branch.get(keys[-1], []) + value if extend else value
        except (ValueError, TypeError, AttributeError, IndexError, RecursionError):
            self.problems.append((spelling, f"--{name} has no JSON object to put this in."))
        else:
            given.values = [json.dumps(tree)]


def read_words(words: Sequence[str], vocabulary: Vocabulary, line: Line) -> None:
    """Adds to `line`. What it has already, from a file, gives way."""
    rest, seen = list(reversed(words)), set()
    while rest:
        word = rest.pop()
        if word == "--":
            line.positionals += reversed(rest)
            return
        if not _FLAG.match(word):
            line.positionals.append(word)
            continue
        flag, equals, value = _split_level(word).partition("=")
        spelling, *keys = flag.split(".")
        values = [value] if equals else []
        if (found := vocabulary.find(spelling)) is None:
            line.problems.append((spelling, vocabulary.guess(spelling)))
            while not equals and rest and not _FLAG.match(rest[-1]):
                rest.pop()  # These are probably its values, which may be secret.
            continue
        name, on = found
        arity = vocabulary.arities[name]
        if not equals and arity is not Arity.SWITCH and rest and vocabulary.can_be_value(rest[-1]):
            values.append(rest.pop())
        while (
            not equals and arity is Arity.SEVERAL and rest and rest[-1] != "--" and not _FLAG.match(rest[-1])
        ):
            values.append(rest.pop())
        if arity is Arity.SWITCH and (values or keys):
            line.problems.append((spelling, f"It takes no value. To turn it off, write --no-{name}."))
        elif keys and len(values) == 1:
            set_dotted(line, name, keys, values[0], spelling)
        elif arity is not Arity.SWITCH and not values and name != "hf-token":
            line.problems.append((flag, "It needs a value."))
        else:
            earlier = line.flags[name].values if name in seen and name in vocabulary.cumulative else []
            line.flags[name] = Given(spelling, earlier + values, on)
            seen.add(name)
            if len(values) > 1:
                line.last_of_several[name] = values[-1]


def _split_level(word: str) -> str:
    """-O3 is the one flag whose value may follow without a space."""
    return re.sub(r"^-O(?=\d$)", "-O=", word)


def set_dotted(line: Line, name: str, keys: Sequence[str], text: str, spelling: str) -> None:
    """`--flag.a.b 1` is {"a": {"b": 1}}, and `--flag.a+ x,y` adds two strings to a list."""
    if keys[-1].endswith("+"):
        line.set_key(name, [*keys[:-1], keys[-1][:-1]], text.split(","), spelling, extend=True)
    else:
        line.set_key(name, keys, json_value(text), spelling)


def json_value(text: str) -> Any:
    """Text that is neither JSON nor a size is a string."""
    try:
        return json.loads(expand_size(text))
    except (ValueError, RecursionError):
        return text


def expand_size(text: str) -> str:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Any other text stays as it is."""
    if (size := _SIZE.fullmatch(text.strip())) is None:
        return text
    number, suffix, base = (size[1], size[2], 1000) if size[1] else (size[3], size[4], 1024)
    return str(int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1)))
