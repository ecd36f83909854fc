"""The CPU time that a front process spends on an agent's turn before the engine has it, and on its masks."""

import asyncio
import inspect
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

from shunter._core import InvalidInput
from shunter.api.chat.request import ChatRequest
from shunter.api.neutral.adapter import GenerationRoute
from shunter.generation.grammar.matcher import GrammarMatcher, MaskJob
from shunter.generation.model import Model
from shunter.http.shared import SharedNumbers
from shunter.server.grammar_bitmasks import MASKS_PER_TURN
from shunter.server.preparation.preparer import Preparer

TOOLS = 20
RESULT_CHARACTERS = 1500
REPEATS = 15
ROUTE = GenerationRoute("/v1/chat/completions", ChatRequest.parse)


def _tools(*, strict: bool) -> list[dict[str, Any]]:
    properties = {
        "path": {"type": "string", "description": "The file to work on, from the repository's root."},
        "mode": {"enum": ["read", "write", "append"], "description": "What to do with the file."},
        "lines": {"type": "array", "items": {"type": "integer"}, "description": "The lines, from 1."},
        "force": {"type": "boolean", "description": "Whether to go on after a warning."},
    }
    parameters = {
        "type": "object",
        "properties": properties,
        "required": ["path"],
        "additionalProperties": False,
    }
    about = {"description": "Works on one file, and reports what it found. " * 4, "strict": strict}
    return [
        {"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters, **about}}
        for number in range(TOOLS)
    ]


def _turns(*, strict: bool) -> Iterator[bytes]:
    """Each turn's body adds a call and its result, which is a piece of Python's own source."""
    code = inspect.getsource(inspect)
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Find the bug."}]
    for number, start in enumerate(range(0, len(code), RESULT_CHARACTERS)):
        function = {"name": "tool_0", "arguments": json.dumps({"path": "inspect.py", "lines": [number]})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        result = code[start : start + RESULT_CHARACTERS]
        messages.append({"role": "assistant", "content": "I will read on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        yield json.dumps({"messages": messages, "tools": _tools(strict=strict), "max_tokens": 1}).encode()


async def _time_turns(
    model: Model, tokens: int, *, strict: bool
) -> tuple[float, float, GrammarMatcher | None]:
    """Returns the seconds of a tenant's first turn and of its next, and the turn's grammar."""
    preparer = Preparer(model, "", SharedNumbers.create())
    bodies = _turns(strict=strict)
    for body in bodies:
        (choice,) = (await preparer.prepare(ROUTE, body, ""))[0].choices
        if len(choice.prompt) >= tokens:
            break
    if (following := next(bodies, None)) is None:
        raise InvalidInput(f"--tokens is {tokens}, but this benchmark's history ends at {len(choice.prompt)}")
    firsts: list[float] = []
    nexts: list[float] = []
    for tenant in range(REPEATS):
        for data, seconds in ((body, firsts), (following, nexts)):
            began = time.process_time()
            await preparer.prepare(ROUTE, data, f"{strict}-{tenant}")
            seconds.append(time.process_time() - began)
    return (
        statistics.median(firsts),
        statistics.median(nexts),
        choice.mask_job(()).matcher if strict else None,
    )


def _time_masks(model: Model, start: GrammarMatcher) -> float:
    """Returns the seconds for each mask, over some words and a call that a batch of choices writes."""
    arguments = '{"path": "src/main.py", "mode": "read", "lines": [1, 20]}'
    text = "I will read the file, since the bug must be there."
    if model.chat.call_format == "hermes":
        text += f'\n<tool_call>\n{{"name": "tool_3", "arguments": {arguments}}}\n</tool_call>'
    tokens = model.encode(text, add_special_tokens=False)
    matchers = [start.copy() for _ in range(MASKS_PER_TURN)]
    began = time.process_time()
    for token in tokens:
        for masks in start.grammar.bitmasks([MaskJob(matcher, [token], ()) for matcher in matchers]):
            if isinstance(masks, Exception):
                raise masks
    return (time.process_time() - began) / len(tokens) / len(matchers)


def time_preparation(model: Model, tokens: int) -> dict[str, float]:
    """Gives microseconds of this process's CPU time."""
    first, following, _ = asyncio.run(_time_turns(model, tokens, strict=False))
    strict_first, strict_following, matcher = asyncio.run(_time_turns(model, tokens, strict=True))
    assert matcher is not None
    seconds = {
        "first turn": first,
        "next turn": following,
        "first turn, strict tools": strict_first,
        "next turn, strict tools": strict_following,
        "one mask": _time_masks(model, matcher),
    }
    return {name: value * 1e6 for name, value in seconds.items()}
