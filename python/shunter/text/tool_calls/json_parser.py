"""Reads calls whose arguments are a JSON object."""

import json
import re
from functools import cache
from typing import Any

from shunter.text.tool_calls import strict_json
from shunter.text.tool_calls.cursor import SPACE, Cursor, Reading, Sink, discard
from shunter.text.tool_calls.events import CallClosed
from shunter.text.tool_calls.formats import JSON_OBJECT, Spelling
from shunter.text.tool_calls.parser import CallParser, NotACall

# Models that were trained on several formats mix these up.
ARGUMENT_KEYS = frozenset({"arguments", "parameters", "args", "input"})
LABEL_KEYS = frozenset({"id", "type"})  # These are OpenAI's own fields, and hold no arguments.
MAX_HEAD_CHARACTERS = 2048  # This leaves room for the longest name with every character escaped.


def _loosely(text: str) -> str:
    return r"\s*+".join(["", *map(re.escape, text.split()), ""])


@cache
def _head(spelling: Spelling) -> re.Pattern[str]:
    name = rf"([^\s<>]{{1,{MAX_HEAD_CHARACTERS}}}?)"
    return re.compile(_loosely(spelling.before_name) + name + _loosely(spelling.before_arguments))


def _decode(text: str) -> Any:
    try:
        return strict_json.decode(text)
    except ValueError as error:
        raise NotACall from error


def _arguments(value: Any) -> str:
    if isinstance(value, str):
        value = _decode(value.strip() or "{}")
    if not isinstance(value, dict | None):
        raise NotACall
    return json.dumps(value or {}, ensure_ascii=False)


def _call_in_object(call: Any) -> tuple[str, str]:
    """Returns the name and the arguments. An unknown key could be an argument, so it voids the call."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise NotACall
    keys = call.keys() - {"name"}
    if keys & ARGUMENT_KEYS:
        keys -= LABEL_KEYS
    if len(keys) > 1 or not keys <= ARGUMENT_KEYS:
        raise NotACall
    return call["name"], _arguments(call[keys.pop()] if keys else None)


def _until_outside_strings(cursor: Cursor, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
    while (found := (yield from cursor.until(('"', *markers), sink))) == '"':
        cursor.skip(1, sink)
        while (yield from cursor.until(('"', "\\"), sink)) == "\\":
            cursor.skip(1, sink)
            yield from cursor.accept('"', "\\", sink=sink)
        yield from cursor.accept('"', sink=sink)
    return found


class JsonCallParser(CallParser):
    def read(self, cursor: Cursor, before: str) -> Reading[None]:
        opener = yield from cursor.accept(*self._format.openers)
        yield from self._stream(cursor) if self._guided else self._read_whole(cursor, opener or "")

    def _read_whole(self, cursor: Cursor, opener: str) -> Reading[None]:
        """A call that lacks only its closer still counts."""
        calls = self._format
        in_objects = calls.spellings == (JSON_OBJECT,)
        if in_objects:
            yield from cursor.run(SPACE)
            if not (yield from cursor.peek("{", "[")):
                raise NotACall  # The opener is only mentioned, and the words after it can go out at once.
        endings = tuple(filter(None, (calls.closer, *calls.openers, *calls.section)))
        yield from _until_outside_strings(cursor, endings, discard)
        body = cursor.passed().removeprefix(opener)
        closed = yield from cursor.accept(calls.closer)
        if in_objects:
            value = _decode(body)
            found = list(map(_call_in_object, value if isinstance(value, list) and value else [value]))
        else:
            found = [self._split(body, closed=closed is not None)]
        for (name, count), arguments in [(self._check(*call), call[1]) for call in found]:
            self._send_whole(name, count, arguments)

    def _split(self, body: str, *, closed: bool) -> tuple[str, str]:
        for spelling in self._format.spellings:
            if (head := _head(spelling).match(body)) and self._identify(head[1]):
                text = body[head.end() :].rstrip().removesuffix(spelling.after_arguments.strip())
                if text.startswith("{") or (closed and not text):
                    return head[1], _arguments(text)
        raise NotACall

    def _stream(self, cursor: Cursor) -> Reading[None]:
        calls = self._format
        if calls.in_list:
            yield from cursor.accept("[")
        while True:
            spelling = yield from self._stream_head(cursor)
            depth = 0
            while brace := (yield from _until_outside_strings(cursor, ("{", "}"), self._send)):
                cursor.skip(1, self._send)
                if (depth := depth + (1 if brace == "{" else -1)) == 0:
                    break
            else:
                return
            self._report(CallClosed())
            ending = spelling.after_arguments + ("]" if calls.in_list else calls.padding + calls.closer)
            further = spelling.after_arguments + calls.delimiter if calls.in_list else ending
            found = yield from cursor.until((ending, further))
            cursor.skip(len(found or ""))
            if found in (ending, None):
                return

    def _stream_head(self, cursor: Cursor) -> Reading[Spelling]:
        """Opens the call only at its first brace, since clients take empty arguments for whole ones."""
        pieces: list[str] = []
        while (yield from cursor.until(("{",), pieces.append)):
            if len(text := "".join(pieces)) > MAX_HEAD_CHARACTERS:
                break
            for spelling in self._format.spellings:
                if head := _head(spelling).fullmatch(text):
                    name = _decode(f'"{head[1]}"') if spelling is JSON_OBJECT else head[1]
                    if found := self._identify(name):
                        self._open(*found)
                        return spelling
            cursor.skip(1, pieces.append)
        raise NotACall
