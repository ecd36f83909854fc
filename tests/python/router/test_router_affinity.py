"""Routing by the replicas' cache reports, against scripted replicas."""

import asyncio
import os
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from fake_replicas import FakeCache, in_cluster, prefixes_of, until
from shunter.http.protocol import BLOCK_TOKENS, Prepared
from shunter.http.shared import SharedNumbers
from shunter.router.body_hints import MOST_BYTES, BodyHints
from shunter.router.replicas.cache_mirror import CacheMirror

PROMPT = list(range(1601))  # Its 1,600 cached tokens are worth 10 sequences.
REPORTING = {"reports_cache": True, "max_num_seqs": 64}
PROMPTS = st.lists(st.integers(1, 2), max_size=6)


def spelled(pages):
    return [token for token in pages for _ in range(BLOCK_TOKENS)] + [0]


async def server_of(router, fakes, prompt=PROMPT, **fields):
    """The one of `fakes` that did the work."""
    before = [fake.served for fake in fakes]
    assert (await router.ask(prompt, **fields))[0] == 200
    [chosen] = [fake for fake, count in zip(fakes, before, strict=True) if fake.served > count]
    return chosen


async def knows(router, role, pages):
    await router.reaches(f'router_cached_pages{{role="{role}"}}', pages)


@given(st.booleans(), st.lists(PROMPTS, max_size=8), PROMPTS, st.randoms())
def test_a_mirror_finds_the_longest_prefix_whatever_the_order_of_the_reports(snapshots, held, asked, random):
    cache, mirror, late = FakeCache(snapshots), CacheMirror(), []
    for pages in held:
        cache.hold(spelled(pages))
        late.append(cache.changes())
        if random.random() < 0.5:
            mirror.apply(late.pop(random.randrange(len(late))))
    random.shuffle(late)
    for changes in late:
        mirror.apply(changes)
    paged = sum(any(pages[:end] == asked[:end] for pages in held) for end in range(1, len(asked) + 1))
    whole = max((len(pages) for pages in held if asked[: len(pages)] == pages), default=0)
    prompt = spelled(asked)
    found = mirror.held(Prepared(0, len(prompt), prefixes_of(prompt)))
    assert found == (paged * BLOCK_TOKENS, (whole if snapshots else paged) * BLOCK_TOKENS)


@in_cluster
async def test_a_request_goes_to_the_decoder_with_its_prefix_unless_that_is_far_busier(cluster):
    cold, warm = decoders = [await cluster.decoder(**REPORTING) for _ in range(2)]
    warm.cache.hold(PROMPT)
    router = await cluster.router(await cluster.prefiller(), *decoders)
    await knows(router, "decode", 25)
    assert await server_of(router, decoders) is warm
    assert (len(cold.requests), await router.metric("router_moves_total")) == (1, 1)
    await until(lambda: cold.cancelled == 1)
    assert await router.metric('router_retries_total{role="decode"}') == 0

    warm.foreign_load = 9
    await warm.polled()
    assert await server_of(router, decoders, [*PROMPT, 7]) is warm
    assert len(cold.requests) == 1  # The body's beginning has led straight there.
    warm.foreign_load = 12
    await warm.polled()
    assert await server_of(router, decoders) is cold


@in_cluster
async def test_a_full_decoder_gets_no_request_for_its_cache(cluster):
    decoders = [await cluster.decoder(**REPORTING | {"max_num_seqs": 2}) for _ in range(2)]
    decoders[1].cache.hold(PROMPT)
    decoders[1].foreign_load = 2
    router = await cluster.router(await cluster.prefiller(), *decoders)
    await knows(router, "decode", 25)
    assert await server_of(router, decoders) is decoders[0]


@in_cluster
async def test_conversations_that_only_begin_alike_are_spread(cluster):
    finish = asyncio.Event()
    decoders = [await cluster.decoder(*[finish] * 12, **REPORTING) for _ in range(2)]
    decoders[0].cache.hold(PROMPT)
    router = await cluster.router(await cluster.prefiller(), *decoders)
    await knows(router, "decode", 25)
    asked = []
    for own in range(12):
        asked.append(router.ask(PROMPT + [own] * 300))
        await until(lambda: sum(decoder.served for decoder in decoders) == len(asked))
    finish.set()
    await asyncio.gather(*asked)
    assert decoders[1].served >= 4


@in_cluster
async def test_the_router_follows_an_eviction_a_lost_link_and_a_restart(cluster):
    first, second = decoders = [await cluster.decoder(**REPORTING, fronts=2) for _ in range(2)]
    first.cache.hold(PROMPT)
    router = await cluster.router(await cluster.prefiller(), *decoders)
    await knows(router, "decode", 25)
    assert await server_of(router, decoders) is first

    first.cache.clear()
    await knows(router, "decode", 0)
    [watched] = second.watches
    second.links[watched][1].abort()
    second.cache.hold(PROMPT[:1000])
    await knows(router, "decode", 15)
    await router.has(2, "decode", "healthy")
    assert await server_of(router, decoders) is second

    first.cache.hold(PROMPT[:700])
    await second.kill()
    await router.has(1, "decode", "down")
    await second.start()
    await router.has(2, "decode", "healthy")
    await knows(router, "decode", 10)
    assert await server_of(router, decoders) is first


@in_cluster
async def test_a_cached_prefix_outweighs_a_shorter_queue_but_not_a_much_shorter_one(cluster):
    cold, warm = prefillers = [await cluster.prefiller(**REPORTING) for _ in range(2)]
    warm.cache.hold(PROMPT)
    router = await cluster.router(*prefillers, await cluster.decoder())
    await knows(router, "prefill", 25)
    for queued, chosen in ((0, warm), (3199, warm), (3201, cold)):
        warm.foreign_load = queued
        await warm.polled()
        assert await server_of(router, prefillers) is chosen


@in_cluster
async def test_a_prefillers_cached_tokens_are_no_load_and_its_running_prompts_count_as_cached(cluster):
    finish = asyncio.Event()
    cold, warm = prefillers = [await cluster.prefiller(*[finish] * 5, **REPORTING) for _ in range(2)]
    warm.cache.hold(PROMPT)
    router = await cluster.router(*prefillers, await cluster.decoder())
    await knows(router, "prefill", 25)
    asked = []
    for prompt in [PROMPT] * 4 + [PROMPT[::-1]] * 2:
        asked.append(router.ask(prompt))
        await until(lambda: cold.served + warm.served == len(asked))
        await warm.polled()
    finish.set()
    await asyncio.gather(*asked)
    assert (cold.served, warm.served) == (2, 4)


@in_cluster
async def test_a_decoder_may_compute_more_itself_if_the_prefillers_lack_the_history(cluster):
    prefiller, decoder = await cluster.prefiller(**REPORTING), await cluster.decoder(**REPORTING)
    router = await cluster.router(prefiller, decoder, max_local_prefill_tokens=100)
    await router.ask(PROMPT)
    await router.ask([5] * 4000)
    prefiller.cache.hold(PROMPT)
    await knows(router, "prefill", 25)
    await router.ask(PROMPT)
    await (await cluster.router(prefiller, decoder, max_local_prefill_tokens=0)).ask([6] * 4000)
    assert decoder.local_limits == [800, 1600, 100, 0]


def test_a_hint_reaches_every_process_and_stays_with_its_tenant():
    shared = SharedNumbers.create(2)
    ours, theirs = BodyHints(shared), BodyHints(SharedNumbers(os.dup(shared.descriptor), 2, 1))
    history, tools = os.urandom(50_000), os.urandom(20_000)
    for turn in range(5):
        hint = theirs.look_up("a", history + tools)
        assert (hint.decoder, hint.front) == ((2048, turn - 1) if turn else (0, 0))
        assert ours.look_up("b", history + tools).known == 0
        ours.record(hint, SimpleNamespace(number=2048), turn)
        history += os.urandom(2000)
    assert ours.look_up("a", history[:50_000] + os.urandom(9000)).is_shared
    assert len(ours.look_up("a", bytes(4 * MOST_BYTES)).keys) < 400
