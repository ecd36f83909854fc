"""Inspects a JSON schema. A client wrote it, so it may have any shape, and work on it is bounded."""

import json
import time
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from shunter.text.messages import JsonObject

TYPES = frozenset({"array", "boolean", "integer", "null", "number", "object", "string"})
# These bound the work of one query, which runs on the event loop that serves every stream.
MIN_STEPS, MAX_STEPS = 2000, 20_000
MAX_CPU_SECONDS = 0.5  # One step can be slow, since jsonschema prints the schema and the value in each error.
MAX_ENTRIES = 200_000  # This limits the list and object entries in all of a schema's alternatives.
# The keys of these are a client's names, and not keywords.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependentRequired", "dependencies")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}

# An alternative is a list of schemas that all apply. Their `$ref`, `allOf`, `anyOf` and `oneOf` are expanded.
Alternative = list[JsonObject]


class _TooHard(Exception):
    pass


class _Budget:
    def __init__(self, steps: int = MAX_STEPS) -> None:
        self._left = steps
        self._deadline = 0.0  # The clock starts at the first step, once jsonschema has loaded.

    def spend(self, steps: int) -> None:
        self._left -= steps
        self._deadline = self._deadline or time.thread_time() + MAX_CPU_SECONDS
        if self._left < 0 or time.thread_time() > self._deadline:
            raise _TooHard


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def listed_values(alternative: Alternative) -> list[Any] | None:
    """The allowed values, if a `const` or an `enum` lists them."""
    for part in alternative:
        if "const" in part:
            return [part["const"]]
        if isinstance(values := part.get("enum"), list):
            return values
    return None


def types_of(alternative: Alternative) -> frozenset[str]:
    types = TYPES
    for part in alternative:
        given = part.get("type")
        if named := {name for name in TYPES if name in (given if isinstance(given, list) else [given])}:
            types &= named | ({"integer"} if "number" in named else set())
    values = listed_values(alternative)
    return types if values is None else types & set(map(type_of, values))


class Schema:
    """`node` is a part of `root`, which its references point into."""

    def __init__(self, node: Any, root: Any = None) -> None:
        self.node = node
        self._root = node if root is None else root
        self.obstacle = ""  # This says why `alternatives` is None, if it is.
        self._members: dict[str, Schema] = {}
        self._budget = _Budget()  # The validator spends this on its current query.

    @cached_property
    def alternatives(self) -> list[Alternative] | None:
        """A value must fit one of these. It is None if they are too many, or a reference leads nowhere."""
        try:
            found = self._expand(self.node, _Budget())
            if sum(_entries(part) for alternative in found for part in alternative) > MAX_ENTRIES:
                raise _TooHard
            return found
        except LookupError as error:
            self.obstacle = str(error)
        except (_TooHard, RecursionError):
            self.obstacle = "it has too many alternatives, or a $ref that leads back to itself"
        return None

    @cached_property
    def types(self) -> frozenset[str]:
        return TYPES if self.alternatives is None else frozenset().union(*map(types_of, self.alternatives))

    @cached_property
    def keys(self) -> dict[str, list[Alternative]]:
        """The declared properties in order, each with the alternatives that declare it."""
        keys: dict[str, list[Alternative]] = {}
        for alternative in self.alternatives or ():
            for key in declared_keys(alternative):
                keys.setdefault(key, []).append(alternative)
        return keys

    def member(self, key: str) -> "Schema | None":
        """The schema of a property. None if nothing is said of it."""
        if key not in self._members:
            options = self.keys.get(key) or [
                alternative
                for alternative in self.alternatives or ()
                if any(isinstance(part.get("additionalProperties"), dict) for part in alternative)
            ]
            if not options:
                return None
            self._members[key] = self.member_in(options, key)
        return self._members[key]

    def member_in(self, alternatives: list[Alternative], key: str | None) -> "Schema":
        """With None for `key`, this is the schema of a property that is not declared."""
        options = [
            _joined(
                "allOf", [_properties(part).get(key, part.get("additionalProperties", {})) for part in it]
            )
            for it in alternatives
        ]
        return Schema(_joined("anyOf", options), self._root)

    @cached_property
    def standalone(self) -> JsonObject:
        """A copy of the schema that includes everything that it refers to."""
        names: dict[str, str] = {}
        pending: list[str] = []

        def copy(node: Any, *, keywords: bool = True) -> Any:
            if isinstance(node, list):
                return [copy(member) for member in node]
            if not isinstance(node, dict):
                return node
            if not keywords:
                return {key: copy(member) for key, member in node.items()}
            own = {
                key: member if key in ("const", "enum") else copy(member, keywords=key not in _BY_NAME)
                for key, member in node.items()
                if key not in ("$schema", "$id", "$defs", "definitions", "default", "examples")
            }
            if isinstance(target := own.get("$ref"), str):
                if target not in names:
                    names[target] = str(len(names))
                    pending.append(target)
                own["$ref"] = f"#/$defs/{names[target]}"
            return own

        body = copy(self.node)
        definitions = {names[target]: copy(self.resolve(target)) for target in pending}
        return {"allOf": [body], "$defs": definitions}

    def allows(self, text: str) -> bool | None:
        """Whether the JSON in `text` fits. None if the schema is malformed or takes too long to check."""
        self._budget = _Budget(min(MIN_STEPS + 2 * len(text), MAX_STEPS))
        try:
            return self._check(json.loads(text))
        except RecursionError:
            return None

    def is_checkable(self) -> bool:
        """Whether `allows` understands every keyword of the schema."""
        from shunter.text.json_schema.validator import require_checkable

        try:
            require_checkable(self.standalone, _Budget().spend)
        except Exception:  # jsonschema raises whatever a malformed schema leads to.
            return False
        return True

    def allowed_of(self, values: list[Any]) -> list[Any]:
        """Leaves out the values that are known not to fit. The checks share one budget."""
        self._budget = _Budget()
        return [value for value in values if self._check(value) is not False]

    def _check(self, value: Any) -> bool | None:
        try:
            return bool(self._validator.is_valid(value))
        except Exception:  # jsonschema raises whatever a malformed schema leads to.
            return None

    @cached_property
    def _validator(self) -> Any:
        from shunter.text.json_schema.validator import (
            validator,  # jsonschema takes 0.1 s to import, and few requests need it.
        )

        return validator(self.standalone, lambda steps: self._budget.spend(steps))

    def _expand(self, node: Any, budget: _Budget) -> list[Alternative]:
        if not isinstance(node, dict):
            return [] if node is False else [[]]
        factors = [[member] for member in _listed(node.get("allOf"))]
        factors += [options for key in ("anyOf", "oneOf") if (options := _listed(node.get(key)))]
        if isinstance(node.get("$ref"), str):
            factors.append([self.resolve(node["$ref"])])
        budget.spend(1)
        found = [[node]]
        for factor in factors:
            options = [alternative for member in factor for alternative in self._expand(member, budget)]
            budget.spend(len(options) * sum(map(len, found)) + len(found) * sum(map(len, options)))
            found = [earlier + option for earlier in found for option in options]
        return found

    def resolve(self, reference: str) -> Any:
        document, *path = unquote(reference).split("/")
        node = self._root
        try:
            if document != "#":
                raise KeyError(document)
            for step in path:
                node = node[
                    int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError) as error:
            raise LookupError(f"the $ref {reference[:100]!r} names no part of the schema") from error
        return node


def declared_keys(alternative: Alternative) -> list[str]:
    return list(dict.fromkeys(key for part in alternative for key in _properties(part)))


def required_keys(alternative: Alternative) -> list[str]:
    return [key for part in alternative for key in _listed(part.get("required")) if isinstance(key, str)]


def _entries(part: JsonObject) -> int:
    members = map(part.get, ("enum", "type", "properties", "required"))
    return sum(len(member) for member in members if isinstance(member, list | dict))


def _properties(part: JsonObject) -> dict[Any, Any]:
    return found if isinstance(found := part.get("properties"), dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _joined(keyword: str, schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {keyword: schemas}
