"""A checkpoint's chat template, in the dialect of Jinja that transformers defines."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shunter._core import InvalidInput
from shunter.text.messages import Message

MAX_MESSAGES = 10_000


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # A template comes with the checkpoint, so it is not trusted.
        sandbox = ImmutableSandboxedEnvironment(
            extensions=["jinja2.ext.loopcontrols", _GenerationTag], lstrip_blocks=True, trim_blocks=True
        )
        sandbox.filters["tojson"] = _to_json
        names = {
            **special_tokens,
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template = sandbox.from_string(source, globals=names)
        except TemplateSyntaxError as error:
            raise InvalidInput(f"the chat template is malformed at line {error.lineno}: {error}") from error

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        guard: Callable[[str], str] = str,
    ) -> str:
        """`guard` is applied to each of the caller's strings."""
        if not 1 <= len(messages) <= MAX_MESSAGES:
            raise InvalidInput(f"messages must have 1 to {MAX_MESSAGES} entries, but has {len(messages)}")
        turns = [{name: guard(text) for name, text in message.for_template().items()} for message in messages]
        try:
            return self._template.render(messages=turns, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # A template can raise whatever a Python expression can.
            raise InvalidInput(f"the chat template refused these messages: {error}") from error
