"""Generation inside a Python program, with no server."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, cast

from tqdm.auto import tqdm

from shunter._core import EngineInfo, EngineLoad, EngineStats, Error, InvalidInput
from shunter.generation.blocking import ChoicesFailed, run_choices
from shunter.generation.choice import Choice, Delta
from shunter.generation.llm_inputs import SaltedPrompt, parse_conversation, parse_prompts
from shunter.generation.llm_tokenizer import LLMTokenizer
from shunter.generation.model import Model, Prompt
from shunter.generation.options import EngineOptions
from shunter.generation.results import RequestOutput, completion_output, prompt_logprobs
from shunter.generation.sampling import SamplingParams
from shunter.generation.structured_output import GrammarMatcher
from shunter.text.grammar.output import OutputConstraint
from shunter.text.messages import JsonObject
from shunter.text.structured_outputs import StructuredOutputsParams
from shunter.text.tokenizer import GuardedText

PromptInput = Prompt | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
ProgressBar = bool | Callable[..., Any]  # A callable gets the arguments of `tqdm`, and returns the bar.

# Programs for vLLM pass these. Experts are always split, and a checkpoint's code never runs.
IGNORED_OPTIONS = ("disable_log_stats", "enable_expert_parallel", "trust_remote_code")


class GenerationFailed(Error):
    """Some prompts failed. `results` has the others' answers in their places, and None for these."""

    def __init__(self, cause: str, results: list[RequestOutput | None]) -> None:
        failed = [index for index, result in enumerate(results) if result is None]
        super().__init__(
            f"{len(failed)} of {len(results)} prompts failed, the first at index {failed[0]}: {cause}"
        )
        self.results = results


class LLM:
    """A model from a folder or the hub. `options` are the engine's flags, such as `max_model_len=4096`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options = {name: value for name, value in options.items() if name not in IGNORED_OPTIONS}
        self._loaded: Model | None = Model(os.fspath(model), EngineOptions(**options))
        self._poll_lock = threading.Lock()  # Two threads polling at once would take each other's tokens.

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them: text, token ids, or `{"prompt_token_ids": ids}`."""
        return self._complete(parse_prompts(prompts), sampling_params, use_tqdm, add_special_tokens=True)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation in OpenAI's format, or a list of them. The text is left unsplit."""
        one = not messages or isinstance(messages[0], Mapping)
        prompts = [
            self._model.chat.render(
                parse_conversation(turns),
                tools=tools or (),
                variables=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for turns in cast(Sequence[Conversation], [messages] if one else messages)
        ]
        salted = [SaltedPrompt(prompt) for prompt in prompts]
        return self._complete(salted, sampling_params, use_tqdm, add_special_tokens=False)

    def get_tokenizer(self) -> LLMTokenizer:
        model = self._model
        return LLMTokenizer(model.require_tokenizer("get_tokenizer"), model.chat, model.info.vocab_size)

    def info(self) -> EngineInfo:
        """The resolved settings, such as the device, the context length and the KV cache's size."""
        return self._model.info

    def stats(self) -> EngineStats:
        return self._model.engine.stats()

    def load(self) -> EngineLoad:
        """The tokens that each expert has had, and how long each rank has waited for the others."""
        return self._model.engine.load()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = True) -> bool:
        """Forgets every cached prefix. Without `reset_connector`, the host tier keeps them all.

        It returns False if another thread is generating, or with `reset_running_requests` waits for that.
        """
        with self._poll_lock if reset_running_requests else nullcontext():
            return self._model.engine.reset_prefix_cache(keeps_host_tier=not reset_connector)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        self._loaded = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _model(self) -> Model:
        if self._loaded is None:
            raise Error("this LLM is closed")
        return self._loaded

    def _complete(
        self,
        prompts: Sequence[SaltedPrompt],
        params: Params,
        use_tqdm: ProgressBar,
        *,
        add_special_tokens: bool,
    ) -> list[RequestOutput]:
        model = self._model
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidInput(f"there are {len(prompts)} prompts but {len(each)} sampling_params")
        groups = [
            model.make_choices(
                model.encode(prompt, add_special_tokens=add_special_tokens),
                sampling,
                matcher=self._matcher(sampling.structured_outputs),
                cache_salt=salt,
            )
            for (prompt, salt), sampling in zip(prompts, each, strict=True)
        ]
        deltas: dict[Choice, list[Delta]] = {choice: [] for group in groups for choice in group}

        def result(index: int) -> RequestOutput:
            prompt, group, sampling = prompts[index].prompt, groups[index], each[index]
            scores = sampling.prompt_logprobs
            return RequestOutput(
                prompt=str(prompt) if isinstance(prompt, str | GuardedText) else None,
                prompt_token_ids=list(group[0].prompt),
                outputs=[
                    completion_output(
                        i, deltas[choice], model.tokenizer, logprobs=sampling.logprobs is not None
                    )
                    for i, choice in enumerate(group)
                ],
                num_cached_tokens=group[0].cached_tokens,
                prompt_logprobs=None
                if scores is None
                else list(prompt_logprobs(group[0], scores, model.tokenizer)),
            )

        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        try:
            with (
                self._poll_lock,
                make_bar(total=len(deltas), desc="Generating", unit="answer", dynamic_ncols=True) as bar,
                closing(run_choices(model, list(deltas))) as stream,
            ):
                for delta in stream:
                    deltas[delta.choice].append(delta)
                    if delta.finish_reason is not None:
                        bar.update()
        except ChoicesFailed as failure:
            results = [
                result(i) if failure.choices.isdisjoint(group) else None for i, group in enumerate(groups)
            ]
            raise GenerationFailed(str(failure), results) from None
        return [result(index) for index in range(len(prompts))]

    def _matcher(self, wanted: StructuredOutputsParams | None) -> GrammarMatcher | None:
        """The text is not split, so the constraint binds all of it and leaves no room for reasoning."""
        if wanted is None:
            return None
        schema = wanted.schema
        constraint = OutputConstraint(schema=schema, text=wanted if schema is None else None)
        return self._model.compile_grammar(constraint, None)
