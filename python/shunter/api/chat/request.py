"""The body of a chat completion request. Null means the same as absent."""

from typing import Literal

import msgspec

from shunter.api.chat.reply import ChatReply
from shunter.api.neutral.events import Generation
from shunter.api.neutral.request import Conversation, GenerationRequest, NamedTool
from shunter.api.openai.request import OpenAIGenerationRequest
from shunter.generation.sampling import RANGES, check_range
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject, Message


class FunctionName(msgspec.Struct):
    name: str


class FunctionChoice(msgspec.Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class ChatRequest(OpenAIGenerationRequest, kw_only=True):
    messages: list[Message]
    max_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: JsonObject | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None

    def to_request(self) -> GenerationRequest:
        if self.echo:
            raise ApiError(
                400, "echo is only for /v1/completions", param="echo", code="unsupported_parameter"
            )
        check_range("top_logprobs", self.top_logprobs, *RANGES["logprobs"])
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message cannot go with add_generation_prompt"
            raise ApiError(400, message, param="continue_final_message")
        return self._request(
            Conversation(
                messages=self.messages,
                tools=() if self.tool_choice == "none" else self.tools or (),
                tool_choice=self._tool_choice(),
                parallel_tool_calls=self.parallel_tool_calls is not False,
                template_variables=self.chat_template_kwargs,
                add_generation_prompt=self.add_generation_prompt is not False,
                continue_final_message=bool(self.continue_final_message),
                reasoning_effort=self.reasoning_effort,
            ),
            self._sampling(self.max_tokens, (self.top_logprobs or 0) if self.logprobs else None),
        )

    def reply(self, generation: Generation) -> ChatReply:
        return ChatReply(self, generation)

    def _tool_choice(self) -> Literal["auto", "required"] | NamedTool:
        if isinstance(self.tool_choice, FunctionChoice):
            return NamedTool(self.tool_choice.function.name)
        return "required" if self.tool_choice == "required" else "auto"
