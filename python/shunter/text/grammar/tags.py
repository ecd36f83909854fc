"""The grammar of arguments that are written between tags. llguidance knows only JSON, so the object and its
strings are spelled out here."""

import time
from abc import ABC, abstractmethod

from shunter._core import InvalidInput
from shunter.text.grammar.lark import ANY_BYTES, Lark
from shunter.text.json_schema.schema import (
    Alternative,
    Schema,
    declared_keys,
    listed_values,
    required_keys,
    types_of,
)
from shunter.text.json_schema.string_rules import (
    ANY,
    FORMATS,
    FREE_FORMATS,
    format_terminal,
    pattern_terminal,
)
from shunter.text.messages import JsonObject
from shunter.text.tool_calls.formats import Tags

CPU_SECONDS = 2  # Each key expands its own references, so a small request can ask for much work.
# The keywords that restrict a value, and that this grammar does not enforce.
_ON_ANY_VALUE = ("not", "if", "$dynamicRef", "$recursiveRef")
_ON_ARGUMENTS = (
    *_ON_ANY_VALUE,
    *("const", "enum", "minProperties", "maxProperties", "propertyNames"),
    *("patternProperties", "dependentRequired", "dependentSchemas", "dependencies"),
)


def _refuse_any(keywords: tuple[str, ...], alternative: Alternative) -> None:
    for keyword in keywords:
        if any(keyword in part for part in alternative):
            raise InvalidInput(f"{keyword} is not supported there in this model's format")


def _length(part: JsonObject, keyword: str) -> int | None:
    length = part.get(keyword)
    if length is not None and (type(length) is not int or length < 0):
        raise InvalidInput(f"{keyword} must be a whole number")
    return length


class ArgumentGrammar(ABC):
    """Walks a tool's schema, and leaves the spelling to a subclass. With `states_types`, a tag says whether
    its value is a string."""

    def __init__(self, lark: Lark, *, states_types: bool) -> None:
        self._lark = lark
        self._states_types = states_types
        self._free_string = self._any_string()
        self._deadline = time.thread_time() + CPU_SECONDS

    def any_arguments(self) -> str:
        return self._any_keys(self._free_string)

    def arguments(self, parameters: Schema, *, strict: bool) -> str:
        """What the grammar cannot enforce is refused if `strict`, and left to the model otherwise."""
        alternatives = self._alternatives(parameters)
        if strict and len(alternatives) > 1:
            raise InvalidInput("anyOf and oneOf are not supported at its top in this model's format")
        return self._lark.one_of(*(self._object(parameters, it, strict) for it in alternatives))

    def _object(self, parameters: Schema, alternative: Alternative, strict: bool) -> str:
        _refuse_any(_ON_ARGUMENTS if strict else (), alternative)
        required = dict.fromkeys(required_keys(alternative))
        elements = []
        for key in dict.fromkeys([*declared_keys(alternative), *required]):
            if not self._can_write(key):
                raise InvalidInput(f"the key {key[:100]!r} cannot be written in a tag")
            if value := self._value(parameters.member_in([alternative], key), strict):
                elements.append(f"({self._key(key)} {value}){'' if key in required else '?'}")
            elif key in required:
                raise InvalidInput(f"no value fits {key[:100]!r}")
        if not elements and (value := self._value(parameters.member_in([alternative], None), strict)):
            return self._any_keys(value)
        return " ".join(elements) or '""'

    def _any_keys(self, value: str) -> str:
        return self._lark.rule(f"({self._key(None)} {value})*")

    def _alternatives(self, schema: Schema) -> list[Alternative]:
        if schema.alternatives is None:
            raise InvalidInput(schema.obstacle)
        return schema.alternatives

    def _value(self, schema: Schema, strict: bool) -> str | None:
        """Matches from the end of the key's tag to the next tag. Returns None if no value fits."""
        lark = self._lark
        if time.thread_time() > self._deadline:
            raise InvalidInput(f"it takes over {CPU_SECONDS} s to compile")
        strings = [it for it in self._alternatives(schema) if "string" in types_of(it)]
        open_ended = [it for it in strings if listed_values(it) is None]
        exclusive = any("oneOf" in part for it in open_ended for part in it)
        if strict and exclusive and len(strings) > 1:
            raise InvalidInput("oneOf between strings is not supported in this model's format")
        rules = [self._string_rules(it, strict) for it in open_ended]
        if [] in rules and not self._states_types:
            return self._free_string  # A free string can spell every other value too.
        options = [f"({' & '.join(own)})" for own in rules if own]
        listed = [value for it in strings for value in listed_values(it) or () if isinstance(value, str)]
        options += map(lark.text, schema.allowed_of(listed))
        if [] in rules:
            values = [self._free_string]
        else:
            values = [self._string(" | ".join(options), schema)] if options else []
        if others := sorted(schema.types - {"string"}):
            typed = {"type": others} if "string" in schema.types else {}
            values.append(self._json(lark.json(schema.standalone | typed)))
        return lark.one_of(*values) if values else None

    def _string_rules(self, alternative: Alternative, strict: bool) -> list[str]:
        """Returns the terminals that a string must all match."""
        _refuse_any(_ON_ANY_VALUE if strict else (), alternative)
        rules = []
        for part in alternative:
            least, most = _length(part, "minLength"), _length(part, "maxLength")
            if least or most is not None:
                rules.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
            if isinstance(pattern := part.get("pattern"), str):
                rules.append(pattern_terminal(pattern))
            if isinstance(name := part.get("format"), str):
                if name in FORMATS:
                    rules.append(format_terminal(name))
                elif strict and name not in FREE_FORMATS:
                    raise InvalidInput(f"the format {name[:100]!r} is not known")
        return rules

    def _starts_of_json(self, schema: Schema) -> list[str]:
        """While a string could still go on, the lexer would not take a bracket for the start of JSON."""
        brackets = (("array", "["), ("object", "{"))
        return [
            f"{self._lark.text(bracket)} {ANY_BYTES}" for name, bracket in brackets if name in schema.types
        ]

    def _can_write(self, key: str) -> bool:
        return bool(key) and {"<", ">", "\n"}.isdisjoint(key)

    @abstractmethod
    def _key(self, key: str | None) -> str:
        """Matches an element up to the end of its key. None stands for any key."""

    # These three match the rest of an element.
    @abstractmethod
    def _any_string(self) -> str: ...

    @abstractmethod
    def _string(self, allowed: str, schema: Schema) -> str: ...

    @abstractmethod
    def _json(self, value: str) -> str: ...


class TagGrammar(ArgumentGrammar):
    """For tags that are ordinary text, which a value may hold too."""

    def __init__(self, lark: Lark, tags: Tags) -> None:
        self._tags = tags
        self._ending = tags.padding + tags.after_value + tags.delimiter
        super().__init__(lark, states_types=False)

    def _key(self, key: str | None) -> str:
        lark, tags = self._lark, self._tags
        if key is None:
            return lark.terminal(rf"{lark.text(tags.before_key)} /[^<>\n]+/ {lark.text(tags.after_key)}")
        return lark.text(tags.before_key + key + tags.after_key)

    def _json(self, value: str) -> str:
        padding = self._lark.text(self._tags.padding) if self._tags.padding else ""
        return f"{padding} {value} {self._lark.text(self._ending)}"

    def _any_string(self) -> str:
        """A value ends at a closing tag that starts a line, outside any call that it quotes. One that has
        opened no element also ends at a closing tag that directly follows its last word."""
        lark, tags = self._lark, self._tags
        begin, end, close = (
            lark.rule(f"{ANY} {lark.text(tags.padding + tag)}", "[lazy]")
            for tag in (*tags.parent, tags.after_value)
        )
        unfit = rf'{ANY} {lark.text(tags.stem)} {ANY_BYTES} | {ANY} /[ \t\n]/ | ""'
        early = lark.rule(f"({ANY} & ~({unfit})) {lark.text(tags.after_value + tags.delimiter)}", "[lazy]")
        return lark.rule(f"{early} | ({begin} {end})* {close} {lark.text(tags.delimiter)}")

    def _string(self, allowed: str, schema: Schema) -> str:
        """Matches a value whose text fits the terminal `allowed`, and has no tag that `_any_string` heeds."""
        lark, tags = self._lark, self._tags
        padding, close, begin = map(lark.text, (tags.padding, tags.after_value, tags.parent[0]))
        excluded = [
            f"({ANY} {padding})? ({close} | {begin}) {ANY_BYTES}",
            f"{ANY} {close} ({lark.text(tags.delimiter)} {ANY_BYTES})?",
            *self._starts_of_json(schema),
        ]
        return lark.terminal(f"{padding} (({allowed}) & ~({' | '.join(excluded)})) {lark.text(self._ending)}")
