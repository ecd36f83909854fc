"""A loaded checkpoint: the engine, and what it takes to turn a caller's input into the engine's."""

import hashlib
import logging
import random
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from shunter import _core
from shunter._core import InvalidInput
from shunter.checkpoint.generation_config import GenerationConfig
from shunter.checkpoint.tokenizer_config import read_tokenizer_config
from shunter.generation.chat import Chat, ChatOptions
from shunter.generation.choice import Choice
from shunter.generation.echo import Echo
from shunter.generation.launch import Launch
from shunter.generation.options import EngineOptions
from shunter.generation.progress import loading_bar
from shunter.generation.sampling import RANGES, SamplingParams, check_range
from shunter.generation.structured_output import GrammarCompiler, GrammarKey, GrammarMatcher
from shunter.generation.token_bans import check_first_token, set_bans, set_thinking_budget, spell_bad_words
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.context_overflow import ContextOverflow
from shunter.text.grammar.output import OutputConstraint
from shunter.text.grammar.recipe import grammar_recipe
from shunter.text.tokenizer import GuardedText, Tokenizer

Prompt = str | GuardedText | Sequence[int]

CHECKPOINT_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
SMALLEST_TOP_P = 1e-30  # OpenAI takes 0 to mean the best token alone; the engine wants more than 0.
# The stride is large and odd, so that the choices of seed 1 are not those of seed 0 shifted by one.
SEED_STRIDE = 0xD1342543DE82EF95

log = logging.getLogger(__name__)


class Model:
    """Any thread may call its methods."""

    def __init__(
        self,
        name: str,
        options: EngineOptions,
        launch: Launch | None = None,
        chat: ChatOptions | None = None,
        *,
        engine: _core.Engine | None = None,
        seed_stream: int = 0,
    ) -> None:
        """It loads the weights, unless it is given an `engine` that has them. Models that serve together
        need their own `seed_stream`, or equal requests to two of them would get equal answers."""
        # The small files come first, so that a fault in one does not wait for the weights.
        folder = options.locate(name)
        self._defaults = _read_defaults(folder, options)
        # As in vLLM, the operator's max_new_tokens is a limit, and the checkpoint's only a default.
        self._max_output_tokens = self._defaults.max_new_tokens if options.limits_output else None
        config = read_tokenizer_config(folder)
        self.tokenizer = Tokenizer.find(folder)
        self.chat = Chat(config, self.tokenizer, chat or ChatOptions())
        # Servers with equal weights and an equal digest turn a request into the same answer.
        described = repr(
            (
                self.tokenizer and self.tokenizer.digest,
                self.chat.settings,
                self._defaults,
                self._max_output_tokens,
            )
        )
        self.text_settings = hashlib.sha256(described.encode()).hexdigest()

        # Another process can make the same model around its link to the engine, since this can be pickled.
        self.recipe = partial(Model, str(folder), options, chat=chat)

        self.engine = engine or _load_engine(options.for_engine(folder, launch))
        self.info = self.engine.info()
        self.queue_limit = options.max_waiting_requests
        stream = f"{options.seed} {seed_stream}" if seed_stream else str(options.seed)
        # A router's decoders are started alike, and none knows its number, so they would share one stream.
        is_seeded = options.seed is not None and self.info.role != _core.Role.decode
        self._seeds = random.Random(stream) if is_seeded else None

        end_tokens = self._defaults.end_tokens
        if self.tokenizer is not None and "eos_token" in config.special_tokens:
            token = self.tokenizer.token_id(config.special_tokens["eos_token"])
            end_tokens |= set() if token is None else {token}
        self._end_tokens = {token for token in end_tokens if 0 <= token < self.info.vocab_size}
        if self.tokenizer is not None:
            # The texts that come again are those that the prefix cache still holds.
            cached_tokens = self.info.kv_cache_tokens * self.info.data_parallel_size
            self.tokenizer.cache.fit(cached_tokens)
        self.grammars = (
            GrammarCompiler(self.tokenizer, self.info.vocab_size, self._end_tokens)
            if self.tokenizer
            else None
        )

    def encode(
        self, prompt: Prompt, *, add_special_tokens: bool = True, cache_salt: bytes | None = None
    ) -> Sequence[int]:
        """With a `cache_salt`, text that has come before with the same one is not tokenized again."""
        if not isinstance(prompt, str | GuardedText):
            return prompt
        return self.require_tokenizer("a text prompt").encode_compact(
            prompt,
            limit=self.info.max_model_len,
            add_special_tokens=add_special_tokens,
            cache_salt=cache_salt,
        )

    def compile_grammar(
        self,
        constraint: OutputConstraint,
        spec: OutputSpec | None,
        *,
        cache_salt: bytes = b"",
        cached_only: bool = False,
    ) -> GrammarMatcher:
        self.require_tokenizer("a schema")
        assert self.grammars is not None
        recipe = grammar_recipe(constraint, spec or OutputSpec(), self.chat.call_format)
        return self.grammars.matcher(GrammarKey(cache_salt, recipe), cached_only=cached_only)

    def make_choices(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        spec: OutputSpec | None = None,
        *,
        matcher: GrammarMatcher | None = None,
        echo: Echo | None = None,
        cache_salt: bytes = b"",
        priority: int = 0,
    ) -> list[Choice]:
        """Checks a prompt and makes its `params.n` choices, ready to submit."""
        self._check_length(len(prompt), params.max_tokens)
        if not isinstance(prompt, array):  # A list takes 40 bytes a token, and an array 4.
            self.check_ids("the prompt", prompt)
            prompt = array("i", prompt)
        shared = _core.Prompt(prompt)
        self.check_ids("the prompt", shared.extremes())
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        self.check_ids("logit_bias", list(params.logit_bias or ()))
        self.check_ids("allowed_token_ids", params.allowed_token_ids or ())
        if params.stop is None and self._defaults.stop_strings:
            params = replace(params, stop=self._defaults.stop_strings)
        if params.stop_strings:
            self.require_tokenizer("a stop string")
        sampling = self._sampling(params, room=self.info.max_model_len - len(prompt))
        # Where the output is not parsed, a grammar binds all of it, and leaves no room for reasoning.
        may_reason = self.chat.may_reason and (spec is not None or matcher is None)
        if may_reason and (budget := params.thinking_token_budget) is not None:
            set_thinking_budget(sampling, budget, prompt, spec, self.require_tokenizer("a thinking budget"))
        if matcher is not None and params.ignore_eos:
            raise InvalidInput("ignore_eos cannot go with a schema, which only an end token can follow")
        mask = b"" if matcher is None else matcher.bitmasks()
        if mask and (params.allowed_token_ids or params.bad_words):
            check_first_token(sampling, mask)
        scored = echo is not None and params.logprobs is not None
        seed = self._seeds.getrandbits(64) if self._seeds and params.seed is None else params.seed
        choices = []
        for index in range(params.n):
            if seed is not None:
                sampling.seed = (seed + index * SEED_STRIDE) % 2**64
            # A reply reads `prompt_logprobs` from the first choice, so the others may use the prefix cache.
            scores = scored or (index == 0 and params.prompt_logprobs is not None)
            request = _core.Request(
                shared, sampling, prompt_logprobs=scores, mask=mask, cache_salt=cache_salt, priority=priority
            )
            choices.append(
                Choice(prompt, params, request, self.tokenizer, spec, matcher and matcher.copy(), echo)
            )
        return choices

    def check_ids(self, where: str, tokens: Sequence[int]) -> None:
        for extreme in (min(tokens, default=0), max(tokens, default=0)):
            check_range(f"a token id in {where}", extreme, 0, self.info.vocab_size - 1)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidInput(
                f"{purpose} needs tokenizer.json or tiktoken.model, but there is neither; send token ids"
            )
        return self.tokenizer

    def _sampling(self, params: SamplingParams, room: int) -> _core.SamplingParams:
        sampling = _core.SamplingParams()
        for name in CHECKPOINT_DEFAULTS:
            for source in (self._defaults, params):
                if (value := getattr(source, name)) is not None:
                    setattr(sampling, name, value)
        sampling.top_p = max(sampling.top_p, SMALLEST_TOP_P)
        room = min(room, self._max_output_tokens or room)
        sampling.max_tokens = min(params.max_tokens or self._defaults.max_new_tokens or room, room)
        sampling.logit_bias = dict(params.logit_bias or {})
        sampling.top_logprobs = max(params.logprobs or 0, params.prompt_logprobs or 0)
        end_tokens = () if params.ignore_eos else self._end_tokens
        sampling.stop_token_ids = sorted({*end_tokens, *(params.stop_token_ids or ())})
        words = (
            spell_bad_words(params.bad_words, self.require_tokenizer("bad_words")) if params.bad_words else []
        )
        if words or params.min_tokens or params.allowed_token_ids:
            set_bans(sampling, params, words, self._end_tokens)
        return sampling

    def _check_length(self, prompt_tokens: int, max_tokens: int | None) -> None:
        if prompt_tokens == 0:
            raise InvalidInput("the prompt is empty")
        if prompt_tokens + (max_tokens or 1) > self.info.max_model_len:
            raise ContextOverflow(self.info.max_model_len, prompt_tokens, max_tokens or 1)


def _load_engine(settings: _core.EngineOptions) -> _core.Engine:
    if settings.synthetic_acceptance_rate is not None:
        log.warning("synthetic_acceptance_rate accepts drafts at random, so the answers will be wrong")
    with loading_bar() as on_progress:
        return _core.Engine(settings, on_progress)


def _read_defaults(folder: Path, options: EngineOptions) -> GenerationConfig:
    defaults = options.read_generation_config(folder)
    try:
        check_range("max_new_tokens", defaults.max_new_tokens, *RANGES["max_tokens"])
        SamplingParams(
            stop=defaults.stop_strings, **{name: getattr(defaults, name) for name in CHECKPOINT_DEFAULTS}
        )
    except InvalidInput as error:
        changed = " with override_generation_config" if options.override_generation_config else ""
        raise InvalidInput(f"{folder / 'generation_config.json'}{changed}: {error}") from None
    return defaults
