"""A conversation's history, which each of its requests repeats with the model's own answers."""

from shunter.bench.serve.outcome import Failure
from shunter.bench.serve.stream import Stream

Turn = str | list[int]
Prompt = Turn | list[dict[str, str]]


class Conversation:
    def __init__(self, *, is_chat: bool) -> None:
        self.seen_tokens = 0  # The last turn's prompt and answer, as the server counted them.
        self._is_chat = is_chat
        self._messages: list[dict[str, str]] = []
        self._text = ""
        self._ids: list[int] = []

    def ask(self, turn: Turn) -> Prompt:
        """Returns the history with `turn` at its end. It is valid until the next call."""
        if isinstance(turn, list):
            self._ids += turn
            return self._ids
        if self._is_chat:
            self._messages.append({"role": "user", "content": turn})
            return self._messages
        self._text += f" {turn}" if self._text else turn
        return self._text

    def add_answer(self, stream: Stream) -> None:
        """A chat's reasoning is left out, as most clients leave it."""
        if self._ids:
            if not stream.token_ids:
                advice = "so the next turn cannot repeat it; use --prompt-format words"
                raise Failure("malformed answer", f"it has no token_ids, {advice}")
            self._ids += stream.token_ids
        elif self._is_chat:
            self._messages.append({"role": "assistant", "content": "".join(stream.texts)})
        else:
            self._text += "".join(stream.texts)
