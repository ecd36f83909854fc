"""The bodies of the two generating routes. Null means the same as absent, except for max_tokens."""

import codecs
import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec

from shunter._core import InvalidInput
from shunter.generation.echo import Echo
from shunter.generation.model import Model, Prompt
from shunter.generation.sampling import RANGES, SamplingParams, check_range
from shunter.generation.structured_output import GrammarMatcher
from shunter.http.errors import ApiError
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.grammar.output import OutputConstraint
from shunter.text.messages import JsonObject, Message

# Ignoring one of these would answer a different question, so each is refused unless it is null or holds a
# value listed here. Other unknown fields, such as `user` and `metadata`, are ignored.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}
LONGEST_NEUTRAL_BYTES = 256  # A longer value is refused without being parsed.
_Unsupported = msgspec.defstruct("_Unsupported", [(name, msgspec.Raw, None) for name in UNSUPPORTED])

log = logging.getLogger(__name__)


@lru_cache(maxsize=256)  # An agent sends the same tools on every turn.
def _log_unguided(cause: str) -> None:
    log.warning("a request's strict calls will be checked once whole, as no grammar can hold them: %r", cause)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: JsonObject | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class FunctionName(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class _Sampling(msgspec.Struct, kw_only=True):
    """The fields that both routes pass to SamplingParams unchanged."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class _Generation(_Sampling, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)] | None = None

    def _schema(self) -> JsonObject | None:
        match self.response_format:
            case ResponseFormat("json_object"):
                return {"type": "object"}
            case ResponseFormat("json_schema", None):
                raise ApiError(400, "response_format lacks its json_schema", param="response_format")
            case ResponseFormat("json_schema", NamedSchema(schema)):
                return schema or {}
        return None

    def _params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        given = {
            name: value for name in _Sampling.__struct_fields__ if (value := getattr(self, name)) is not None
        }
        if self.max_completion_tokens is not None:
            check_range("max_completion_tokens", self.max_completion_tokens, *RANGES["max_tokens"])
            max_tokens = self.max_completion_tokens
        return SamplingParams(max_tokens=max_tokens, logprobs=logprobs, **given)


class CompletionRequest(_Generation, kw_only=True):
    # Tuples, which the garbage collector soon stops visiting: parsing holds the GIL.
    prompt: str | tuple[int | str | tuple[int, ...], ...]
    max_tokens: int | None = 16
    logprobs: int | None = None
    tools: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None  # Only a chat has a place for them.
    tool_choice: Literal["none", "auto"] | None = None
    echo: bool | None = None

    def sampling_params(self) -> SamplingParams:
        return self._params(1 if self._only_echoes() else self.max_tokens, self.logprobs)

    def guide(self, model: Model, shape: OutputSpec | None) -> GrammarMatcher | None:
        return (
            None
            if (schema := self._schema()) is None
            else model.compile_grammar(OutputConstraint(schema=schema), shape)
        )

    def echo_of(self, prompt: Prompt, tokens: list[int], model: Model) -> Echo | None:
        if not self.echo:
            return None
        model.check_ids("the prompt", tokens)
        text = prompt if isinstance(prompt, str) else None
        return Echo.of(tokens, text, model.tokenizer, alone=self._only_echoes())

    def _only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0 and self.max_completion_tokens is None

    def prompts(self, model: Model) -> tuple[Sequence[Prompt], OutputSpec | None]:
        if isinstance(self.prompt, str):
            return [self.prompt], None
        kinds = set(map(type, self.prompt))
        if int in kinds and len(kinds) > 1:
            raise ApiError(400, "prompt mixes token ids with whole prompts", param="prompt")
        return cast(Sequence[Prompt], [self.prompt] if kinds <= {int} else self.prompt), None

    def wants_special_tokens(self) -> bool:
        return self.add_special_tokens is not False


class ChatRequest(_Generation, kw_only=True):
    messages: list[Message]
    max_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    echo: bool | None = None
    parallel_tool_calls: bool | None = None

    def sampling_params(self) -> SamplingParams:
        if self.echo:
            raise ApiError(
                400, "echo is only for /v1/completions", param="echo", code="unsupported_parameter"
            )
        check_range("top_logprobs", self.top_logprobs, *RANGES["logprobs"])
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._params(self.max_tokens, (self.top_logprobs or 0) if self.logprobs else None)

    def prompts(self, model: Model) -> tuple[Sequence[Prompt], OutputSpec | None]:
        tools = [] if self.tool_choice == "none" else self.tools or []
        prompt = model.chat.render(
            self.messages,
            tools=tools,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
        )
        named = isinstance(self.tool_choice, NamedTool)
        one_call = named or self.parallel_tool_calls is False
        forced = named or self.tool_choice == "required" or self._schema() is not None
        return [prompt], model.chat.output_spec(prompt, tools, one_call=one_call, forced=forced)

    def guide(self, model: Model, shape: OutputSpec | None) -> GrammarMatcher | None:
        if (demand := self._demand(shape)) is None:
            return None
        try:
            return model.compile_grammar(demand, shape)
        except InvalidInput as error:
            strict = [tool.parameters for tool in demand.tools.values() if tool.strict]
            if not (demand.free_text and all(schema.is_checkable() for schema in strict)):
                raise
            _log_unguided(str(error)[:300])
            return None

    def _demand(self, shape: OutputSpec | None) -> OutputConstraint | None:
        schema, tools = self._schema(), shape.tools if shape else {}
        if isinstance(self.tool_choice, NamedTool):
            if (name := self.tool_choice.function.name) not in tools:
                raise ApiError(400, f"tool_choice names {name!r}, which is not in tools", param="tool_choice")
            return OutputConstraint(tools={name: tools[name]})
        if self.tool_choice == "required":
            if not tools:
                raise ApiError(400, "tool_choice is required, but there are no tools", param="tool_choice")
            return OutputConstraint(tools=tools)
        if schema is not None:
            return OutputConstraint(schema=schema, tools=tools)
        # No grammar can go on past an end token. Without one, a strict call is checked once it is whole.
        if any(tool.strict for tool in tools.values()) and not self.ignore_eos:
            return OutputConstraint(tools=tools, free_text=True)
        return None

    def echo_of(self, prompt: Prompt, tokens: list[int], model: Model) -> None:
        return None

    def wants_special_tokens(self) -> bool:
        return bool(self.add_special_tokens)


GenerationRequest = CompletionRequest | ChatRequest
Schema = TypeVar("Schema", bound=msgspec.Struct)


def parse_request(body: bytes, schema: type[Schema]) -> Schema:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        extras = msgspec.json.decode(body, type=_Unsupported)
        for name, neutral in UNSUPPORTED.items():
            if (raw := getattr(extras, name)) is None:
                continue
            if len(raw) > LONGEST_NEUTRAL_BYTES or msgspec.json.decode(raw) not in (None, *neutral):
                allowed = f", except for {' or '.join(map(json.dumps, neutral))}" if neutral else ""
                message = f"{name} is not supported{allowed}"
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return msgspec.json.decode(body, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the request is malformed: {error}") from error
    except RecursionError as error:
        raise ApiError(400, "the request is nested too deeply") from error
