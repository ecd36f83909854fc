"""Reads calls whose tags are tokens of the vocabulary, as DeepSeek's DSML and GLM's are.

Ordinary text does not hold such tags. So those in a value must pair up, as they do when it quotes a call, and
any other is damage.
"""

import json
import re

from shunter.text.json_schema.schema import Schema
from shunter.text.tool_calls.cursor import SPACE, Cursor, Reading, Sink
from shunter.text.tool_calls.events import CallClosed
from shunter.text.tool_calls.formats import NOT_STRINGS, TokenTags
from shunter.text.tool_calls.parser import BEFORE_A_MENTION, BrokenCall, CallParser, NotACall
from shunter.text.tool_calls.tag_values import Value

_NAME = re.compile(r'[^\s<>"]*')
_KEY = re.compile(r'[^<>"\n]*')
_NOT_A_STRING = Schema({"type": list(NOT_STRINGS)})


def _as_stated(schema: Schema | None, *, is_string: bool) -> Schema | None:
    """The tag's word on a value's type holds, unless the schema rules it out. None stands for a string."""
    if is_string:
        return None if schema is None or "string" in schema.types else schema
    return _NOT_A_STRING if schema is None or schema.types - {"string"} else schema


class TokenTagParser(CallParser):
    @property
    def _tags(self) -> TokenTags:
        assert isinstance(self._format.tags, TokenTags)
        return self._format.tags

    @property
    def triggers(self) -> tuple[str, ...]:
        return (*self._format.openers, self._tags.before_key)

    def read(self, cursor: Cursor, before: str) -> Reading[None]:
        if (yield from cursor.accept(self._tags.before_key)):
            # Unless a sentence mentions the tag, it belongs to a call whose start was not recognised.
            raise NotACall if before in BEFORE_A_MENTION else BrokenCall
        name = yield from self._read_head(cursor)
        if self._guided:
            if name not in self._tools:
                raise NotACall
            self._open(name, 0)
            yield from self._read_arguments(cursor, name, self._send)
            if (yield from cursor.accept(self._format.closer)) is None:
                raise BrokenCall
            self._send("}")
            self._report(CallClosed())
            return
        pieces: list[str] = []
        yield from self._read_arguments(cursor, name, pieces.append)
        arguments = "".join(pieces) + "}"
        yield from self._read_ending(cursor, has_arguments=arguments != "{}")
        self._send_whole(*self._check(name, arguments), arguments)

    def _read_head(self, cursor: Cursor) -> Reading[str]:
        calls, (spelling,) = self._format, self._format.spellings
        while (yield from cursor.accept(*calls.openers)):
            yield from cursor.run(SPACE)
        if (mark := spelling.before_name.strip()) and not (yield from cursor.accept(mark)):
            raise NotACall
        name = yield from cursor.run(_NAME)
        if (mark := spelling.before_arguments.strip()) and not (yield from cursor.accept(mark)):
            raise BrokenCall
        yield from cursor.run(SPACE)
        if not (mark or (yield from cursor.peek("<", ">"))):
            raise NotACall  # A sentence mentions the opener.
        return name

    def _read_arguments(self, cursor: Cursor, name: str, send: Sink) -> Reading[None]:
        """Sends the arguments' JSON, all but the closing brace."""
        tags, tool = self._tags, self._tools.get(name)
        parameters = tool.parameters if tool else Schema({})
        held = self._guided and tool is not None and (tool.strict or self._forced)
        starts = [start.strip() for start in tags.before_value]
        written: set[str] = set()
        send("{")
        while (yield from cursor.accept(tags.before_key)):
            key = yield from cursor.run(_KEY)
            if not key or key in written or not (yield from cursor.accept(tags.after_key)):
                raise BrokenCall
            yield from cursor.run(SPACE)
            # A model sometimes leaves the type out of the tag.
            start = yield from cursor.accept(*starts, ">" if tags.states_types else "")
            if start is None:
                raise BrokenCall
            send(f"{', ' if written else ''}{json.dumps(key, ensure_ascii=False)}: ")
            written.add(key)
            schema = parameters.member(key)
            if tags.states_types and start in starts:
                schema = _as_stated(schema, is_string=start == starts[0])
            is_json = schema is not None and "string" not in schema.types
            value = Value(schema, "", send, is_json=is_json and held)
            yield from self._read_value(cursor, value, is_json=is_json)
            value.finish()
            yield from cursor.run(SPACE)

    def _read_value(self, cursor: Cursor, value: Value, *, is_json: bool) -> Reading[None]:
        tags = self._tags
        in_string = False  # The cursor is in one of a JSON value's strings, where tags are text.
        depth = 0
        outside = (tags.opening, tags.after_value, *(['"'] if is_json else []))
        while mark := (yield from cursor.until(('\\"', "\\\\", '"') if in_string else outside, value.add)):
            cursor.skip(len(mark))
            depth += (mark == tags.opening) - (mark == tags.after_value)
            if depth < 0:
                return
            value.add(mark)
            in_string ^= mark == '"'
            # JSON can begin only at a value's start. A stray quote in other text opens nothing.
            in_string &= value.starts_with(("[", "{", '"'))
        raise BrokenCall

    def _read_ending(self, cursor: Cursor, *, has_arguments: bool) -> Reading[None]:
        """The closer may be missing only where the next marker shows that no argument is."""
        calls = self._format
        successors = (*calls.openers, *calls.section) if has_arguments else ()  # Else a head was doubled.
        if not (yield from cursor.accept(calls.closer)) and not (yield from cursor.peek(*successors)):
            raise BrokenCall
        # If an argument's tag turns up before the next call, then these closing tags were part of a value.
        length = len(cursor.passed())
        ahead = yield from cursor.until((*calls.openers, self._tags.before_key, self._tags.after_value))
        if ahead not in (*calls.openers, None):
            raise BrokenCall
        cursor.back(len(cursor.passed()) - length)
