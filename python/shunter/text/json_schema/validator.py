"""jsonschema, made safe to run on a client's schema."""

from collections.abc import Callable, Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from shunter._core import InvalidInput
from shunter.text.json_schema.string_rules import FORMATS, format_terminal, matches, pattern_terminal
from shunter.text.messages import JsonObject

PATTERN_STEPS = 50  # Compiling a pattern counts as this many steps.
COMPARISONS_PER_STEP = 16
# With these keywords, jsonschema could match a client's pattern with `re`, which can take hours.
UNCHECKED = ("patternProperties", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matches(pattern_terminal(pattern), value):
        yield ValidationError("the pattern does not match")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and name in FORMATS and not matches(format_terminal(name), value):
        yield ValidationError("the format does not match")


def _refuse_unchecked(node: JsonObject) -> None:
    for keyword in UNCHECKED:
        if keyword in node:
            raise InvalidInput(f"{keyword} is not supported")


def _steps(keyword: str, rule: Any, value: Any) -> int:
    if keyword in ("pattern", "format"):
        return PATTERN_STEPS
    if keyword == "uniqueItems" and isinstance(value, list):
        kinds = set(map(type, value))
        sortable = kinds <= {str} or kinds <= {int, float}  # jsonschema compares other items in pairs.
        return 1 + len(value) ** (1 if sortable else 2) // COMPARISONS_PER_STEP
    return 1 + (len(rule) // COMPARISONS_PER_STEP if isinstance(rule, list) else 0)


def require_checkable(schema: Any, spend: Callable[[int], None]) -> None:
    """Raises if `validator` would give up on some part of `schema`, whatever the value."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise InvalidInput("a schema must be an object or a boolean")
    spend(1)
    _refuse_unchecked(schema)
    if "pattern" in schema:
        matches(pattern_terminal(schema["pattern"]), "")
    named = schema.get("type", [])
    for name in named if isinstance(named, list) else [named]:
        Draft202012Validator.TYPE_CHECKER.is_type(None, name)
    for member in DRAFT202012.subresources_of(schema):
        require_checkable(member, spend)


def validator(schema: JsonObject, spend: Callable[[int], None]) -> Any:
    """`spend` is told of each keyword's work, and may raise. `schema` must have no `$schema`, which would
    bring jsonschema's own checks back."""

    def counted(keyword: str, check: Callable[..., Any]) -> Callable[..., Any]:
        def run(validator: Any, rule: Any, value: Any, node: JsonObject) -> Any:
            _refuse_unchecked(node)
            spend(_steps(keyword, rule, value))
            return check(validator, rule, value, node)

        return run

    checks = Draft202012Validator.VALIDATORS | {"pattern": _pattern, "format": _format}
    limited = validators.extend(Draft202012Validator, {name: counted(name, checks[name]) for name in checks})
    return limited(schema, registry=Registry())  # Without a registry, it would fetch a `$ref` that is a URL.
