"""Lets a parser be written as if it had the whole text. It is a generator, which yields to get more."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    pass


@cache
def _initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join({re.escape(marker[0]) for marker in markers}))


class Cursor:
    """No result depends on how the text is cut, and each character is visited a bounded number of times."""

    def __init__(self) -> None:
        self.ended = False  # No more text will come.
        self._earlier: list[str] = []
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._earlier.append(self._text[: self._at])
        self._text, self._at = self._text[self._at :] + text, 0

    def passed(self) -> str:
        """Returns all the text before the cursor."""
        return "".join(self._earlier) + self._text[: self._at]

    def rest(self) -> str:
        return self._text[self._at :]

    def skip(self, count: int, sink: Sink = discard) -> None:
        if count:
            sink(self._text[self._at : self._at + count])
            self._at += count

    def back(self, count: int) -> None:
        """Moves the cursor back. This copies all the text, so a parser may do it only a few times."""
        passed = self.passed()
        self._earlier, self._text, self._at = [], passed + self.rest(), len(passed) - count

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def peek(self, *options: str) -> Reading[str | None]:
        """Returns the first of `options` that comes next, without consuming it. Empty ones never match."""
        for option in filter(None, options):
            while self._may_become(option) and not self.ended:
                yield
            if self._text.startswith(option, self._at):
                return option
        return None

    def accept(self, *options: str, sink: Sink = discard) -> Reading[str | None]:
        found = yield from self.peek(*options)
        self.skip(len(found or ""), sink)
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consumes a run of one class of characters, and returns it."""
        pieces: list[str] = []
        while True:
            match = characters.match(self._text, self._at)
            self.skip(len(match[0]) if match else 0, pieces.append)
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink = discard) -> Reading[str | None]:
        """Stops before the next marker and returns it, or None at the end. `sink` gets the text on the way,
        but for the start of a marker that the end cuts off."""
        initials = _initials(markers)
        while True:
            found = initials.search(self._text, self._at)
            self.skip((found.start() if found else len(self._text)) - self._at, sink)
            if found is None:
                if self.ended:
                    return None
                yield
            elif marker := (yield from self.peek(*markers)):
                return marker
            elif self.ended and any(map(self._may_become, markers)):
                self._at = len(self._text)
            else:
                self.skip(1, sink)

    def _may_become(self, option: str) -> bool:
        return len(self._text) - self._at < len(option) and option.startswith(self.rest())
