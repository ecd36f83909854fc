"""Requests that lose their decoder, against scripted replicas."""

import asyncio
import gc

import pytest

from fake_replicas import Breaks, in_cluster, parse_events, until
from shunter.http.errors import ApiError
from shunter.http.protocol import Events
from shunter.router import journal_budget, prefill_dispatcher, recovery
from shunter.router.proxy import ClientRequest

ANSWER = (200, [1, 2, 3])
STREAM = (200, [1, 2, 3, "[DONE]"])
CUT_OFF = Breaks(ApiError(503, "it shut down", code="shutting_down"))
ENGINE_FAILED = Breaks(ApiError(500, "a rank died", code="engine_failed"))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("fault", ["die", CUT_OFF, ENGINE_FAILED, Breaks(ApiError(500, "broken"))])
@in_cluster
async def test_a_request_goes_on_from_its_tokens_with_the_same_id(cluster, fault, stream):
    faulty, spare = await cluster.decoder(fault), await cluster.decoder()
    router = await cluster.router(await cluster.prefiller(), faulty, spare)
    assert await router.ask(stream=stream) == (STREAM if stream else ANSWER)
    (first,), (second,) = faulty.requests, spare.requests
    assert (first.journal, second.journal) == (b"", b".")
    assert (first.id, first.created) == (second.id, second.created)
    assert await router.metric("router_resumed_total") == 1
    await router.ask()
    assert len({one.id for one in faulty.requests + spare.requests}) == 2


@pytest.mark.parametrize("stream", [True, False])
@in_cluster
async def test_a_request_waits_for_its_only_decoder_each_time_that_it_restarts(cluster, stream):
    decoder = await cluster.decoder(*[asyncio.Event()] * 4)
    router = await cluster.router(await cluster.prefiller(), decoder)
    asking = router.ask(range(6), max_tokens=6, stream=stream)
    for runs in range(1, 5):
        await until(lambda runs=runs: len(cluster.accepted) == runs)
        await decoder.polled()
        await decoder.kill()
        await router.reaches("router_requests_waiting", 1)
        assert (await router.refusal())[0] == 503  # A new request does not wait.
        await decoder.start()
    assert await asking == (200, [*range(6)] + ["[DONE]"] * stream)


@in_cluster
async def test_a_stream_that_finds_no_decoder_in_time_ends_with_the_causes(cluster):
    decoder = await cluster.decoder(asyncio.Event())
    router = await cluster.router(await cluster.prefiller(), decoder, resume_timeout=0.1)
    async with router.post(stream=True) as reply:
        await decoder.kill()
        first, last = parse_events(await reply.read())
    start = f"decode failed: {decoder.name}: its connection broke; then no decoder is healthy"
    assert (first, last["error"]["message"][: len(start)]) == (1, start)


@pytest.mark.parametrize(
    "other",
    [{"settings": ["weights other"]}, {"text_settings": "other"}, {"model": "other"}, {"max_model_len": 99}],
)
@in_cluster
async def test_tokens_never_move_to_other_weights_or_settings(cluster, other):
    prefillers = await cluster.prefiller(), await cluster.prefiller(settings=["weights other"])
    doomed, unlike = await cluster.decoder(*[asyncio.Event()] * 2), await cluster.decoder(**other)
    unlike.foreign_load = 5
    router = await cluster.router(*prefillers, doomed, unlike, resume_timeout=0.2)
    buffered = router.ask()
    await until(lambda: cluster.accepted)
    async with router.post(stream=True) as reply:
        await doomed.kill()
        first, last = parse_events(await reply.read())
    assert first == 1
    assert "no decoder had the weights and settings" in last["error"]["message"]
    assert await buffered == ANSWER  # Its client had nothing, so it begins again.
    assert [one.journal for one in unlike.requests] == [b""]


@in_cluster
async def test_a_resumed_stream_outwaits_full_decoders_and_full_prefillers(cluster):
    full = [ApiError(429, "full")] * 4
    doomed, spare = await cluster.decoder(asyncio.Event()), await cluster.decoder(*full)
    router = await cluster.router(await cluster.prefiller(None, *full), doomed, spare)
    async with router.post(stream=True) as reply:
        await doomed.kill()
        assert (200, parse_events(await reply.read())) == STREAM


@in_cluster
async def test_a_stream_that_was_paused_resumes_paused_and_is_blamed_for_no_death(cluster):
    decoders = [await cluster.decoder(100), *[await cluster.decoder() for _ in range(3)]]
    router = await cluster.router(await cluster.prefiller(), *decoders)
    async with router.post(stream=True) as stalled:
        for doomed in decoders[:3]:
            await until(lambda doomed=doomed: doomed.paused)
            await doomed.polled()
            await doomed.kill()
        await until(lambda: decoders[3].paused)
        assert parse_events(await stalled.read())[-3:] == [2, 3, "[DONE]"]


@in_cluster
async def test_a_request_that_kills_decoders_is_stopped_and_the_others_survive_it(cluster):
    release = asyncio.Event()
    decoders = [await cluster.decoder(*[release] * 99, max_num_seqs=99) for _ in range(5)]
    router = await cluster.router(await cluster.prefiller(), *decoders)
    bystanders = [router.ask(stream=True) for _ in range(20)]
    await until(lambda: len(cluster.accepted) == 20)
    status, message = await router.refusal(poison=True)
    assert (status, message[:45]) == (500, "3 decoders failed while they ran this request")
    assert (
        "this very request" in (await router.refusal(poison=True))[1]
    )  # Its client's retry reaches no decoder.
    release.set()
    assert await asyncio.gather(*bystanders) == [STREAM] * 20
    assert len(cluster.poisoned) == 3


@in_cluster
async def test_a_request_keeps_its_strikes_when_its_client_sends_it_again(cluster):
    decoders = [await cluster.decoder() for _ in range(2)]
    router = await cluster.router(await cluster.prefiller(), *decoders, resume_timeout=0.2)
    assert "no decoder is healthy" in (await router.refusal(poison=True))[1]
    await asyncio.gather(*cluster.poisoned)
    for decoder in decoders:
        await decoder.start()
    await router.has(2, "decode", "healthy")
    assert (await router.refusal(poison=True))[1].startswith("3 decoders failed")
    assert "this very request" in (await router.refusal(poison=True))[1]
    assert (len(cluster.poisoned), await router.ask()) == (3, ANSWER)


@in_cluster
async def test_a_request_that_two_deaths_have_failed_is_served_when_a_decoder_is_back(cluster):
    decoders = [await cluster.decoder(asyncio.Event()) for _ in range(2)]
    router = await cluster.router(await cluster.prefiller(), *decoders, resume_timeout=0.2)
    decoders[1].has_pages.clear()
    asking = router.ask()
    await until(lambda: cluster.accepted)
    for decoder in decoders:
        await until(lambda decoder=decoder: decoder.load)
        await decoder.polled()
        await decoder.kill()
    assert (await asking)[0] == 503
    await decoders[0].start()
    await router.has(1, "decode", "healthy")
    assert await router.ask() == ANSWER


@pytest.mark.parametrize(("waits_for", "deaths"), [("pages", 2), ("its prefill", 5)])
@in_cluster
async def test_a_stream_reaches_the_last_decoder_though_the_others_die_one_by_one(
    cluster, monkeypatch, waits_for, deaths
):
    monkeypatch.setattr(prefill_dispatcher, "REPORT_SECONDS", 0.01)
    doomed = [await cluster.decoder(asyncio.Event()) for _ in range(deaths)]
    prefiller = await cluster.prefiller(None, *[asyncio.Event()] * (deaths - 1) * (waits_for != "pages"))
    if waits_for == "pages":
        doomed[1].has_pages.clear()
    router = await cluster.router(prefiller, *doomed, await cluster.decoder(), resume_timeout=5)
    async with router.post(stream=True) as reply:
        for decoder in doomed:
            await until(lambda decoder=decoder: decoder.load)
            await decoder.polled()
            await decoder.kill()
        assert (200, parse_events(await reply.read())) == STREAM


@pytest.mark.parametrize("runs_long", [True, False])
@in_cluster
async def test_losses_add_up_only_while_each_comes_right_after_the_resume(cluster, monkeypatch, runs_long):
    monkeypatch.setattr(recovery, "SECONDS_TO_CLEAR_LOSSES", 0 if runs_long else 600)
    decoder = await cluster.decoder(*[ENGINE_FAILED] * 10)
    router = await cluster.router(await cluster.prefiller(), decoder)
    status, body = await router.ask(range(12), max_tokens=12)
    if runs_long:
        assert (status, body) == (200, [*range(12)])
    else:
        assert (status, body["error"]["message"][:17]) == (500, "8 decoders failed")


@in_cluster
async def test_past_the_budget_the_longest_journal_is_dropped_and_only_its_request_cannot_resume(
    cluster, monkeypatch, caplog
):
    monkeypatch.setattr(journal_budget, "MAX_TOTAL_BYTES", 100)
    decoder = await cluster.decoder(*[asyncio.Event()] * 2)
    router = await cluster.router(await cluster.prefiller(), decoder)
    async with router.post(stream=True) as short, router.post(stream=True) as long:
        ((link, (_, transport)),) = decoder.links.items()
        link.send(Events(decoder.requests[1].call, b"", b"." * 99))
        await until(lambda: "Dropping a journal of 100 bytes" in caplog.text)
        transport.abort()
        assert (200, parse_events(await short.read())) == STREAM
        first, last = parse_events(await long.read())
    assert (first, last["error"]["message"].endswith("so it cannot resume")) == (1, True)


@in_cluster
async def test_decoders_that_were_lost_already_do_not_count_against_a_request(cluster):
    decoders = [await cluster.decoder(asyncio.Event()) for _ in range(3)] + [await cluster.decoder()]
    router = await cluster.router(await cluster.prefiller(), *decoders)
    async with router.post(stream=True) as reply:
        for decoder in decoders[:3]:
            decoder.awake.clear()
        for decoder in decoders[:3]:
            await until(lambda decoder=decoder: decoder.requests)
            await decoder.kill()
        assert (200, parse_events(await reply.read())) == STREAM


@in_cluster
async def test_a_long_answer_is_whole_though_its_decoder_dies_while_sending_it(cluster):
    decoders = await cluster.decoder("die in the body"), await cluster.decoder()
    router = await cluster.router(await cluster.prefiller(), *decoders)
    assert await router.ask(padding=3 * 2**20) == ANSWER
    assert decoders[1].requests[0].journal == b"..."


@in_cluster
async def test_a_request_that_met_failures_leaves_nothing_to_the_garbage_collector(cluster):
    """Full collections are rare in a router, and what waits for one holds the request's body."""
    decoders = await cluster.decoder("die", ApiError(400, "no")), await cluster.decoder(CUT_OFF)
    prefiller = await cluster.prefiller("die", "fail", None, None, None, *["fail"] * 3)
    router = await cluster.router(prefiller, *decoders, await cluster.decoder())
    gc.collect()
    gc.disable()
    try:
        assert await router.ask(stream=True) == STREAM
        await router.has(3, "decode", "healthy")
        assert sorted([(await router.ask())[0] for _ in range(4)]) == [200, 200, 400, 503]
        await until(lambda: not [one for one in gc.get_objects() if isinstance(one, ClientRequest)])
    finally:
        gc.enable()
