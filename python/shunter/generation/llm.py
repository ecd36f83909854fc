"""Generation inside a Python program, with no server."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, cast

import msgspec

from shunter._core import EngineInfo, EngineLoad, EngineStats, Error, InvalidInput
from shunter.generation.blocking import ChoicesFailed, run_choices
from shunter.generation.choice import Choice, Delta
from shunter.generation.model import Model, Prompt
from shunter.generation.options import EngineOptions
from shunter.generation.results import RequestOutput, completion_output
from shunter.generation.sampling import SamplingParams
from shunter.text.messages import JsonObject, Message
from shunter.text.tokenizer import GuardedText

PromptInput = Prompt | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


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
        self._loaded: Model | None = Model(os.fspath(model), EngineOptions(**options))
        self._poll_lock = threading.Lock()  # Two threads polling at once would take each other's tokens.

    def generate(
        self, prompts: PromptInput | Sequence[PromptInput], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them: text, token ids, or `{"prompt_token_ids": ids}`."""
        try:
            parsed = msgspec.convert(prompts, str | dict[str, Any] | list[Any])
            one = not isinstance(parsed, list) or (bool(parsed) and isinstance(parsed[0], int))
            given: Sequence[object] = [parsed] if one else cast(list[object], parsed)
            batch = [_parse_prompt(prompt) for prompt in given]
        except msgspec.ValidationError as error:
            raise InvalidInput(f"a prompt must be text or a list of token ids: {error}") from error
        return self._complete(batch, sampling_params, list(map(_cache_salt, given)), add_special_tokens=True)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation in OpenAI's format, or a list of them. The text is left unsplit."""
        one = not messages or isinstance(messages[0], Mapping)
        try:
            conversations = msgspec.convert([messages] if one else messages, list[list[Message]])
        except msgspec.ValidationError as error:
            raise InvalidInput(f"the messages are malformed: {error}") from error
        prompts = [
            self._model.chat.render(
                turns,
                tools=tools or (),
                variables=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
            )
            for turns in conversations
        ]
        return self._complete(prompts, sampling_params, [b""] * len(prompts), add_special_tokens=False)

    def info(self) -> EngineInfo:
        """The resolved settings, such as the device, the context length and the KV cache's size."""
        return self._model.info

    def stats(self) -> EngineStats:
        return self._model.engine.stats()

    def load(self) -> EngineLoad:
        """The tokens that each expert has had, and how long each rank has waited for the others."""
        return self._model.engine.load()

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
        self, prompts: Sequence[Prompt], params: Params, salts: Sequence[bytes], *, add_special_tokens: bool
    ) -> list[RequestOutput]:
        model = self._model
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidInput(f"there are {len(prompts)} prompts but {len(each)} sampling_params")
        groups = [
            model.make_choices(
                model.encode(prompt, add_special_tokens=add_special_tokens), sampling, cache_salt=salt
            )
            for prompt, sampling, salt in zip(prompts, each, salts, strict=True)
        ]
        deltas: dict[Choice, list[Delta]] = {choice: [] for group in groups for choice in group}

        def result(index: int) -> RequestOutput:
            prompt, group, logprobs = prompts[index], groups[index], each[index].logprobs is not None
            return RequestOutput(
                prompt=str(prompt) if isinstance(prompt, str | GuardedText) else None,
                prompt_token_ids=group[0].prompt,
                outputs=[
                    completion_output(i, deltas[choice], model.tokenizer, logprobs=logprobs)
                    for i, choice in enumerate(group)
                ],
                num_cached_tokens=group[0].cached_tokens,
            )

        try:
            with self._poll_lock, closing(run_choices(model, list(deltas))) as stream:
                for delta in stream:
                    deltas[delta.choice].append(delta)
        except ChoicesFailed as failure:
            results = [
                result(i) if failure.choices.isdisjoint(group) else None for i, group in enumerate(groups)
            ]
            raise GenerationFailed(str(failure), results) from None
        return [result(index) for index in range(len(prompts))]


def _cache_salt(prompt: object) -> bytes:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if not isinstance(salt, str | None):
        raise InvalidInput(f"cache_salt must be text, but is {type(salt).__name__}")
    return (salt or "").encode(errors="surrogatepass")


def _parse_prompt(prompt: object) -> Prompt:
    if isinstance(prompt, Mapping):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    return prompt if isinstance(prompt, str) else msgspec.convert(prompt, list[int])
