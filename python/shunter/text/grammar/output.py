"""The grammar of a whole constrained output. An OutputParser can parse all that it allows."""

from dataclasses import dataclass, field

from shunter.text.chat.output_parser import END_THINK, THINK, OutputSpec
from shunter.text.grammar.calls import CallGrammar
from shunter.text.grammar.lark import Lark, SpecialTokens
from shunter.text.grammar.text import text_content
from shunter.text.messages import JsonObject
from shunter.text.structured_outputs import StructuredOutputsParams
from shunter.text.tool_calls.formats import CALL_FORMATS
from shunter.text.tool_calls.tools import Tools

NEWLINES = r"/\n{1,2}/?"


@dataclass(frozen=True, kw_only=True)
class OutputConstraint:
    """After any reasoning, the answer is content that fits `schema` or `text`, or else calls to `tools`."""

    schema: JsonObject | None = None
    text: StructuredOutputsParams | None = None  # A choice, a regex or a grammar.
    tools: Tools = field(default_factory=dict)
    free_text: bool = False  # Any text may come instead, and only strict tools are held to their schemas.


def output_grammar(
    constraint: OutputConstraint, spec: OutputSpec, call_format: str | None, special_tokens: SpecialTokens
) -> str:
    lark = Lark(special_tokens)
    bodies = [] if constraint.schema is None else [lark.json(constraint.schema)]
    if constraint.text is not None:
        bodies.append(text_content(lark, constraint.text, may_reason=spec.may_reason))
    if constraint.tools and call_format:
        calls = CallGrammar(
            lark, CALL_FORMATS[call_format], constraint.tools, strict_only=constraint.free_text
        )
        if constraint.free_text:
            return lark.source(_free_output(lark, calls, spec), any_tokens=True)
        bodies.append(calls.all_calls(several=not spec.one_call))
    reasoning = ""
    if spec.may_reason:
        reasoning = f"{lark.through(END_THINK)} {NEWLINES}"
        if not spec.reasoning_begun:
            reasoning = f"({lark.marker(THINK)} {reasoning})?"
    return lark.source(f"{reasoning} {lark.one_of(*bodies)}")


def _free_output(lark: Lark, calls: CallGrammar, spec: OutputSpec) -> str:
    """The answer may end anywhere but in a call, even in its reasoning."""
    openings = calls.openings(several=not spec.one_call)
    text = lark.free_text(openings)
    called = " | ".join(f"{lark.ending_with(marker)} {rest}" for marker, rest in openings.items())
    content = lark.rule(f"({text.start} ({called}))* {text.whole}")
    if not spec.may_reason:
        return content
    thought = lark.free_text([END_THINK])
    reasoning = lark.rule(f"{thought.whole} | {thought.start} {lark.ending_with(END_THINK)} {content}")
    return reasoning if spec.reasoning_begun else f"{lark.after_newlines(THINK)} {reasoning} | {content}"
