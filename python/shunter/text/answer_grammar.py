"""The grammar of an answer that is held to a schema. An AnswerReader reads all that it allows."""

from dataclasses import dataclass, field

from shunter.text.answer_reader import END_THINK, THINK, AnswerShape
from shunter.text.lark import Lark
from shunter.text.messages import JsonObject
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.formats import CALL_FORMATS
from shunter.text.tool_calls.grammar import CallGrammar
from shunter.text.tools import Tools

NEWLINES = r"/\n{1,2}/?"

# Where one text must follow, llguidance allows only the tokenizer's cut of it. This allows the model's own.
ANY_TOKENS = '%llguidance {"no_forcing": true}\n'


@dataclass(frozen=True, kw_only=True)
class Demand:
    """After any reasoning, the answer is content that fits `schema`, or else calls to `tools`."""

    schema: JsonObject | None = None
    tools: Tools = field(default_factory=dict)
    free_text: bool = False  # Any text may come instead, and only strict tools are held to their schemas.


def answer_grammar(demand: Demand, shape: AnswerShape, call_format: str | None, tokenizer: Tokenizer) -> str:
    lark = Lark(tokenizer)
    bodies = [] if demand.schema is None else [lark.json(demand.schema)]
    if demand.tools and call_format:
        calls = CallGrammar(lark, CALL_FORMATS[call_format], demand.tools, strict_only=demand.free_text)
        if demand.free_text:
            return ANY_TOKENS + lark.source(_free_answer(lark, calls, shape))
        bodies.append(calls.all_calls(several=not shape.one_call))
    reasoning = ""
    if shape.may_reason:
        reasoning = f"{lark.through(END_THINK)} {NEWLINES}"
        if not shape.reasoning_begun:
            reasoning = f"({lark.marker(THINK)} {reasoning})?"
    return lark.source(f"{reasoning} {lark.one_of(*bodies)}")


def _free_answer(lark: Lark, calls: CallGrammar, shape: AnswerShape) -> str:
    """The answer may end anywhere but in a call, even in its reasoning."""
    openings = calls.openings(several=not shape.one_call)
    text = lark.free_text(openings)
    called = " | ".join(f"{lark.ending_with(marker)} {rest}" for marker, rest in openings.items())
    content = lark.rule(f"({text.start} ({called}))* {text.whole}")
    if not shape.may_reason:
        return content
    thought = lark.free_text([END_THINK])
    reasoning = lark.rule(f"{thought.whole} | {thought.start} {lark.ending_with(END_THINK)} {content}")
    return reasoning if shape.reasoning_begun else f"{lark.after_newlines(THINK)} {reasoning} | {content}"
