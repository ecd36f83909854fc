"""The error for a request that does not fit the model's context."""

from shunter._core import InvalidInput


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
