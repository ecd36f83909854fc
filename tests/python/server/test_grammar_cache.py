"""Compiled grammars are shared and bounded, and a slow one holds up no other."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from checkpoints import END_TOKEN, write_tokenizer
from grammar_walks import VOCAB_SIZE, allowed
from serving import WAIT_SECONDS
from shunter import InvalidInput, Overloaded
from shunter.generation import structured_output
from shunter.generation.grammar import matcher as matcher_module
from shunter.generation.grammar.matcher import MaskJob
from shunter.generation.grammar.trial import OutOfTime, TrialCompiler
from shunter.generation.structured_output import GrammarCompiler, GrammarKey, NotCompiled
from shunter.http.errors import ApiError
from shunter.server import grammar_bitmasks
from shunter.server.grammar_bitmasks import BitmaskWorkers
from shunter.server.preparation import grammar_loader
from shunter.server.preparation.grammar_loader import GrammarLoader
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.grammar.output import OutputConstraint
from shunter.text.grammar.recipe import grammar_recipe
from shunter.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    write_tokenizer(folder)
    return Tokenizer.find(folder)


@pytest.fixture(scope="module")
def trials():
    return TrialCompiler()


@pytest.fixture
def compiler(tokenizer, trials, monkeypatch):
    """Its `compiled` counts the trials."""

    def run(*arguments):
        made.compiled += 1
        return trials.run(*arguments)

    monkeypatch.setattr(structured_output, "TrialCompiler", lambda: SimpleNamespace(run=run))
    made = GrammarCompiler(tokenizer, VOCAB_SIZE, {END_TOKEN})
    made.compiled = 0
    return made


def key_of(schema, salt=b""):
    return GrammarKey(salt, grammar_recipe(OutputConstraint(schema=schema), OutputSpec(), None))


async def until(condition):
    async with asyncio.timeout(WAIT_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def test_a_grammar_or_its_refusal_is_compiled_once_for_each_tenant(compiler):
    for _ in range(3):
        compiler.matcher(key_of({"type": "object"}))
        with pytest.raises(InvalidInput, match="nonsense"):
            compiler.matcher(key_of({"type": "nonsense"}))
    assert compiler.compiled == 2
    with pytest.raises(NotCompiled):
        compiler.matcher(key_of({"type": "object"}, b"another"), cached_only=True)


def test_idle_grammars_are_evicted_and_those_in_use_have_a_budget(compiler, monkeypatch):
    held = compiler.matcher(key_of({"const": 0}))
    monkeypatch.setattr(structured_output, "CACHE_BYTES", 3.5 * held.grammar.most_bytes)

    def is_cached(number):
        try:
            return bool(compiler.matcher(key_of({"const": number}), cached_only=True))
        except NotCompiled:
            return False

    for number in range(1, 8):
        compiler.matcher(key_of({"const": number}))
    assert [is_cached(number) for number in (1, 2, 3, 7, 0)] == [False, False, False, True, True]
    compiler.limit_memory(held.grammar.compiled_bytes - 1)
    with pytest.raises(Overloaded, match="budget"):
        compiler.matcher(key_of({"const": 9}))


def test_idle_grammars_never_fill_a_small_budget(compiler, monkeypatch):
    monkeypatch.setattr(matcher_module, "BYTES_PER_CHARACTER", 1 << 20)
    monkeypatch.setattr(structured_output, "CACHE_BYTES", 1 << 40)
    compiler.limit_memory(3 * compiler.matcher(key_of({"const": 0})).grammar.held_bytes)
    for number in range(1, 8):
        compiler.matcher(key_of({"const": number}))
    assert compiler.compiled == 8


def test_a_choice_that_exhausts_the_shared_lexer_fails_no_other(compiler, tokenizer, monkeypatch):
    monkeypatch.setattr(matcher_module, "LEXER_STATES", (64, 128, 512))
    key = key_of({"type": "string", "maxLength": 5000})
    quote, letter = tokenizer.encode('"a', limit=9)
    greedy, modest = compiler.matcher(key), compiler.matcher(key)
    expected = modest.bitmasks([quote])
    greedy.bitmasks([quote])
    assert {greedy.bitmasks([letter]) for _ in range(200)} == {expected}, "the lexer grows as needed"
    assert greedy.grammar.held_bytes > greedy.grammar.compiled_bytes
    with pytest.raises(InvalidInput, match="too many states"):
        list(map(greedy.bitmasks, [[letter]] * 1000))
    assert modest.bitmasks([letter]) == compiler.matcher(key).bitmasks([quote]) == expected


def test_masks_in_a_batch_equal_those_computed_alone(compiler, tokenizer):
    first = compiler.matcher(key_of({"type": "object"}))
    tokens = [*tokenizer.encode('{"a": [1, "b"]}', limit=99), END_TOKEN]
    work = [
        (tokens[:end], tokens[end : end + end % 4] + [END_TOKEN - 1] * (end % 2))
        for end in range(1, len(tokens))
    ]
    together = first.grammar.bitmasks([MaskJob(first.copy(), *job) for job in work])
    assert together == [first.copy().bitmasks(*job) for job in work]
    assert allowed(together[-1]) == [END_TOKEN]


def test_equal_requests_share_one_compilation(compiler):
    async def main():
        loader = GrammarLoader(compiler, 1)
        leaving, *staying = (asyncio.create_task(loader.load(key_of({"type": "array"}))) for _ in range(50))
        await asyncio.sleep(0)
        leaving.cancel()
        return await asyncio.gather(*staying)

    assert (len(set(asyncio.run(main()))), compiler.compiled) == (1, 1)


def test_a_short_schema_that_is_slow_is_not_refused_at_its_first_try(compiler):
    key = key_of({"allOf": [{"pattern": f"a{number}"} for number in range(250)]})
    with pytest.raises(OutOfTime):
        compiler.load(key, grammar_loader.QUICK_CPU_SECONDS)
    with pytest.raises(NotCompiled):
        compiler.matcher(key, cached_only=True)


def test_slow_schemas_queue_apart_within_a_limit_and_go_with_their_clients(monkeypatch):
    monkeypatch.setattr(grammar_loader, "MAX_SLOW_WAITING", 4)
    release, started = threading.Event(), []

    def load(key, cpu_seconds=None):
        if key.salt == b"slow" and cpu_seconds:
            raise OutOfTime("")
        if key.salt == b"slow":
            started.append(key)
            assert release.wait(WAIT_SECONDS)
        return key

    async def main():
        loader = GrammarLoader(SimpleNamespace(load=load), 1)
        slow = []
        for number in range(9):
            slow.append(asyncio.create_task(loader.load(GrammarKey(b"slow", bytes(number)))))
            await until(lambda: len(started) >= min(len(slow), 2))
        await until(lambda: sum(task.done() for task in slow) == 3)
        assert await loader.load(GrammarKey(b"quick", b"")) == (b"quick", b"")
        for task in slow:
            task.cancel()
        outcomes = await asyncio.gather(*slow, return_exceptions=True)
        release.set()
        await loader.load(GrammarKey(b"slow", b"last"))
        return [outcome.status for outcome in outcomes if isinstance(outcome, ApiError)]

    assert asyncio.run(main()) == [429] * 3
    assert len(started) == 3


class Guided:
    """Stands for a choice and its matcher."""

    def __init__(self, grammar):
        self.grammar = grammar

    def mask_job(self, drafts):
        return MaskJob(self, (), drafts)


class GatedGrammar:
    def __init__(self, gate=None, mask_seconds=0.0):
        self.gate, self.mask_seconds, self.turns = gate, mask_seconds, []

    def bitmasks(self, jobs):
        self.turns.append(len(jobs))
        assert self.gate is None or self.gate.wait(WAIT_SECONDS)
        return [b"mask"] * len(jobs)


def test_slow_grammars_delay_no_other_grammars_masks():
    async def main():
        gate, guided = threading.Event(), {}
        workers = BitmaskWorkers(SimpleNamespace(guide=guided.__setitem__), guided.__setitem__)
        known_to_be_slow = [GatedGrammar(gate, mask_seconds=1) for _ in range(40)]
        popular, quick = GatedGrammar(gate), GatedGrammar()
        choices = dict(enumerate(map(Guided, [*known_to_be_slow, *[popular] * 200, *[quick] * 1600])))
        for request in choices:
            workers.submit(request, choices[request], ())
        await until(lambda: len(guided) == 1600)
        assert guided == dict.fromkeys(range(240, 1840), b"mask")
        del choices[39]  # Its client has left.
        gate.set()
        await until(lambda: len(guided) == 1839)
        workers.close()
        assert 39 not in guided
        assert grammar_bitmasks.MASKS_PER_TURN in popular.turns

    asyncio.run(main())
