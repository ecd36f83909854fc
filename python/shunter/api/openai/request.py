"""The request fields that OpenAI's APIs share, and those that Shunter refuses."""

import json
from typing import Annotated, Literal, Self

import msgspec

from shunter.generation.sampling import RANGES, SamplingParams, check_range
from shunter.http.bodies import decode_json
from shunter.http.errors import ApiError
from shunter.text.messages import JsonObject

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
MAX_ACCEPTED_VALUE_BYTES = 256  # A longer value of such a field is refused without being parsed.
_Unsupported = msgspec.defstruct("_Unsupported", [(name, msgspec.Raw, None) for name in UNSUPPORTED])


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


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
        return decode_json(body, cls)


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

    def _sampling(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if self.max_completion_tokens is not None:
            check_range("max_completion_tokens", self.max_completion_tokens, *RANGES["max_tokens"])
            max_tokens = self.max_completion_tokens
        return SamplingParams(max_tokens=max_tokens, logprobs=logprobs, **given)
