"""The error for a request that does not fit the model's context."""

import re

from shunter._core import InvalidInput

_SIZES = re.compile(r"length is (?P<limit>\d+) tokens.*?(?P<prompt>\d+) in the messages")


class ContextOverflow(InvalidInput):
    """LiteLLM and other clients shorten a history when they see these words, which are OpenAI's.

    With `at_least`, counting stopped early, and `prompt_tokens` is a lower bound.
    """

    def __init__(
        self, limit: int, prompt_tokens: int, output_tokens: int = 1, *, at_least: bool = False
    ) -> None:
        bound = "at least " if at_least else ""
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, you requested "
            f"{bound}{prompt_tokens + output_tokens} tokens ({bound}{prompt_tokens} in the messages, "
            f"{output_tokens} in the completion). Please reduce the length of the messages or completion."
        )
        self.limit = limit
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens

    @staticmethod
    def sizes_in(message: str) -> tuple[int, int] | None:
        """The prompt's tokens and the limit, for a router, which gets only the message from its replica."""
        found = _SIZES.search(message)
        return None if found is None else (int(found["prompt"]), int(found["limit"]))
