"""Finds the unions in which a set cannot be told from an array that may repeat its items.

A set is recognised as it opens, by the first items that it takes. While another branch that takes any array
there is still possible, it looks like that array, and would keep its duplicates if that branch then failed.
"""

from itertools import permutations, product
from typing import Any

from shunter.text.json_schema.schema import (
    Alternative,
    Schema,
    declared_keys,
    listed_values,
    required_keys,
    types_of,
)
from shunter.text.messages import JsonObject


class UnionChecker:
    """`probe` is the JSON of an item that only an array of anything takes."""

    def __init__(self, root: JsonObject, probe: str) -> None:
        self._root = root
        self._probe = probe
        self._seen: set[tuple[str, str]] = set()  # References may form cycles.

    def hides_a_set(self, branches: list[Any]) -> bool:
        schemas = [Schema(branch, self._root) for branch in branches]
        return any(self._hides(one, other, nested=False) for one, other in permutations(schemas, 2))

    def _hides(self, one: Schema, other: Schema, *, nested: bool = True) -> bool:
        """Whether `one` has a set at a place where `other` takes any array."""
        if one.types.isdisjoint(other.types & {"array", "object"}):
            return False
        if nested:
            if (pair := (repr(one.node), repr(other.node))) in self._seen:
                return False
            self._seen.add(pair)
        for own, theirs in product(one.alternatives or (), other.alternatives or ()):
            shared = types_of(own) & types_of(theirs)
            if "array" in shared and self._in_arrays(own, theirs):
                return True
            if "object" in shared and self._in_objects(own, theirs, nested):
                return True
        return False

    def _in_arrays(self, own: Alternative, theirs: Alternative) -> bool:
        items = self._items(theirs)
        if _is_set(own) and not _is_set(theirs) and items.allows(self._probe) is not False:
            return True
        return self._hides(self._items(own), items)

    def _in_objects(self, own: Alternative, theirs: Alternative, nested: bool) -> bool:
        """A grammar writes the declared keys in their order, and any others after them."""
        root, keys, their_keys = Schema(self._root), declared_keys(own), declared_keys(theirs)
        limited = any(
            part.get("additionalProperties", {}) not in (True, {}) or "maxProperties" in part
            for part in theirs
        )
        for place, key in enumerate([*keys, None]):
            if key not in their_keys:
                is_possible = set(required_keys(theirs)).issubset(keys[:place])
                can_fail_later = nested or limited or not set(their_keys).isdisjoint(keys[place:])
                if not (is_possible and can_fail_later):
                    continue
            one, other = root.member_in([own], key), root.member_in([theirs], key)
            if self._hides(one, other):
                return True
            if key in required_keys(own) and _exclude_each_other(one, other):
                return False
        return False

    def _items(self, alternative: Alternative) -> Schema:
        """The schema of an item at any position."""
        options = []
        for part in alternative:
            for given in (part.get("prefixItems", []), part.get("items", [])):
                options += given if isinstance(given, list) else [given]
        return Schema({"anyOf": options} if options else {}, self._root)


def _is_set(alternative: Alternative) -> bool:
    return any(part.get("uniqueItems") is True for part in alternative)


def _exclude_each_other(one: Schema, other: Schema) -> bool:
    """Whether both list their values, as tags do, and have none in common."""
    for own, theirs in product(one.alternatives or [[]], other.alternatives or [[]]):
        first, second = listed_values(own), listed_values(theirs)
        if first is None or second is None or any(value in second for value in first):
            return False
    return True
