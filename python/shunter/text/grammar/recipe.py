"""All that decides an output's grammar, as bytes: the key of a cache, and the input of another process."""

import msgspec

from shunter._core import InvalidInput
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.grammar.lark import SpecialTokens
from shunter.text.grammar.output import OutputConstraint, output_grammar
from shunter.text.json_schema.schema import Schema
from shunter.text.messages import JsonObject
from shunter.text.structured_outputs import StructuredOutputsParams
from shunter.text.tool_calls.tools import Tool

MAX_RECIPE_BYTES = 4 << 20


class _Recipe(msgspec.Struct, array_like=True):
    schema: JsonObject | None
    text: StructuredOutputsParams | None
    tools: list[tuple[str, JsonObject, bool]]  # Each is a name, the parameters and whether it is strict.
    free_text: bool
    may_reason: bool
    reasoning_begun: bool
    one_call: bool
    call_format: str | None


def grammar_recipe(constraint: OutputConstraint, spec: OutputSpec, call_format: str | None) -> bytes:
    free = constraint.free_text
    tools = [
        (name, {} if free and not tool.strict else tool.parameters.node, tool.strict)
        for name, tool in constraint.tools.items()
    ]
    flags = (free, spec.may_reason, spec.reasoning_begun, spec.one_call)
    try:
        recipe = msgspec.json.encode(_Recipe(constraint.schema, constraint.text, tools, *flags, call_format))
    except RecursionError as error:
        raise InvalidInput("the schema is nested too deeply") from error
    except (TypeError, UnicodeError) as error:
        raise InvalidInput(f"the schema is not JSON: {error}") from error
    if len(recipe) > MAX_RECIPE_BYTES:
        raise InvalidInput(f"the schemas come to {len(recipe)} bytes, but the limit is {MAX_RECIPE_BYTES}")
    return recipe


def grammar_from_recipe(recipe: bytes, special_tokens: SpecialTokens) -> str:
    try:
        given = msgspec.json.decode(recipe, type=_Recipe)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"the schema is malformed: {error}") from error
    except RecursionError as error:
        raise InvalidInput("the schema is nested too deeply") from error
    tools = {name: Tool(Schema(parameters), strict) for name, parameters, strict in given.tools}
    return output_grammar(
        OutputConstraint(schema=given.schema, text=given.text, tools=tools, free_text=given.free_text),
        OutputSpec(
            may_reason=given.may_reason, reasoning_begun=given.reasoning_begun, one_call=given.one_call
        ),
        given.call_format,
        special_tokens,
    )
