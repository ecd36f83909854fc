"""Gathers an agent's blocks and items into the messages and tools that chat templates expect."""

from typing import Literal

from shunter.api.neutral.request import Conversation
from shunter.generation.model import Model
from shunter.http.errors import ApiError
from shunter.text.messages import FunctionCall, JsonObject, Message, ToolCall

MIN_COUNT_LIMIT = 2**20


class MessageBuilder:
    """The assistant's consecutive reasoning, text and calls become one message, as in a chat completion."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[ToolCall] = []

    def add_text(self, role: Literal["system", "developer", "user", "assistant"], text: str) -> None:
        if role == "assistant":
            self._texts.append(text)
        else:
            self.messages().append(Message(role, text))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._thoughts.append(text)

    def add_call(self, call_id: str | None, name: str, arguments: str | JsonObject | None) -> None:
        self._calls.append(ToolCall(id=call_id, function=FunctionCall(name, arguments)))

    def add_result(self, call_id: str | None, text: str) -> None:
        self.messages().append(Message("tool", text, tool_call_id=call_id))

    def messages(self) -> list[Message]:
        """Ends the assistant's turn."""
        if self._thoughts or self._texts or self._calls:
            self._messages.append(
                Message(
                    "assistant",
                    "\n".join(filter(None, self._texts)) or None,
                    reasoning_content="\n".join(self._thoughts) or None,
                    tool_calls=tuple(self._calls) or None,
                )
            )
            self._thoughts, self._texts, self._calls = [], [], []
        return self._messages


def function_tool(
    name: str, description: str | None, parameters: JsonObject | None, *, strict: bool | None = None
) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: it for key, it in function.items() if it is not None}}


def count_tokens(conversation: Conversation, model: Model) -> JsonObject:
    """The limit exceeds the context, since agents count a conversation to learn whether it fits."""
    limit = max(MIN_COUNT_LIMIT, 2 * model.info.max_model_len)
    prompt = conversation.render(model)
    tokens = model.require_tokenizer("counting tokens").encode(
        prompt, limit=limit, limit_name="the limit", add_special_tokens=False
    )
    return {"input_tokens": len(tokens)}


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code="unsupported_parameter")
