"""A checkpoint's conventions for chats: how a conversation becomes a prompt, and how its answer is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shunter._core import InvalidInput
from shunter.checkpoint.deepseek_templates import ENCODERS
from shunter.checkpoint.tokenizer_config import TokenizerConfig, read_chat_template
from shunter.text.chat.output_parser import END_THINK, THINK, OutputSpec
from shunter.text.chat.template import ChatTemplate
from shunter.text.messages import JsonObject, Message
from shunter.text.tokenizer import GuardedText, Tokenizer
from shunter.text.tool_calls.formats import CALL_FORMATS, FORMAT_ALIASES
from shunter.text.tool_calls.tools import read_tools

TOOL_CALL_PARSERS = ("auto", *sorted([*CALL_FORMATS, *FORMAT_ALIASES]))
# All of these families put reasoning between the same two tags.
REASONING_PARSERS = (
    *("auto", "none", "deepseek_r1", "deepseek_v3", "deepseek_v32", "deepseek_v4"),
    *("glm45", "glm47", "kimi_k2", "qwen3"),
)
THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen reads the first, DeepSeek and Kimi the second.


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | Path | None = None  # A string is the template itself.
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, given, known in (
            ("--tool-call-parser", self.tool_call_parser, TOOL_CALL_PARSERS),
            ("--reasoning-parser", self.reasoning_parser, REASONING_PARSERS),
        ):
            if given not in known:
                raise InvalidInput(f"{flag} must be one of {', '.join(known)}, but is {given!r}")


@dataclass(frozen=True)
class ContinuedChat(GuardedText):
    """A prompt that ends inside its last message."""

    in_reasoning: bool  # That message has opened its reasoning, and not closed it.


class Chat:
    """Any thread may call its methods."""

    def __init__(self, config: TokenizerConfig, tokenizer: Tokenizer | None, options: ChatOptions) -> None:
        given = read_chat_template(path) if isinstance(path := options.chat_template, Path) else path
        source = config.chat_template if given is None else given
        self._tokenizer = tokenizer
        self.special_tokens = config.special_tokens
        self._default_variables = options.default_chat_template_kwargs

        def first_known(signatures: Sequence[str], by_family: Sequence[str] = ()) -> str | None:
            """The template goes first, since models that share a vocabulary differ in their formats."""
            known = [signature for signature in signatures if signature in (source or "")]
            known += by_family
            known += [
                signature
                for signature in signatures
                if tokenizer and tokenizer.token_id(signature) is not None
            ]
            return known[0] if known else None

        self.call_format: str | None = FORMAT_ALIASES.get(options.tool_call_parser, options.tool_call_parser)
        if self.call_format == "auto":
            names: dict[str | None, str] = {calls.signature: name for name, calls in CALL_FORMATS.items()}
            # DeepSeek's vocabularies have every format's tokens, and a template may spell DSML in pieces.
            by_family = [CALL_FORMATS[config.model_type].signature] if config.model_type in ENCODERS else []
            signatures = [calls.signature for calls in CALL_FORMATS.values()]
            self.call_format = names.get(first_known(signatures, by_family))
        self._calls = CALL_FORMATS[self.call_format] if self.call_format else None
        self._template = None if source is None else ChatTemplate(source, config.special_tokens, self._calls)
        self.may_reason = options.reasoning_parser != "none"
        if options.reasoning_parser == "auto":
            self.may_reason = first_known([END_THINK]) is not None
        self.settings = (
            source,
            config.special_tokens,
            self.call_format,
            self.may_reason,
            self._default_variables,
        )

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[JsonObject] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
    ) -> GuardedText:
        """Returns the prompt. Encode it without special tokens: the template has written those it wants."""
        if self._template is None:
            raise InvalidInput("this checkpoint has no chat template, so it can only complete plain prompts")
        if self._tokenizer is None:
            raise InvalidInput("a chat needs tokenizer.json or tiktoken.model, but there is neither")
        read_tools(tools)  # A template would print malformed ones without complaint.
        text = self._template.render(
            messages,
            tools=tools,
            variables={**self._default_variables, **_with_effort(variables or {}, reasoning_effort)},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            guard=self._tokenizer.guard,  # Otherwise a message could end its own turn and forge the next.
        )
        if not continue_final_message:
            return GuardedText(text)
        words = messages[-1].text()
        return ContinuedChat(text, in_reasoning=words.lstrip().startswith(THINK) and END_THINK not in words)

    def output_spec(
        self, prompt: GuardedText, tools: Sequence[JsonObject], *, one_call: bool, forced: bool = False
    ) -> OutputSpec | None:
        """Says how to parse the output. Returns None if all of it is content."""
        if tools and self.call_format is None:
            raise InvalidInput(
                "tools need a format for calls, but the checkpoint shows none that Shunter knows; "
                "start the server with --tool-call-parser"
            )
        if not (tools or self.may_reason):
            return None
        continued = isinstance(prompt, ContinuedChat) and prompt.in_reasoning
        return OutputSpec(
            may_reason=self.may_reason,
            reasoning_begun=self.may_reason and (continued or prompt.marked.rstrip().endswith(THINK)),
            calls=self._calls if tools else None,
            tools=read_tools(tools),
            one_call=one_call,
            forced=forced,
        )


def _with_effort(variables: Mapping[str, Any], effort: str | None) -> Mapping[str, Any]:
    """Few templates read an effort, so it also sets their switch for reasoning, unless the caller has."""
    if effort is None:
        return variables
    switches = (
        {} if variables.keys() & THINKING_SWITCHES else dict.fromkeys(THINKING_SWITCHES, effort != "none")
    )
    return {**variables, **switches, "reasoning_effort": effort}
