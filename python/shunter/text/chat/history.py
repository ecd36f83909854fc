"""Puts a chat's history into a form that its template shows in full.

Templates drop or refuse much of what agents send. So each is tried once on small chats, to learn what
it shows.
"""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Literal

from shunter._core import InvalidInput
from shunter.text.chat.output_parser import END_THINK
from shunter.text.chat.template_json import Arguments
from shunter.text.messages import JsonObject
from shunter.text.tokenizer import CUT
from shunter.text.tool_calls.formats import CALL_FORMATS, CallFormat, CallId

Turn = JsonObject  # A turn is a message in the form that a template gets.
# How an assistant's calls reach a template: beside the content as it came, beside a null or an empty content
# in place of the other, or written out in the content.
CallForm = Literal["as sent", "other blank", "in content"]

_NUMBER = re.compile("0|[1-9][0-9]{0,5}")
# A probe of the template looks for these words in the prompt.
_WORDS, _RESULT = "Wordsprobe", "Resultprobe"
_CITIES = ("Firstprobe", "Secondprobe")


def _turn(role: str, content: str | None = "Go on.") -> Turn:
    return {"role": role, "content": content}


def _round(content: str | None, count: int, identifier: str = "") -> list[Turn]:
    """Builds a question, calls and their results. Mistral's templates insist on ids of nine characters."""
    calls = [
        {
            "id": identifier or f"probe000{index}",
            "type": "function",
            "function": {"name": "weather", "arguments": Arguments(city=city)},
        }
        for index, city in enumerate(_CITIES[:count])
    ]
    results = [_turn("tool", _RESULT) | {"tool_call_id": call["id"]} for call in calls]
    return [_turn("user"), _turn("assistant", content) | {"tool_calls": calls}, *results]


def _keep_end_think(text: str) -> str:
    """Hides </think>, since many templates take whatever comes before it for reasoning, and drop that."""
    return text.replace(END_THINK, END_THINK[0] + CUT + END_THINK[1:])


def _joined(turns: list[Turn]) -> Turn:
    return turns[0] if len(turns) == 1 else turns[0] | {"content": "\n\n".join(it["content"] for it in turns)}


def _pair_results(turns: list[Turn]) -> tuple[list[tuple[JsonObject, Turn]], list[Turn]]:
    """Gives each call with its result, and the turns with results in the order of their calls. Clients reuse
    ids, so a result belongs to the latest calls."""
    waiting: defaultdict[str | None, deque[tuple[int, JsonObject]]] = defaultdict(deque)
    pairs, ordered = [], []
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        run, placed = list(group), []
        for turn in run:
            if calls := turn.get("tool_calls"):
                waiting.clear()
                for place, call in enumerate(calls):
                    waiting[call.get("id")].append((place, call))
            elif are_results and (own := waiting[turn.get("tool_call_id")]):
                place, call = own.popleft()
                pairs.append((call, turn))
                placed.append((place, turn))
        ordered += [turn for _, turn in sorted(placed, key=itemgetter(0))] if len(placed) == len(run) else run
    return pairs, ordered


class History:
    """`render` makes a prompt of turns. `calls` is the model's format, which `source` may narrow down."""

    def __init__(self, render: Callable[[list[Turn]], str], calls: CallFormat | None, source: str) -> None:
        self._render = render
        self._format = calls or CALL_FORMATS["hermes"]
        self._spelling = self._format.spelling_in(source)
        self._call_form = cache(self._find_call_form)
        self._shows_roles = cache(self._try_roles)
        self._shows_results = cache(self._try_results)
        self._numbers_calls = cache(self._try_numbering)

    def fit(self, turns: list[Turn]) -> list[Turn]:
        """Rewrites `turns`, partly in place. No turn's form depends on later rounds, so prompts keep their
        prefixes."""
        pairs, ordered = _pair_results(turns)
        if self._format.call_id is None:
            turns = ordered  # The prompt shows no ids, so only its place ties a result to its call.
        else:
            self._give_ids(turns, self._format.call_id)
            for call, result in pairs:
                result["tool_call_id"] = call["id"]
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            if turn["content"] and "reasoning_content" in turn:
                turn["content"] = _keep_end_think(turn["content"])
            if calls := turn.get("tool_calls"):
                form = self._call_form(turn["content"] and _WORDS, min(len(calls), len(_CITIES)))
                turns[index] = self._in_form(turn, form)
        return self._fit_roles(turns)

    def _give_ids(self, turns: list[Turn], form: CallId) -> None:
        """An id that the model could have written stays, so that the prompt repeats its answer."""
        used: set[str] = set()
        unused = (number for number in map(str, itertools.count()) if number not in used)
        for turn in turns:
            for place, call in enumerate(turn.get("tool_calls", ())):
                name, given = call["function"]["name"], call.get("id", "")
                number = given.rpartition(form.before_count)[2]
                if number in used or not _NUMBER.fullmatch(number) or given != form.spell(name, number):
                    number = next(unused)
                used.add(number)
                call["id"] = form.spell(name, place if self._numbers_calls() else number)

    def _in_form(self, turn: Turn, form: CallForm) -> Turn:
        if form == "as sent":
            return turn
        if form == "other blank":
            return turn | {"content": "" if turn["content"] is None else None}
        calls = [
            (call["id"] if self._format.call_id else call["function"]["name"], call["function"]["arguments"])
            for call in turn["tool_calls"]
        ]
        words = turn["content"] + self._format.padding if turn["content"] else ""
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": words + _keep_end_think(self._format.spell(self._spelling, calls))}

    def _fit_roles(self, turns: list[Turn]) -> list[Turn]:
        """A message whose role the template lacks becomes a user's, at the same position. Moving a late
        system message to the top would change the whole prompt, and so miss the prefix cache."""
        rules = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
        if len(rules) > 1 and not self._shows_roles("system", "system", "user"):
            turns, rules = [_joined(rules), *turns[len(rules) :]], rules[:1]
        groups: list[list[Turn]] = []
        adopted = False  # The last turn holds words that were not the user's.
        for index, turn in enumerate(turns):
            before = () if index < len(rules) else ("system", "user", "assistant")
            adopts = turn["role"] == "system" and self._hides(*before, "system", "user")
            if turn["role"] == "tool" and not self._shows_results():
                adopts, turn = True, _turn("user", f"<tool_response>\n{turn['content']}\n</tool_response>")
            turn = _turn("user", turn["content"]) if adopts else turn
            # Some templates insist that roles alternate.
            if (adopts or adopted) and groups and groups[-1][0]["role"] == turn["role"] == "user":
                groups[-1].append(turn)
            else:
                groups.append([turn])
            adopted = adopts
        fitted = list(map(_joined, groups))
        if all(turn["role"] != "user" for turn in fitted) and self._hides("system", "assistant"):
            fitted.insert(len(rules), _turn("user", ""))
        return fitted

    def _prompt(self, turns: list[Turn]) -> str:
        try:
            return self._render(turns)
        except InvalidInput:
            return ""

    def _shows(self, turns: list[Turn], *words: str) -> bool:
        prompt = self._prompt(turns)
        return all(word in prompt for word in words)

    def _hides(self, *roles: str) -> bool:
        """Whether the template loses one of these messages, though it shows a user's."""
        return not self._shows_roles(*roles) and self._shows_roles("user")

    def _try_roles(self, *roles: str) -> bool:
        turns = [_turn(role, f"{_WORDS}{index}") for index, role in enumerate(roles)]
        return self._shows(turns, *(turn["content"] for turn in turns))

    def _try_results(self) -> bool:
        question, call, result = _round(None, 1)
        call = self._in_form(call, self._call_form(None, 1))
        return self._shows([question, call, result], _RESULT) or not self._shows_roles("user")

    def _try_numbering(self) -> bool:
        """Whether the template counts each message's calls from 0 itself, as Kimi-K2's first one does."""
        assert self._format.call_id is not None
        turns = _round(None, 1, self._format.call_id.spell("weather", 7))
        return self._shows(turns, self._format.call_id.spell("weather", 0), *_CITIES[:1])

    def _find_call_form(self, content: str | None, count: int) -> CallForm:
        """Probes with two rounds, since R1's template drops words and markers after the first."""
        question, turn, *_ = _round(content, count)
        words = [*_CITIES[:count], *filter(None, [content])]
        blank: list[CallForm] = [] if content else ["other blank"]
        forms: list[CallForm] = ["as sent", *blank, "in content"]
        for form in forms:
            shown = self._in_form(turn, form)
            prompt = self._prompt([question, shown, question, shown, question])
            sections = {prompt.count(marker) for marker in self._format.section}
            if all(prompt.count(word) >= 2 for word in words) and 1 not in sections:
                return form
        return "as sent"
