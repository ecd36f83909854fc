"""`--config`: a YAML file whose keys are flags."""

import json
from pathlib import Path

import yaml

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_text
from shunter.cli.launch_line.reader import Given, Line, Vocabulary, set_dotted
from shunter.cli.launch_line.vllm_flags import Arity

MAX_CHARACTERS = 2**20
NULL_TAG = "tag:yaml.org,2002:null"
SECRETS = ("api-key", "cluster-secret")
BOOLEANS = yaml.SafeLoader.bool_values


def read_config_file(path: Path, vocabulary: Vocabulary) -> Line:
    """A scalar is taken as it was typed. YAML's own types would make 1.1 of the name 1.10."""
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{path} has {len(text)} characters, but the limit is {MAX_CHARACTERS}")
    line = Line()
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InvalidInput(f"{path} must map flags to values, as in `max-model-len: 32768`")
        loader.flatten_mapping(root)
        for key, node in root.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidInput(f"{path}, line {key.start_mark.line + 1}: a key must be a flag's name")
            where = f"{key.value} ({path.name}, line {key.start_mark.line + 1})"
            _read_entry(key.value, node, where, loader, vocabulary, line)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"{path} is malformed: {_cause(error)}") from error
    return line


def _read_entry(
    key: str, node: yaml.Node, where: str, loader: yaml.SafeLoader, vocabulary: Vocabulary, line: Line
) -> None:
    flag, *keys = key.strip().lstrip("-").split(".")
    found = vocabulary.find(f"-{flag}") or vocabulary.find(f"--{flag}")
    if found is None or found[0] in ("config", "help"):
        line.problems.append(
            (where, vocabulary.guess(flag) if found is None else "It cannot stand in a file.")
        )
        return
    name, on = found
    arity = vocabulary.arities[name]

    def text_of(node: yaml.Node) -> str:
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        text = ""
        for part in json.JSONEncoder(default=str).iterencode(loader.construct_object(node, deep=True)):
            if len(text := text + part) > MAX_CHARACTERS:  # Aliases can multiply a short file.
                raise ValueError(f"{where} is longer than {MAX_CHARACTERS} characters")
        return text

    if node.tag == NULL_TAG or (arity is Arity.SEVERAL and node.value == []):
        if name in SECRETS:  # A template left it empty, and an open server was not meant.
            line.problems.append((where, "It needs a value. To serve without one, remove the key."))
    elif arity is Arity.SWITCH:
        if (wanted := BOOLEANS.get(text_of(node).lower())) is None:
            line.problems.append((where, "It must be true or false."))
        else:
            line.flags[name] = Given(where, on=on == wanted)
    elif keys:
        set_dotted(line, name, keys, text_of(node), where)
    elif arity is Arity.SEVERAL and isinstance(node, yaml.SequenceNode):
        line.flags[name] = Given(where, [*map(text_of, node.value)])
    else:
        line.flags[name] = Given(where, [text_of(node)])


def _cause(error: Exception) -> str:
    """PyYAML's own text quotes the line, which may hold a key."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, at line {error.problem_mark.line + 1}"
    return str(error)
