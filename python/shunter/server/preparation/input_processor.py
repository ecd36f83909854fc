"""Turns a neutral request into choices for the engine: chat template, grammar, tokenizer and limits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from shunter._core import InvalidInput
from shunter.api.neutral.request import Conversation, GenerationRequest, NamedTool
from shunter.generation.choice import Choice
from shunter.generation.echo import Echo
from shunter.generation.model import Model, Prompt
from shunter.generation.structured_output import GrammarMatcher
from shunter.generation.truncation import encode_truncated
from shunter.http.errors import ApiError
from shunter.http.tenants import cache_salt_for
from shunter.observability.redaction import redact
from shunter.server.preparation.old_messages import without_old_messages
from shunter.text.cancellation import stop_if_abandoned
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.grammar.output import OutputConstraint

MAX_CHOICES = 1024
MAX_ECHOED_TOKENS = 1 << 20

log = logging.getLogger(__name__)


def grows_only_with_its_text(request: GenerationRequest) -> bool:
    """Whether `process_input` is quick for a short body. A few bytes can ask for a grammar that takes seconds
    to compile, or for a hundred choices. A chat runs the checkpoint's template, searches each message for
    every special token, and calls the tokenizer once more for each that it finds."""
    if _has_format(request) or request.echo or request.sampling.n > 1 or request.sampling.bad_words:
        return False
    return not isinstance(request.input, Conversation) and len(request.input) == 1


def choice_count(request: GenerationRequest) -> int:
    return request.sampling.n * (1 if isinstance(request.input, Conversation) else len(request.input))


def process_input(
    request: GenerationRequest, model: Model, tenant: str, *, cached_grammars_only: bool = False
) -> list[Choice]:
    """Returns each prompt's `n` choices in turn. Its work grows with the request, so it may need a thread.

    With `cached_grammars_only`, it raises NotCompiled where it would have to compile one.
    """
    params = request.sampling
    salt = cache_salt_for(tenant, request.cache_salt)
    if request.drop_old_messages and isinstance(request.input, Conversation):
        request = replace(request, input=without_old_messages(request.input, model, params.max_tokens, salt))
    prompts, spec = _render(request, model)
    # More than the queue holds could never be admitted, so a 429 would invite useless retries.
    limit = min(MAX_CHOICES, model.queue_limit)
    if len(prompts) * params.n > limit:
        raise ApiError(400, f"{len(prompts)} prompts with n = {params.n} pass the limit of {limit} choices")
    constraint = _constraint(request, spec)
    matcher = None
    if constraint is not None:
        matcher = _compile(constraint, spec, model, salt, cached_only=cached_grammars_only)
    special = request.add_special_tokens
    if special is None:
        special = not isinstance(request.input, Conversation)
    choices, echoed = [], 0
    for prompt in prompts:
        stop_if_abandoned()
        tokens = _encode(prompt, request, model, salt, add_special_tokens=special)
        if request.clamp_max_tokens and params.max_tokens:
            room = max(model.info.max_model_len - len(tokens), 1)
            params = replace(params, max_tokens=min(params.max_tokens, room))
        echo = None
        if params.prompt_logprobs is not None:
            echoed += len(tokens) * params.n * (1 + params.prompt_logprobs)
            if echoed > MAX_ECHOED_TOKENS:
                message = f"prompt_logprobs passes the limit of {MAX_ECHOED_TOKENS} log-probabilities"
                raise ApiError(400, message, param="prompt_logprobs")
        if request.echo:
            echoed += len(tokens) * params.n * (1 + (params.logprobs or 0))
            if echoed > MAX_ECHOED_TOKENS:
                message = f"echo passes the limit of {MAX_ECHOED_TOKENS} tokens, top logprobs included"
                raise ApiError(400, message)
            model.check_ids("the prompt", tokens)
            text = prompt if isinstance(prompt, str) and request.truncate_prompt_tokens is None else None
            echo = Echo.of(tokens, text, model.tokenizer, alone=request.echo_only)
        choices += model.make_choices(
            tokens, params, spec, matcher=matcher, echo=echo, cache_salt=salt, priority=request.priority
        )
    return choices


def _encode(
    prompt: Prompt, request: GenerationRequest, model: Model, salt: bytes, *, add_special_tokens: bool
) -> Sequence[int]:
    if request.truncate_prompt_tokens is None:
        return model.encode(prompt, add_special_tokens=add_special_tokens, cache_salt=salt)
    return encode_truncated(
        model,
        prompt,
        request.truncate_prompt_tokens,
        request.truncation_side,
        max_tokens=request.sampling.max_tokens,
        add_special_tokens=add_special_tokens,
    )


def _render(request: GenerationRequest, model: Model) -> tuple[Sequence[Prompt], OutputSpec | None]:
    if not isinstance(chat := request.input, Conversation):
        return chat, None
    prompt = chat.render(model)
    return [prompt], model.chat.output_spec(
        prompt,
        chat.tools,
        one_call=isinstance(chat.tool_choice, NamedTool) or not chat.parallel_tool_calls,
        forced=chat.tool_choice != "auto" or _has_format(request),
    )


def _has_format(request: GenerationRequest) -> bool:
    return request.schema is not None or request.structured_outputs is not None


def _constraint(request: GenerationRequest, spec: OutputSpec | None) -> OutputConstraint | None:
    tools = spec.tools if spec else {}
    tool_choice = request.input.tool_choice if isinstance(request.input, Conversation) else "auto"
    if isinstance(tool_choice, NamedTool):
        if (name := tool_choice.name) not in tools:
            raise ApiError(400, f"tool_choice names {name!r}, which is not in tools", param="tool_choice")
        return OutputConstraint(tools={name: tools[name]})
    if tool_choice == "required":
        if not tools:
            raise ApiError(400, "tool_choice is required, but there are no tools", param="tool_choice")
        return OutputConstraint(tools=tools)
    if _has_format(request):
        return OutputConstraint(schema=request.schema, text=request.structured_outputs, tools=tools)
    # No grammar can go on past an end token. Without a grammar, a strict call is validated once it is whole.
    if any(tool.strict for tool in tools.values()) and not request.sampling.ignore_eos:
        return OutputConstraint(tools=tools, free_text=True)
    return None


def _compile(
    constraint: OutputConstraint, spec: OutputSpec | None, model: Model, salt: bytes, *, cached_only: bool
) -> GrammarMatcher | None:
    """Returns None if the grammar was only for strict tools, and their calls can be validated instead."""
    try:
        return model.compile_grammar(constraint, spec, cache_salt=salt, cached_only=cached_only)
    except InvalidInput as error:
        strict = [tool.parameters for tool in constraint.tools.values() if tool.strict]
        if not (constraint.free_text and all(schema.is_checkable() for schema in strict)):
            raise
        _log_unconstrained(str(error)[:300])
        return None


@lru_cache(maxsize=256)  # An agent sends the same tools on every turn, so each cause is logged once.
def _log_unconstrained(cause: str) -> None:
    log.warning("A request's strict calls are checked once whole, without a grammar: %s", redact(cause))
