"""Jinja's sandbox, with the same rules and quicker look-ups. An agent's turn makes about a thousand."""

from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
_safe: set[tuple[type, str]] = set()  # Jinja asks only about attributes that exist, so this stays small.


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds `message.role` only after an AttributeError, which takes most of the time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer depends only on the object's type and the attribute's name."""
        key = (type(obj), attr)
        if key not in _safe and super().is_safe_attribute(obj, attr, value):
            _safe.add(key)
        return key in _safe
