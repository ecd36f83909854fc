"""What a caller may hold an answer to. The names are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from shunter._core import InvalidInput
from shunter.text.messages import JsonObject


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one field must be set. It binds the content, which comes after any reasoning."""

    json: str | JsonObject | None = None  # A JSON schema, or the text of one.
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if len(given) != 1:
            raise InvalidInput(
                f"structured_outputs needs exactly one of {', '.join(vars(self))}, "
                f"but has {' and '.join(given) or 'none'}"
            )
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise InvalidInput("structured_outputs.choice must be a list of at least one text")

    @property
    def schema(self) -> JsonObject | None:
        """The JSON schema, or None for a regex, a choice or a grammar."""
        if not isinstance(self.json, str):
            return {"type": "object"} if self.json_object else self.json
        try:
            return msgspec.json.decode(self.json, type=JsonObject)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidInput(f"structured_outputs.json is no JSON schema: {error}") from error
