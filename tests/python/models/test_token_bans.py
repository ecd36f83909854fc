"""`min_tokens`, `bad_words` and `allowed_token_ids` give the tokens that masks computed here would."""

import random
from functools import cache

import pytest

from checkpoints import VOCAB_SIZE
from drafting import write_speculator
from shunter import InvalidInput, _core
from shunter.bench import driver

NEW_TOKENS = 24
MIN_TOKENS = 17
EVERY_TOKEN = frozenset(range(VOCAB_SIZE))
ODD_TOKENS = frozenset(range(1, VOCAB_SIZE, 2))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_speculator(tmp_path_factory.mktemp("speculator"), "deepseek_v3")


@pytest.fixture(scope="module")
def plain(model):
    return model.engine(0)


def mask_of(tokens):
    return sum(1 << token for token in tokens).to_bytes(-(-VOCAB_SIZE // 32) * 4, "little")


def request(prompt, settings, **fields):
    sampling = _core.SamplingParams()
    for name, value in settings.items():
        setattr(sampling, name, value)
    return _core.Request(prompt, sampling, **fields)


def cases():
    """Few allowed tokens make the words and the stop tokens likely."""
    source = random.Random(0)
    for index, length in enumerate([50, 54, 47, 1]):
        allowed = source.sample(sorted(ODD_TOKENS), 7) + source.sample(sorted(EVERY_TOKEN - ODD_TOKENS), 2)
        words = [
            [*source.choices(allowed, k=source.randint(1, 2)), source.choice(allowed[3:])] for _ in range(40)
        ]
        settings = {
            "max_tokens": NEW_TOKENS,
            "min_tokens": MIN_TOKENS,
            "temperature": index % 2 * 1.5,
            "seed": index,
            "allowed_token_ids": allowed,
            "bad_words": [*words, allowed[-1:]],
            "stop_token_ids": allowed[:1],
            "logit_bias": {allowed[0]: 100.0 if index < 2 else 1.0},
        }
        yield source.choices(allowed, k=length), settings


def permitted(settings, output):
    tokens = set(settings["allowed_token_ids"])
    tokens -= {last for *start, last in settings["bad_words"] if not start or output[-len(start) :] == start}
    return tokens - set(settings["stop_token_ids"] if len(output) < settings["min_tokens"] else ())


@pytest.fixture(scope="module")
def expected(plain):
    """Makes each token by a request of its own, which has a mask and no ban."""

    def one_by_one(prompt, settings, grammar):
        output = []
        free = {name: settings[name] for name in ("temperature", "seed", "logit_bias")} | {"max_tokens": 1}
        while len(output) < NEW_TOKENS and output[-1:] != settings["stop_token_ids"]:
            mask = mask_of(permitted(settings, output) & grammar)
            output.append(driver.complete(plain, [request(prompt + output, free, mask=mask)])[0][0].token)
        return output

    return cache(lambda grammar=EVERY_TOKEN: [one_by_one(*case, grammar) for case in cases()])


def answers(engine, grammar=None):
    mask = b"" if grammar is None else mask_of(grammar)
    outputs = {number: [] for number in engine.submit([request(*case, mask=mask) for case in cases()])}
    unfinished = len(outputs)
    while unfinished:
        for output in driver.next_outputs(engine):
            outputs[output.request].append(output.token)
            unfinished -= output.finish is not None
            if output.next_drafts is not None:
                engine.guide(output.request, mask * (1 + len(output.next_drafts)))
    return list(outputs.values())


def test_an_end_comes_as_soon_as_min_tokens_allows(plain, expected):
    assert answers(plain) == expected()
    assert [len(output) for output in expected()[:2]] == [MIN_TOKENS + 1] * 2


def test_no_draft_mask_or_layout_changes_a_token(model, expected):
    drafting = model.engine(3)
    assert answers(drafting) == expected()
    assert drafting.stats().accepted_by_position[1] > 0
    assert answers(drafting, ODD_TOKENS) == expected(ODD_TOKENS) != expected()
    assert answers(model.engine(2, tensor_parallel_size=2, data_parallel_size=2)) == expected()


def test_no_preemption_changes_a_token(model, expected):
    page_bytes = (64 << 20) // model.engine(3).stats().pages_total
    cramped = model.engine(3, kv_cache_memory_bytes=4 * page_bytes, max_model_len=128)
    assert answers(cramped) == expected()
    assert cramped.stats().preemptions > 0


@pytest.mark.parametrize("made", [1, 9, MIN_TOKENS])
def test_a_resumed_request_goes_on_alike(plain, expected, made):
    requests = [request(*case) for case in cases()]
    for one, output in zip(requests, expected(), strict=True):
        one.output_tokens = output[:made]
    rests = [[output.token for output in outputs] for outputs in driver.complete(plain, requests)]
    assert rests == [output[made:] for output in expected()]


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 3])
def test_bans_hold_on_the_gpu(model, drafts):
    outputs = answers(model.engine(drafts, device="cuda"))
    for (_, settings), output in zip(cases(), outputs, strict=True):
        assert all(token in permitted(settings, output[:place]) for place, token in enumerate(output))
    assert [len(output) for output in outputs[:2]] == [MIN_TOKENS + 1] * 2


def test_a_request_with_no_token_left_fails_alone_and_spoils_no_cache(model):
    engine = model.engine(2)
    prompt = [5] * 70
    engine.submit([request(prompt, {"allowed_token_ids": [7], "bad_words": [[7, 7, 7]], "max_tokens": 9})])
    outputs = []
    while not (outputs and outputs[-1].finish):
        outputs += engine.poll(1)
    assert [output.token for output in outputs[:-1]] == [7, 7]
    assert (outputs[-1].finish, "no token is left" in outputs[-1].error) == ("error", True)
    assert driver.complete(engine, [request(prompt, {"max_tokens": 1})])[0][0].cached_tokens > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min_tokens": -1}, "min_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids"),
        ({"allowed_token_ids": [1] * 1025}, "allowed_token_ids"),
        ({"bad_words": [[]]}, "bad_words"),
        ({"bad_words": [[1, -1]]}, "bad_words"),
        ({"bad_words": [[1, 2, 3]] * 700}, "bad_words"),
        ({"ignored_eos_ids": [VOCAB_SIZE]}, "ignored_eos_ids"),
    ],
)
def test_the_engine_refuses_bad_bans(plain, settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        plain.submit([request([1], settings)])


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_thinking_budget_puts_in_one_end_token_where_reasoning_is_open(model, plain, drafts):
    def tokens(engine, prompt, count, made=(), **settings):
        one = request(prompt, {"max_tokens": count, "temperature": 0} | settings)
        one.output_tokens = list(made)
        return [output.token for output in driver.complete(engine, [one])[0]]

    prompt, engine = [5] * 30, model.engine(drafts)
    free = tokens(plain, prompt, NEW_TOKENS)
    end = min(EVERY_TOKEN - set(free))
    for budget, start, place in [(0, None, 0), (6, None, 6), (6, free[0], 7)]:
        head = [*free[:place], end]
        expected = head + tokens(plain, prompt + head, NEW_TOKENS - len(head))
        thinking = _core.ThinkingBudget(budget, end, start)
        assert tokens(engine, prompt, NEW_TOKENS, thinking_budget=thinking) == expected
        assert tokens(engine, prompt, NEW_TOKENS, expected[:3], thinking_budget=thinking) == expected[3:]
    for idle in (_core.ThinkingBudget(6, free[2]), _core.ThinkingBudget(6, end, end)):
        assert tokens(engine, prompt, NEW_TOKENS, thinking_budget=idle) == free
