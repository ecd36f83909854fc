"""Reads the prompts and conversations that a program gives to `LLM`."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import msgspec

from shunter._core import InvalidInput
from shunter.generation.model import Prompt
from shunter.generation.sampling import check_range, token_ids
from shunter.text.messages import Message

MAX_SALT_BYTES = 1024


class SaltedPrompt(NamedTuple):
    prompt: Prompt
    cache_salt: bytes = b""


def parse_prompts(prompts: Any) -> list[SaltedPrompt]:
    """Takes one prompt or several. Token ids may be in a NumPy array or a tensor, as may several prompts."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    several = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Number))
    return [_parse_prompt(prompt) for prompt in (prompts if several else [prompts])]


def parse_conversation(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    try:
        return msgspec.convert(messages, list[Message])
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the messages are malformed: {error}") from error


def _parse_prompt(prompt: Any) -> SaltedPrompt:
    salt = None
    if isinstance(prompt, Mapping):
        prompt, salt = prompt.get("prompt_token_ids", prompt.get("prompt")), prompt.get("cache_salt")
    if not isinstance(salt, str | None):
        raise InvalidInput(f"cache_salt must be text, but is {type(salt).__name__}")
    if not isinstance(prompt, str):
        prompt = token_ids(prompt, "a prompt must be text or a list of token ids")
    encoded = (salt or "").encode(errors="surrogatepass")
    check_range("the size of cache_salt in bytes", len(encoded), 0, MAX_SALT_BYTES)
    return SaltedPrompt(prompt, encoded)
