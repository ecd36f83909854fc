"""A checkpoint's chat template, in the dialect of Jinja that transformers defines."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from shunter._core import InvalidInput
from shunter.text.chat.history import History
from shunter.text.chat.sandbox import Sandbox
from shunter.text.chat.template_json import Arguments, BrokenArguments, to_json
from shunter.text.chat.tool_listing import tool_listing
from shunter.text.chat.typescript_tools import typescript_tools
from shunter.text.messages import JsonObject, Message
from shunter.text.tokenizer import CUT
from shunter.text.tool_calls.formats import CallFormat

MAX_MESSAGES = 10_000
MAX_VALUES = 200_000  # This limit covers the messages, tools and variables together, at any depth.
# Marks where a continued message ends. It is a lone surrogate, so no valid text holds it.
END_OF_MESSAGE = "\udffe"
TYPESCRIPT_TOOLS = "tools_ts_str"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _guarded(root: JsonObject, guard: Callable[[str], str]) -> JsonObject:
    """Returns a copy with `guard` applied to every string."""
    count = len(root)
    names: dict[Any, Any] = {}  # Tools and messages repeat a few keys hundreds of times.

    def copy_name(name: Any) -> Any:
        if not isinstance(name, str):
            return copy(name)
        # Templates write keys and names into tags, whose brackets could complete a special token.
        names[name] = guard(name) if name.isidentifier() else guard(f"<{name}>")[1:-1]
        return names[name]

    def copy(value: Any) -> Any:
        nonlocal count
        if isinstance(value, str):
            return guard(value)
        if not isinstance(value, (dict, list, tuple)):
            return value
        if (count := count + len(value) * (2 if isinstance(value, dict) else 1)) > MAX_VALUES:
            raise InvalidInput(f"the messages and tools hold more than the limit of {MAX_VALUES} values")
        if not isinstance(value, dict):
            return list(map(copy, value))
        copied = {}
        for key, member in value.items():
            copied[names.get(key) or copy_name(key)] = copy_name(member) if key == "name" else copy(member)
        return copied

    try:
        return {name: copy(value) for name, value in root.items()}
    except RecursionError as error:
        raise InvalidInput("a tool, a call or a template variable is nested too deeply") from error


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], calls: CallFormat | None = None
    ) -> None:
        # A template comes with the checkpoint, so it is not trusted.
        sandbox = Sandbox(
            extensions=["jinja2.ext.loopcontrols", _GenerationTag], lstrip_blocks=True, trim_blocks=True
        )
        sandbox.filters["tojson"] = to_json
        names = {
            **special_tokens,
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            tree = sandbox.parse(source)
            self._variables = {node.name for node in tree.find_all(nodes.Name)}
            self._template = sandbox.from_string(tree, globals=names)
        except TemplateSyntaxError as error:
            raise InvalidInput(f"the chat template is malformed at line {error.lineno}: {error}") from error
        self._reserved = {*names, *sandbox.globals, "messages", "add_generation_prompt"}
        self._source, self._calls = source, calls
        self._history = History(
            lambda turns: self._render({"messages": turns, "add_generation_prompt": True}), calls, source
        )

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[JsonObject] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        guard: Callable[[str], str] = str,
    ) -> str:
        """`guard` is applied to each of the caller's strings."""
        if not 1 <= len(messages) <= MAX_MESSAGES:
            raise InvalidInput(f"messages must have 1 to {MAX_MESSAGES} entries, but has {len(messages)}")
        if taken := sorted(self._reserved.intersection(variables or ())):
            raise InvalidInput(f"chat_template_kwargs cannot set {taken[0]!r}")
        given = {
            **(variables or {}),
            "messages": [message.for_template() for message in messages],
            "tools": list(tools) or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        context = _guarded(given, guard)
        turns = context["messages"]
        for turn in turns:
            for function in (call["function"] for call in turn.get("tool_calls", ())):
                kind = BrokenArguments if isinstance(function["arguments"], str) else Arguments
                function["arguments"] = kind(function["arguments"])
        if tools and TYPESCRIPT_TOOLS in self._variables:
            context[TYPESCRIPT_TOOLS] = typescript_tools(context["tools"])
        if tools and "tools" not in self._variables:
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            listing = tool_listing(context["tools"], self._calls, self._source)
            turns[0]["content"] = "\n\n".join(filter(None, [turns[0]["content"], listing]))
        if continue_final_message:
            return self._render_open_ended(context)
        return self._render(context | {"messages": self._history.fit(turns)})

    def _render_open_ended(self, context: JsonObject) -> str:
        """Leaves out whatever the template writes after the last message's text."""
        turns = context["messages"]
        if turns[-1].get("tool_calls"):
            raise InvalidInput("continue_final_message cannot continue a message that has tool calls")
        words = turns[-1]["content"]
        turns[-1]["content"] = f"{words}{END_OF_MESSAGE} "  # The space shows whether the template trims.
        whole = self._render(context | {"messages": self._history.fit(turns)})
        prompt, _, rest = whole.partition(END_OF_MESSAGE)
        if whole.count(END_OF_MESSAGE) != 1 or words.strip().replace(CUT, "") not in prompt.replace(CUT, ""):
            raise InvalidInput(
                "continue_final_message is set, but the chat template rewrites the last message"
            )
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, context: JsonObject) -> str:
        try:
            return self._template.render(context)
        except Exception as error:  # A template can raise whatever a Python expression can.
            raise InvalidInput(f"the chat template refused these messages: {error}") from error
