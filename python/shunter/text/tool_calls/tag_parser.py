"""Reads calls whose arguments are written between tags."""

import json
import re

from shunter.text.json_schema.schema import Schema
from shunter.text.tool_calls.cursor import SPACE, Cursor, Reading, Sink
from shunter.text.tool_calls.events import CallClosed
from shunter.text.tool_calls.formats import Tags
from shunter.text.tool_calls.parser import (
    BEFORE_A_MENTION,
    STRAY_PUNCTUATION,
    BrokenCall,
    CallParser,
    NotACall,
)
from shunter.text.tool_calls.tag_values import Markup, Value, judge_markup, runs_on

_NAME = re.compile(r"[^\s<>]*")
_KEY = re.compile(r"[^<>\n]*")


class TagCallParser(CallParser):
    @property
    def _tags(self) -> Tags:
        assert isinstance(self._format.tags, Tags)
        return self._format.tags

    @property
    def _starts(self) -> tuple[str, ...]:
        """The texts that can start a call. Qwen3-Coder often leaves the opener out."""
        return tuple(filter(None, (*self._format.openers, self._format.spellings[0].before_name)))

    @property
    def triggers(self) -> tuple[str, ...]:
        return (*self._starts, self._tags.before_key)

    def read(self, cursor: Cursor, before: str) -> Reading[None]:
        if not (yield from cursor.accept(self._tags.before_key)):
            return (yield from self._read_call(cursor))
        # Unless a sentence mentions the tag, it belongs to a call whose start was not recognised.
        raise NotACall if before in BEFORE_A_MENTION else BrokenCall

    def _read_call(self, cursor: Cursor) -> Reading[None]:
        calls, (spelling,) = self._format, self._format.spellings
        opened = False
        while (yield from cursor.accept(*calls.openers)):
            opened = True
            yield from cursor.run(SPACE)
        if spelling.before_name and not (yield from cursor.accept(spelling.before_name)):
            raise BrokenCall if (yield from cursor.peek(spelling.before_name[0])) else NotACall
        name = yield from cursor.run(_NAME)
        if (mark := spelling.before_arguments.strip()) and not (yield from cursor.accept(mark)):
            raise BrokenCall if opened else NotACall
        gap = yield from cursor.run(SPACE)
        if not (yield from cursor.peek(self._tags.before_key, spelling.after_arguments, calls.closer)):
            raise BrokenCall if opened or "\n" in gap else NotACall

        if self._guided and opened:  # The grammar takes hold at the opener.
            return (yield from self._stream(cursor, name))
        pieces: list[str] = []
        if not (yield from self._read_arguments(cursor, name, pieces.append, constrained=False)):
            raise BrokenCall
        yield from self._read_ending(cursor)
        if not opened and name not in self._tools:
            raise NotACall
        arguments = "".join(pieces) + "}"
        self._send_whole(*self._check(name, arguments), arguments)

    def _stream(self, cursor: Cursor, name: str) -> Reading[None]:
        calls = self._format
        if name not in self._tools:
            raise NotACall
        self._open(name, 0)
        intact = yield from self._read_arguments(cursor, name, self._send, constrained=True)
        if intact and (yield from cursor.peek(calls.spellings[0].after_arguments or calls.closer)):
            self._send("}")
            self._report(CallClosed())
        cursor.skip(len((yield from cursor.until((calls.closer,))) or ""))
        if not intact:
            raise BrokenCall

    def _read_arguments(self, cursor: Cursor, name: str, send: Sink, *, constrained: bool) -> Reading[bool]:
        """Sends the arguments' JSON, all but the closing brace. Returns whether the values are intact."""
        tags, tool = self._tags, self._tools.get(name)
        parameters = tool.parameters if tool else Schema({})
        held = constrained and tool is not None and (tool.strict or self._forced)
        written: set[str] = set()
        verdicts = set()
        send("{")
        while (yield from cursor.accept(tags.before_key)):
            key = yield from cursor.run(_KEY)
            if not key or key in written or not (yield from cursor.accept(tags.after_key)):
                raise BrokenCall
            if not held and key not in parameters.keys and STRAY_PUNCTUATION.search(key):
                raise BrokenCall
            send(f"{', ' if written else ''}{json.dumps(key, ensure_ascii=False)}: ")
            written.add(key)
            schema = parameters.member(key)
            is_json = held and schema is not None and "string" not in schema.types
            value = Value(schema, tags.padding, send, is_json=is_json)
            yield from self._read_value(cursor, value, constrained=constrained)
            if (text := value.finish()) is not None:
                verdicts.add(judge_markup(text, tags, parameters.keys, padded=value.padded))
                verdicts.add(Markup.DAMAGE if runs_on(text, schema) else Markup.TEXT)
            yield from cursor.run(SPACE)
        complete = bool(parameters.keys) and written == set(parameters.keys)
        return verdicts <= ({Markup.TEXT, Markup.TEXT_UNLESS_A_KEY_IS_MISSING} if complete else {Markup.TEXT})

    def _read_value(self, cursor: Cursor, value: Value, *, constrained: bool) -> Reading[None]:
        """Finds the tag that ends a value. Under a grammar it must be the one that TagGrammar takes."""
        tags = self._tags
        begin, end = tags.parent
        successors = (tags.before_key, end, self._format.closer)
        quoting = quoted = False  # The value quotes a call, on lines of its own.
        unclosed = 0  # This counts the elements that the value has opened.
        while tag := (yield from cursor.until((tags.stem, tags.after_value, begin, end), value.add)):
            cursor.skip(len(tag))
            starts_line = value.last.endswith(tags.padding)
            if tag == tags.stem:
                unclosed += not quoting
            elif tag != tags.after_value:
                quoting = tag == begin if starts_line else quoting
                quoted |= quoting
            elif quoting:
                pass
            elif constrained:
                after_words = not (unclosed or quoted or value.last in " \t")
                if starts_line or (after_words and (yield from cursor.peek(tags.delimiter))):
                    return
            elif unclosed and not starts_line:
                unclosed -= 1
            else:
                tag += yield from cursor.run(SPACE)
                if (yield from cursor.peek(*successors)):
                    return
            value.add(tag)
        raise BrokenCall

    def _read_ending(self, cursor: Cursor) -> Reading[None]:
        """One of the call's closing tags may be missing, and either may be doubled."""
        tags, calls = self._tags, self._format
        seen, gap = set(), ""
        while tag := (yield from cursor.accept(calls.spellings[0].after_arguments, calls.closer)):
            seen.add(tag)
            gap = yield from cursor.run(SPACE)
        if not seen:
            raise BrokenCall
        last = (yield from cursor.at_end()) or (yield from cursor.peek(*self._starts))
        if not (last or calls.closer in seen or "\n" in gap):
            raise NotACall  # A sentence goes on around it.
        # If an argument's tag turns up before the next call, then these closing tags were part of a value.
        length = len(cursor.passed()) - len(gap)
        if (yield from cursor.until((*self.triggers, tags.after_value))) not in (*self._starts, None):
            raise BrokenCall
        cursor.back(len(cursor.passed()) - length)
