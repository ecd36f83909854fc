"""The request fields that OpenAI's APIs share, and those that Shunter refuses."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import msgspec

from shunter.api.neutral.request import Conversation, GenerationRequest
from shunter.generation.model import Prompt
from shunter.generation.sampling import RANGES, SamplingParams, check_range
from shunter.generation.truncation import Side
from shunter.http.bodies import decode_json
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject
from shunter.text.structured_outputs import StructuredOutputsParams

# Ignoring one of these would answer a different question, so each is refused unless it is null or holds a
# value listed here. Other unknown fields, such as `user` and `metadata`, are ignored.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_routed_experts": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}
MAX_ACCEPTED_VALUE_BYTES = 256  # A longer value of such a field is refused without being parsed.
_Unsupported = msgspec.defstruct("_Unsupported", [(name, msgspec.Raw, None) for name in UNSUPPORTED])


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # With `include_usage`, every chunk has the usage so far.


class StructuredOutputs(msgspec.Struct):
    json: str | JsonObject | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    # These are refused if set.
    disable_additional_properties: bool | None = None
    disable_any_whitespace: bool | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None

    def to_params(self) -> StructuredOutputsParams:
        given = {
            name: value for name, value in msgspec.structs.asdict(self).items() if value not in (None, False)
        }
        if refused := sorted(given.keys() - StructuredOutputsParams.__dataclass_fields__.keys()):
            name = f"structured_outputs.{refused[0]}"
            raise ApiError(400, f"{name} is not supported", param=name, code="unsupported_parameter")
        return StructuredOutputsParams(**given)


class NamedSchema(msgspec.Struct):
    schema: JsonObject | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class OpenAIRequest(msgspec.Struct, kw_only=True):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        extras = decode_json(body, _Unsupported)
        for name, accepted in UNSUPPORTED.items():
            if (raw := getattr(extras, name)) is None:
                continue
            if len(raw) > MAX_ACCEPTED_VALUE_BYTES or decode_json(bytes(raw), object) not in (
                None,
                *accepted,
            ):
                allowed = f", except for {' or '.join(map(json.dumps, accepted))}" if accepted else ""
                message = f"{name} is not supported{allowed}"
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return decode_json(body, cls, strict=False)  # As in vLLM, since data frames write 5 as 5.0.


class _Sampling(OpenAIRequest, kw_only=True):
    """The fields that go to SamplingParams unchanged."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    prompt_logprobs: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


_SAMPLING_FIELDS = [
    name for name in _Sampling.__struct_fields__ if name not in OpenAIRequest.__struct_fields__
]


class OpenAIGenerationRequest(_Sampling, kw_only=True):
    echo: bool | None = None
    include_reasoning: bool | None = None  # False leaves the reasoning out of the reply.
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)] | None = None
    structured_outputs: StructuredOutputs | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None

    def _request(
        self, prompts: Conversation | Sequence[Prompt], sampling: SamplingParams, *, echo_only: bool = False
    ) -> GenerationRequest:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot go with stream", param="prompt_logprobs")
        schema = self._schema()
        structured = self.structured_outputs.to_params() if self.structured_outputs else None
        if structured is not None:
            if schema is not None:
                message = "structured_outputs cannot go with a response_format other than text"
                raise ApiError(400, message, param="structured_outputs")
            schema = structured.schema
        return GenerationRequest(
            input=prompts,
            sampling=sampling,
            stream=bool(self.stream),
            schema=schema,
            structured_outputs=structured if schema is None else None,
            add_special_tokens=self.add_special_tokens,
            echo=bool(self.echo),
            echo_only=echo_only,
            cache_salt=self.cache_salt,
            priority=self.priority or 0,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side or "left",
        )

    def _schema(self) -> JsonObject | None:
        match self.response_format:
            case ResponseFormat("json_object"):
                return {"type": "object"}
            case ResponseFormat("json_schema", None):
                raise ApiError(400, "response_format lacks its json_schema", param="response_format")
            case ResponseFormat("json_schema", NamedSchema(schema)):
                return schema or {}
        return None

    def _sampling(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if self.max_completion_tokens is not None:
            check_range("max_completion_tokens", self.max_completion_tokens, *RANGES["max_tokens"])
            max_tokens = self.max_completion_tokens
        return SamplingParams(max_tokens=max_tokens, logprobs=logprobs, **given)
