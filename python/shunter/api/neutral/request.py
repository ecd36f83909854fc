"""A generation request, in terms that belong to no API."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shunter.generation.model import Model, Prompt
from shunter.generation.sampling import SamplingParams
from shunter.generation.truncation import Side
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject, Message
from shunter.text.structured_outputs import StructuredOutputsParams
from shunter.text.tokenizer import GuardedText


@dataclass(frozen=True)
class NamedTool:
    """The tool choice that forces one call of this tool."""

    name: str


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools have the form that chat templates expect. To forbid calls, leave the tools out."""

    messages: Sequence[Message]
    tools: Sequence[JsonObject] = ()
    tool_choice: Literal["auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = (
        False  # The prompt ends inside the last message, with no generation prompt.
    )
    reasoning_effort: str | None = None  # "none" asks the template for no reasoning.

    def render(self, model: Model) -> GuardedText:
        return model.chat.render(
            self.messages,
            tools=self.tools,
            variables=self.template_variables,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
        )


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    # Each prompt gets `sampling.n` choices. Only a conversation's output is parsed for reasoning and calls.
    input: Conversation | Sequence[Prompt]
    sampling: SamplingParams
    stream: bool = False
    schema: JsonObject | None = None  # The JSON schema that the content must fit.
    structured_outputs: StructuredOutputsParams | None = None  # In its place: a choice, a regex or a grammar.
    # The default adds them to a plain prompt only, since a chat template writes its own.
    add_special_tokens: bool | None = None
    echo: bool = False  # The prompt comes back in front of each choice, scored if `sampling.logprobs` is set.
    echo_only: bool = False  # With `echo`: nothing is generated.
    clamp_max_tokens: bool = False  # A `max_tokens` past the context's end is cut to fit, and not refused.
    drop_old_messages: bool = False  # A conversation that does not fit is shortened, and not refused.
    cache_salt: str | None = None
    priority: int = 0  # Lower is sooner.
    truncate_prompt_tokens: int | None = None  # -1 keeps what leaves room for the output.
    truncation_side: Side = "left"


def check_model_name(name: str, served: Collection[str]) -> None:
    if name not in served:
        message = f"the model {name[:100]!r} does not exist; this server has {', '.join(map(repr, served))}"
        raise ApiError(404, message, param="model", code="model_not_found")
