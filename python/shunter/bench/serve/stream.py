"""Follows one streamed answer, and works out which of its chunks carried tokens."""

from enum import Enum, auto

import msgspec

from shunter.bench.serve.events import Event
from shunter.bench.serve.outcome import Failure

LONGEST_DETAIL = 300


class _Delta(msgspec.Struct):
    role: str | None = None
    content: object = None
    reasoning: object = None
    reasoning_content: object = None
    tool_calls: object = None


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: object = None


_chunks = msgspec.json.Decoder(_Chunk)


class _Carries(Enum):
    TEXT = auto()
    BLANK = auto()  # A token with no text of its own, or a keep-alive.
    BLANK_ENDING = auto()  # A last token with no text, or only the reason for finishing.


def error_message(body: bytes) -> str:
    """OpenAI's message if the body has its shape, and otherwise the body."""
    try:
        message = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return " ".join(message.split())[:LONGEST_DETAIL]


class Stream:
    def __init__(self) -> None:
        self.usage = Usage()
        self.finished = False  # A choice gave its reason.
        self.done = False
        self.texts: list[str] = []
        self.token_ids: list[int] = []
        self._chunks: list[tuple[float, _Carries]] = []

    def take(self, event: Event, now: float) -> None:
        if event.name == b"error":
            raise Failure("error event", error_message(event.data))
        if event.data.strip() == b"[DONE]":
            self.done = True
        elif event.name in (b"", b"message"):
            try:
                chunk = _chunks.decode(event.data)
            except ValueError as error:
                raise Failure("malformed answer", f"{error} in {error_message(event.data)}") from error
            if chunk.error is not None:
                raise Failure("error event", error_message(event.data))
            self.usage = chunk.usage or self.usage
            for choice in chunk.choices or ():
                self._take_choice(choice, now)

    def _take_choice(self, choice: _Choice, now: float) -> None:
        if choice.finish_reason in ("abort", "error"):
            raise Failure("error event", f"finish_reason is {choice.finish_reason}")
        self.finished |= bool(choice.finish_reason)
        delta = choice.delta or _Delta()
        self.token_ids += choice.token_ids or ()
        if isinstance(text := choice.text or delta.content, str):
            self.texts.append(text)
        blank = "" in (choice.text, delta.content)
        if choice.text or delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls:
            self._chunks.append((now, _Carries.TEXT))
        elif choice.finish_reason and (blank or not self._chunks):
            self._chunks.append((now, _Carries.BLANK_ENDING))
        elif blank and delta.role is None:
            self._chunks.append((now, _Carries.BLANK))

    def arrivals(self) -> list[float]:
        """When tokens came. Servers differ in what a blank chunk means, so `usage` settles it."""
        tokens = self.usage.completion_tokens
        every = [time for time, _ in self._chunks]
        if len(every) == tokens:
            return every
        counted = [time for time, carries in self._chunks if carries is not _Carries.BLANK_ENDING]
        if tokens is not None and len(counted) > tokens:
            with_text = [time for time, carries in self._chunks if carries is _Carries.TEXT]
            counted = with_text or counted[len(counted) - tokens :]
        return counted or every[-1:]
