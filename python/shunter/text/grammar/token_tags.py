"""The grammar of arguments between tags that are tokens. A value ends at the first such tag."""

from shunter.text.grammar.lark import ANY_BYTES, Lark
from shunter.text.grammar.tags import ArgumentGrammar
from shunter.text.json_schema.schema import Schema
from shunter.text.json_schema.string_rules import ANY
from shunter.text.tool_calls.formats import NOT_STRINGS, TokenTags


class TokenTagGrammar(ArgumentGrammar):
    def __init__(self, lark: Lark, tags: TokenTags) -> None:
        self._tags = tags
        super().__init__(lark, states_types=tags.states_types)

    def any_arguments(self) -> str:
        values = [self._free_string]
        if self._tags.states_types:
            values.append(self._json(self._lark.json({"type": list(NOT_STRINGS)})))
        return self._any_keys(self._lark.one_of(*values))

    def _key(self, key: str | None) -> str:
        name = self._lark.terminal(r'/[^<>"\n]+/') if key is None else self._lark.text(key)
        return f"{self._spelled(self._tags.before_key)} {name} {self._spelled(self._tags.after_key)}"

    def _can_write(self, key: str) -> bool:
        return '"' not in key and super()._can_write(key)

    def _any_string(self) -> str:
        return self._string(ANY, Schema({"type": "string"}))

    def _string(self, allowed: str, schema: Schema) -> str:
        lark, tags = self._lark, self._tags
        excluded = [f"{ANY} {lark.text(tag)} {ANY_BYTES}" for tag in (tags.opening, tags.after_value)]
        excluded += [] if tags.states_types else self._starts_of_json(schema)
        # The lexer is greedy, so the text's own terminal must take whatever comes before the tag's token.
        lead, rest = lark.split_at_token(tags.after_value + tags.delimiter, tags.tokens)
        ending = lark.text(lead) if lead else ""
        text = lark.terminal(f"(({allowed}) & ~({' | '.join(excluded)})) {ending}")
        return lark.rule(f"{self._spelled(tags.before_value[0])} {text} {self._spelled(rest)}")

    def _json(self, value: str) -> str:
        tags = self._tags
        before, after = tags.before_value[-1], tags.after_value + tags.delimiter
        return f"{self._spelled(before)} {value} {self._spelled(after)}"

    def _spelled(self, text: str) -> str:
        return self._lark.spelled(text, self._tags.tokens)
