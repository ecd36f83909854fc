"""Tools as TypeScript declarations, the form in which Kimi-K2.5 was trained to read them.

Its template prints `tools_ts_str`, and falls back to JSON without it. Moonshot's own tokenizer does the same
for a schema that the form cannot express.
"""

from collections.abc import Sequence
from typing import Any

from shunter.text.chat.template_json import to_json
from shunter.text.messages import JsonObject

MAX_DEPTH = 32  # Each level of types indents and copies all the text inside it.
_INDENT = "  "
_ROOT = "parameters"  # This names the interface of a schema that refers to itself.
_BARE = {"integer": "number", "object": "{}", "array": "Array<any>"}
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def typescript_tools(tools: Sequence[JsonObject]) -> str | None:
    try:
        declarations = [_Declaration(tool["function"]).text() for tool in tools]
    except (LookupError, TypeError, AttributeError, RecursionError):
        return None
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(declarations) + "\n}\n"


def _comment(text: str | None, indent: str = "") -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _bare(kind: str) -> str:
    if not kind.isidentifier():  # Between an array's brackets, it could complete a special token.
        raise LookupError(kind)
    return _BARE.get(kind, kind)


def _notes(schema: Any, indent: str) -> str:
    """The comment lines above a type: its description, and then its bounds."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _BOUNDS.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + _comment(bounds, indent)


class _Declaration:
    """Its methods raise LookupError, TypeError or RecursionError for a schema that has no such form."""

    def __init__(self, function: JsonObject) -> None:
        self._function = function
        self._parameters = function.get("parameters") or {}
        self._definitions = self._parameters.get("$defs") or {}
        self._is_recursive = False
        self._depth = 0

    def text(self) -> str:
        argument, interfaces = self._object(self._parameters, ""), ""
        for name, schema in self._definitions.items():
            interfaces += f"{_comment(schema.get('description'))}interface {name} {self._type(schema, '')}\n"
        if self._is_recursive:
            fields = {key: it for key, it in self._parameters.items() if key != "additionalProperties"}
            interfaces = f"interface {_ROOT} {self._object(fields, '', as_given=True)}\n{interfaces}"
            argument = _ROOT
        name, description = self._function["name"], self._function.get("description")
        return f"{interfaces}{_comment(description)}type {name} = (_: {argument}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if self._depth == MAX_DEPTH:
            raise RecursionError
        self._depth += 1
        text = self._spell(schema, indent)
        self._depth -= 1
        return text

    def _spell(self, schema: Any, indent: str) -> str:
        match schema:
            case {"$ref": "#"}:
                self._is_recursive = True
                return _ROOT
            case {"$ref": reference}:
                if (name := str(reference.removeprefix("#/$defs/"))) not in self._definitions:
                    raise LookupError(reference)
                return name
            case {"anyOf": options}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": values}:
                return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                items, inner = schema.get("items") or True, indent + _INDENT
                if notes := _notes(items, inner):
                    return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
                return f"Array<{self._type(items, indent)}>"
            case {"type": kinds}:
                return " | ".join(map(_bare, [kinds] if type(kinds) is str else kinds))
            case False:
                return "null"
        if schema not in (True, {}):
            raise LookupError("type")
        return "any"

    def _object(self, schema: JsonObject, indent: str, *, as_given: bool = False) -> str:
        """Required fields come first, and then by name, unless they stay `as_given`."""
        inner, fields = indent + _INDENT, []
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        for name in properties if as_given else sorted(properties, key=lambda it: (it not in required, it)):
            field = properties[name]
            notes = _notes(field, inner)
            if not isinstance(field, bool) and (default := field.get("default")) is not None:
                notes += f"{inner}// Default: {default if isinstance(default, bool) else to_json(default)}\n"
            fields.append(
                f"{notes}{inner}{name}{'' if name in required else '?'}: {self._type(field, inner)}"
            )
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
