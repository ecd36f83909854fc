"""The bodies of Anthropic's requests. Null means the same as absent."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import msgspec

from shunter.api.agents.request import MessageBuilder, count_tokens, unsupported
from shunter.api.messages.content import ContentBlock, OutputConfig, OutputFormat, Turn, read_turns
from shunter.api.messages.reply import MessagesReply, WarmingReply
from shunter.api.messages.tools import Tool, Toolset
from shunter.api.neutral.events import Generation
from shunter.api.neutral.request import Conversation, GenerationRequest, NamedTool
from shunter.generation.model import Model
from shunter.generation.sampling import RANGES, SamplingParams, check_range
from shunter.http.bodies import decode_json
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject, Message

# Ignoring one of these would answer a different question, so each is refused unless it is empty. Other
# unknown fields, such as `metadata` and `cache_control`, are ignored.
UNSUPPORTED = (
    "compaction",
    "container",
    "kv_transfer_params",
    "mcp_servers",
    "resumption",
    "thread",
    "vllm_xargs",
)
# Each effort stands for thinking budgets up to a number of tokens. Larger ones are "high".
BUDGET_EFFORTS = {"low": 4096, "medium": 16384}


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    display: str | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class KeptTurns(msgspec.Struct):
    type: str
    value: Annotated[int, msgspec.Meta(ge=0)] = 1


class ContextEdit(msgspec.Struct):
    type: str
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(msgspec.Struct):
    edits: list[ContextEdit] | None = None


class CountTokensRequest(msgspec.Struct, kw_only=True):
    """The fields that make the prompt."""

    model: str | None = None
    messages: list[Turn]
    system: str | list[ContentBlock] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: JsonObject | None = None
    compaction: JsonObject | None = None
    container: str | JsonObject | None = None
    kv_transfer_params: JsonObject | None = None
    mcp_servers: list[JsonObject] | None = None
    resumption: JsonObject | None = None
    thread: JsonObject | None = None
    vllm_xargs: JsonObject | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return decode_json(body, cls)

    def answer(self, model: Model) -> JsonObject:
        return count_tokens(self._conversation(), model)

    def _conversation(self) -> Conversation:
        for name in UNSUPPORTED:
            if getattr(self, name):
                raise unsupported(name, f"{name} is not supported")
        if self.output_config and self.output_config.task_budget:
            raise unsupported("output_config", "output_config.task_budget is not supported")
        if not self.messages:
            raise ApiError(400, "messages: at least one message is required", param="messages")
        history, toolset = MessageBuilder(), Toolset(self.tools or ())
        read_turns([Turn("system", self.system or ""), *self.messages], history, toolset)
        messages = history.messages()
        if messages and messages[-1] == Message("assistant"):  # An empty prefill.
            messages.pop()
        for edit in (self.context_management and self.context_management.edits) or ():
            _apply_edit(edit, messages)
        choice = self.tool_choice or ToolChoice("auto")
        return Conversation(
            messages=messages,
            tools=() if choice.type == "none" else toolset.functions(),
            tool_choice=_tool_choice(choice),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_variables=self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
            reasoning_effort=self._effort(),
        )

    def _effort(self) -> str | None:
        """None leaves it to the chat template whether the model reasons."""
        if self.thinking and self.thinking.type in ("disabled", "between_tools"):
            return "none"
        for config in [*(turn.output_config for turn in reversed(self.messages)), self.output_config]:
            if config and config.effort:
                return config.effort
        if self.thinking is None:
            return None
        if (budget := self.thinking.budget_tokens) is None:
            return "high"
        return next((effort for effort, most in BUDGET_EFFORTS.items() if budget <= most), "high")


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    output_format: OutputFormat | None = None  # The beta's name for `output_config.format`.
    # These are not Anthropic's.
    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)] | None = None
    min_tokens: int | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None = None
    seed: int | None = None

    def to_request(self) -> GenerationRequest:
        check_range("max_tokens", self.max_tokens, 0, RANGES["max_tokens"][1])
        conversation = self._conversation()
        output_format = (self.output_config and self.output_config.format) or self.output_format
        if conversation.continue_final_message and (output_format or conversation.tool_choice != "auto"):
            message = "a prefilled assistant turn cannot go with an output format or a forced tool_choice"
            raise ApiError(400, message, param="messages")
        return GenerationRequest(
            input=conversation,
            sampling=SamplingParams(
                max_tokens=self.max_tokens or 1,
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                seed=self.seed,
                min_tokens=self.min_tokens or 0,
                thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
                stop=self.stop_sequences or None,
            ),
            stream=bool(self.stream),
            schema=output_format.schema if output_format else None,
            cache_salt=self.cache_salt,
            priority=self.priority or 0,
            clamp_max_tokens=True,
        )

    def reply(self, generation: Generation) -> MessagesReply:
        hides_reasoning = self.thinking is not None and self.thinking.display in ("omitted", "updates")
        kind = MessagesReply if self.max_tokens else WarmingReply
        return kind(generation, hides_reasoning=hides_reasoning)


def _tool_choice(choice: ToolChoice) -> Literal["auto", "required"] | NamedTool:
    if choice.type != "tool":
        return "required" if choice.type == "any" else "auto"
    if not choice.name:
        raise ApiError(400, "a tool_choice of type 'tool' needs a name", param="tool_choice")
    return NamedTool(choice.name)


def _apply_edit(edit: ContextEdit, messages: Sequence[Message]) -> None:
    """Drops the reasoning of all but the last turns. A turn runs from one user's message to the next."""
    if not edit.type.startswith("clear_thinking_"):
        message = f"context_management edits of type {edit.type[:40]!r} are not supported"
        raise unsupported("context_management", f"{message}; shorten the history in the client")
    keep = edit.keep or KeptTurns("thinking_turns")
    if not isinstance(keep, KeptTurns) or keep.type == "all":
        return
    turns, counted = 0, False
    for turn in reversed(messages):
        if turn.role == "user":
            counted = False
        elif turn.reasoning_content:
            turns, counted = turns + (not counted), True
            if turns > keep.value:
                turn.reasoning_content = None
