"""Rewrites a schema in the keywords that llguidance enforces, for what pydantic and others write.

The result allows no value that the original refuses. A keyword that has no such form stays, so that
llguidance refuses it by name. `uniqueItems` is the exception: it becomes a probe, for the code that masks
duplicates.
"""

import json
from typing import Any

from shunter._core import InvalidInput
from shunter.text.json_schema.schema import Schema, listed_values, types_of
from shunter.text.json_schema.string_rules import (
    BUILT_IN_FORMATS,
    FORMATS,
    FREE_FORMATS,
    check_length,
    without_look_around,
)
from shunter.text.json_schema.unions import UnionChecker
from shunter.text.messages import JsonObject

# Only a set takes the first of these as its first item, and not the second. An array of anything takes both.
SET_PROBE = "[[[[[[731]]]]]]"
ANY_PROBE = "[[[[[[732]]]]]]"
_PROBE_SCHEMA = {"const": json.loads(SET_PROBE)}
_NO_ARRAY = {"type": ["boolean", "null", "number", "object", "string"]}
_ANY_ITEM = {"anyOf": [_NO_ARRAY, {"type": "array", "items": _NO_ARRAY}]}  # It leaves ANY_PROBE out.

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_APPLIED = ("$ref", "allOf", "anyOf", "oneOf")
_SHAPING = {
    "items",
    "prefixItems",
    "properties",
    "additionalProperties",
    "patternProperties",
    "enum",
    "const",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


def without_probes(grammar: str) -> str:
    """The grammar may be Lark, or JSON that quotes it."""
    probe = json.dumps(_PROBE_SCHEMA)
    return grammar.replace(probe, "false").replace(json.dumps(probe)[1:-1], "false")


def enforceable(schema: JsonObject) -> JsonObject:
    rewriter = _Rewriter(schema)
    result: JsonObject = rewriter.rewrite(schema)
    if rewriter.has_sets and rewriter.intersects:  # An intersection could drop a probe.
        raise InvalidInput("uniqueItems is not supported where allOf or a $ref's siblings merge schemas")
    if rewriter.has_sets and any(map(UnionChecker(schema, ANY_PROBE).hides_a_set, rewriter.unions)):
        raise InvalidInput("uniqueItems is not supported where another branch of a union takes any array")
    if rewriter.added:
        own = result.get("$defs")
        result["$defs"] = (own if isinstance(own, dict) else {}) | rewriter.added
    return result


class _Rewriter:
    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._tagged: dict[tuple[str, str], str] = {}  # Maps a reference and a tag to a name in `added`.
        self.added: JsonObject = {}  # These are new entries for the root's `$defs`.
        self.unions: list[list[Any]] = []  # The branches of each.
        self.has_sets = False
        self.intersects = False

    def rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return list(map(self.rewrite, given))
        if not isinstance(given, dict):
            return given
        self.intersects |= _intersects(given)
        self.unions += [given[key] for key in ("anyOf", "oneOf") if isinstance(given.get(key), list)]
        node = dict(given)
        for keyword in _BY_NAME:
            if isinstance(members := node.get(keyword), dict):
                node[keyword] = {name: self.rewrite(member) for name, member in members.items()}
        for keyword in _NESTED:
            if keyword in node:
                node[keyword] = self.rewrite(node[keyword])
        _rewrite_string(node)
        self._rewrite_keys(node)
        _check_key_count(node)
        self._rewrite_union(node, given)
        self._rewrite_set(node, given)
        return node

    def _rewrite_keys(self, node: JsonObject) -> None:
        """Spells out the `propertyNames` of a dict."""
        keyed = node.get("patternProperties")
        for pattern in keyed if isinstance(keyed, dict) else ():
            check_length(pattern)
        if "propertyNames" not in node or node.get("properties") or keyed or node.get("required"):
            return
        names = Schema(node["propertyNames"], self._root)
        if not names.alternatives or any("string" not in types_of(it) for it in names.alternatives):
            return
        value = node.get("additionalProperties", True)
        listed = [listed_values(it) for it in names.alternatives]
        if None not in listed:
            keys = [key for values in listed for key in values or () if isinstance(key, str)]
            node["properties"] = {key: value for key in keys if names.allows(json.dumps(key))}
            node["additionalProperties"] = False
        elif len(names.alternatives) > 1 or (patterns := _key_patterns(names.alternatives[0])) is None:
            return
        elif patterns:
            node["patternProperties"], node["additionalProperties"] = {patterns[0]: value}, False
        del node["propertyNames"]

    def _rewrite_union(self, node: JsonObject, given: JsonObject) -> None:
        """Objects whose tags differ exclude each other, once the tag is required even if it has a default."""
        branches, discriminator = given.get("oneOf"), given.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not (isinstance(branches, list) and isinstance(tag, str)) or "anyOf" in node:
            return
        seen: list[Any] = []
        for branch in branches:
            values = _tag_values(Schema(branch, self._root), tag)
            if values is None or any(value in seen for value in values):
                return
            seen += values
        del node["oneOf"], node["discriminator"]
        node["anyOf"] = [self._with_tag(branch, tag) for branch in branches]

    def _with_tag(self, branch: JsonObject, tag: str) -> Any:
        if branch.keys() != {"$ref"}:
            required = branch.get("required")
            tags = dict.fromkeys([*(map(str, required) if isinstance(required, list) else ()), tag])
            return self.rewrite(branch | {"required": list(tags)})
        # A copy of the target, since llguidance cannot merge `required` into a reference that is recursive.
        key = (branch["$ref"], tag)
        if key not in self._tagged:
            name = self._tagged[key] = f"shunter-tagged-{len(self._tagged)}"
            self.added[name] = self._with_tag(Schema(self._root).resolve(branch["$ref"]), tag)
        return {"$ref": f"#/$defs/{self._tagged[key]}"}

    def _rewrite_set(self, node: JsonObject, given: JsonObject) -> None:
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        items = given.get("items", True)
        if node.get("uniqueItems") is not True or "prefixItems" in node or isinstance(items, list):
            return
        if items is True or (isinstance(items, dict) and items.keys() <= _ANNOTATIONS):
            node["items"] = _ANY_ITEM
        elif Schema(items, self._root).allows(ANY_PROBE) is not False:
            return
        del node["uniqueItems"]
        node["prefixItems"] = [{"anyOf": [node["items"], _PROBE_SCHEMA]}]
        self.has_sets = True


def _intersects(node: JsonObject) -> bool:
    """Whether more than one of the schemas that apply here can say something of items or properties."""
    members = node.get("allOf")
    count = sum(keyword in node for keyword in _APPLIED) + (not _SHAPING.isdisjoint(node))
    count += sum(map(bool, members)) - 1 if isinstance(members, list) else 0
    listed_set = "uniqueItems" in node and (
        "enum" in node or "const" in node or ("items" not in node and count)
    )
    return count > 1 or bool(listed_set) or ("patternProperties" in node and "properties" in node)


def _rewrite_string(node: JsonObject) -> None:
    if isinstance(pattern := node.get("pattern"), str):
        check_length(pattern)
        node["pattern"] = without_look_around(pattern)
    if not isinstance(name := node.get("format"), str) or name in BUILT_IN_FORMATS:
        return
    if name in FORMATS:
        rule = {"pattern": f"^({FORMATS[name]})$"}
        others = node.get("allOf", [])
        if not isinstance(others, list):
            return
        node |= {"allOf": [*others, rule]} if "pattern" in node else rule
    if name in FORMATS or name in FREE_FORMATS:
        del node["format"]


def _check_key_count(node: JsonObject) -> None:
    """A grammar cannot keep a free key from coming twice, and a parser would count the two as one."""
    least, required = node.get("minProperties"), node.get("required")
    has_free_keys = node.get("additionalProperties") is not False or node.get("patternProperties")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if has_free_keys and isinstance(least, int | float) and least > named + 1:
        raise InvalidInput("minProperties may ask for at most one key beyond those that are required")


def _key_patterns(parts: list[JsonObject]) -> list[str] | None:
    """At most one pattern that keys must match. Returns None if their rules take more than that."""
    patterns = []
    for part in parts:
        rules = {key: rule for key, rule in part.items() if key not in {*_ANNOTATIONS, "type", "$ref"}}
        least, most = rules.pop("minLength", 0), rules.pop("maxLength", "")
        if isinstance(name := rules.get("format"), str) and (name in FORMATS or name in FREE_FORMATS):
            del rules["format"]
            patterns += [f"^({FORMATS[name]})$"] if name in FORMATS else []
            least = 0 if name in FORMATS and least == 1 else least  # No format allows an empty string.
        if isinstance(rules.get("pattern"), str):
            check_length(rules["pattern"])
            patterns.append(without_look_around(rules.pop("pattern")))
        if (least, most) != (0, ""):
            patterns.append(rf"^[\s\S]{{{least},{most}}}$")
        if rules:
            return None
    return patterns if len(patterns) <= 1 else None


def _tag_values(branch: Schema, tag: str) -> list[Any] | None:
    """The values that an object's tag can have, if they are listed."""
    if not branch.alternatives or branch.types != {"object"}:
        return None
    options = branch.member_in(branch.alternatives, tag).alternatives
    listed = [listed_values(option) for option in options or ()]
    return None if not listed or None in listed else [value for values in listed for value in values or ()]
