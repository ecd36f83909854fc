"""The body of a Responses request. Null means the same as absent."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import msgspec

from shunter.api.agents.request import MessageBuilder, count_tokens, unsupported
from shunter.api.neutral.events import Generation
from shunter.api.neutral.request import Conversation, GenerationRequest
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.api.responses.errors import needs_state
from shunter.api.responses.items import Item, read_items
from shunter.api.responses.reply import ResponsesReply
from shunter.api.responses.tools import ToolChoice, Toolset, parse_tools
from shunter.generation.model import Model
from shunter.generation.sampling import RANGES, check_range
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
# The first two are this API's own. The others come with the fields that it shares with chat completions.
UNSUPPORTED_FIELDS = ("context_management", "moderation", "echo", "response_format", "return_token_ids")
UNFINISHED = ("in_progress", "incomplete")  # As in vLLM, a last message with such a status is continued.


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(msgspec.Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(OpenAIGenerationRequest, kw_only=True, dict=True):
    input: str | list[Item] = []  # noqa: RUF012 (msgspec copies an empty default)
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: JsonObject | None = None
    previous_response_id: str | None = None
    conversation: str | JsonObject | None = None
    prompt: JsonObject | None = None
    background: bool | None = None
    context_management: list[JsonObject] | None = None
    moderation: JsonObject | None = None

    def to_request(self) -> GenerationRequest:
        conversation = self._conversation()
        check_range("max_output_tokens", self.max_output_tokens, *RANGES["max_tokens"])
        check_range("top_logprobs", self.top_logprobs, *RANGES["logprobs"])
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        sampling = self._sampling(self.max_output_tokens, (self.top_logprobs or 0) if scored else None)
        if sampling.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "prompt_logprobs is not supported in /v1/responses")
        if sampling.n != 1:
            raise unsupported("n", "a response has one choice; send n to /v1/chat/completions")
        return replace(self._request(conversation, sampling), drop_old_messages=self.truncation == "auto")

    def reply(self, generation: Generation) -> ResponsesReply:
        text = self.text or TextConfig()
        settings = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": None,
            "reasoning": self.reasoning,
            "store": False,
            "temperature": self.temperature,
            "text": {"format": text.format or TextFormat("text"), "verbosity": text.verbosity},
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool for tool in self.tools or () if tool["type"] not in self._toolset.left_out],
            "top_p": self.top_p,
            "truncation": self.truncation or "disabled",
        }
        return ResponsesReply(
            generation,
            settings,
            self._toolset.names,
            with_reasoning=self.include_reasoning is not False,
            packs_reasoning="reasoning.encrypted_content" in (self.include or ()),
        )

    def answer(self, model: Model) -> JsonObject:
        return {"object": "response.input_tokens"} | count_tokens(self._conversation(), model)

    @cached_property
    def _toolset(self) -> Toolset:
        """Reading the input adds the tools that its items bring."""
        return Toolset(parse_tools(self.tools or ()))

    def _conversation(self) -> Conversation:
        for name in STATEFUL_FIELDS:
            if getattr(self, name):
                raise needs_state(name, param=name)
        for name in UNSUPPORTED_FIELDS:
            if getattr(self, name):
                raise unsupported(name, f"{name} is not supported in /v1/responses")
        if self.input == [] and not self.instructions:
            raise ApiError(400, "input is missing or empty", param="input")
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        history = MessageBuilder()
        if self.instructions:
            history.add_text("system", self.instructions)
        read_items(items, history, self._toolset)
        tools, tool_choice = self._toolset.choose(self.tool_choice or "auto")
        unfinished = any(it.role == "assistant" and it.status in UNFINISHED for it in items[-1:])
        verbosity = {"verbosity": self.text.verbosity} if self.text and self.text.verbosity else {}
        return Conversation(
            messages=history.messages(),
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_variables=verbosity | (self.chat_template_kwargs or {}),
            continue_final_message=unfinished,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def _schema(self) -> JsonObject | None:
        match self.text:
            case TextConfig(TextFormat("json_object")):
                return {"type": "object"}
            case TextConfig(TextFormat("json_schema", schema=schema)):
                if schema is None:
                    raise ApiError(400, "text.format lacks its schema", param="text.format")
                return schema
        return None
