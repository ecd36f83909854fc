"""What the router relays, and whom it chooses, against scripted replicas."""

import asyncio
import json
from unittest import mock

import pytest
from aiohttp import web

from fake_replicas import FILLER, Decoder, in_cluster, parse_events, until
from serving import CHAT
from shunter.http import body_budget
from shunter.http.errors import OPENAI_ERRORS, ApiError
from shunter.http.protocol import LINK_PATH, STATUS_PATH
from shunter.router.replicas.replica_link import Call

ANSWER = (200, [1, 2, 3])
STREAM = (200, [1, 2, 3, "[DONE]"])


@in_cluster
async def test_every_sequence_of_a_request_is_prefilled(cluster):
    prefiller, decoder = await cluster.prefiller(), await cluster.decoder(None, None, "preempt")
    router = await cluster.router(prefiller, decoder)
    assert await router.ask() == ANSWER
    assert await router.ask(stream=True, n=3) == STREAM
    assert await router.ask(stream=True) == STREAM
    assert await router.ask(n=0) == ANSWER
    assert len(prefiller.bodies) == 1 + 3 + 2 + 0
    assert await router.metric('router_requests_total{outcome="success"}') == 4
    assert await router.metric('router_retries_total{role="prefill"}') == 0


@in_cluster
async def test_only_the_body_and_a_digest_of_the_key_reach_the_decoder(cluster):
    prefiller, decoder = await cluster.prefiller(secret="inner"), await cluster.decoder(secret="inner")
    router = await cluster.router(prefiller, decoder, api_keys=["outer"], cluster_secret="inner")
    assert (await router.refusal())[0] == 401
    body = b'{ "prompt" : [7],"unknown":1e3}'
    headers = {"Authorization": "Bearer outer", "X-Mine": "mine", "Cookie": "mine=1"}
    async with router.session.post(f"{CHAT}?mine=1", data=body, headers=headers) as reply:
        assert await reply.json() == [7]
    (request,) = decoder.requests
    assert (request.path, request.body) == (CHAT, body)
    assert not [
        value for value in (request.tenant, *request.headers.values()) if "mine" in value or "outer" in value
    ]
    async with router.session.get("/internal/status", headers=headers) as reply:
        assert reply.status == 404


@pytest.mark.parametrize(("handler", "path"), [("_status", STATUS_PATH), ("_link", LINK_PATH)])
@in_cluster
async def test_redirects_and_proxy_variables_are_ignored(cluster, monkeypatch, handler, path):
    bystander, redirecting = await cluster.decoder(), Decoder(cluster)
    monkeypatch.setenv("http_proxy", bystander.url)
    monkeypatch.setenv("no_proxy", "")

    async def redirect(request):
        return web.Response(status=307, headers={"Location": bystander.url + path})

    setattr(redirecting, handler, redirect)
    router = await cluster.router(await cluster.prefiller(), await cluster.start(redirecting))
    status, message = await router.refusal()
    assert (status, "HTTP 307" in message) == (503, True)
    assert (bystander.polls, bystander.dials) == (0, 0)


@in_cluster
async def test_models_come_from_the_decoders(cluster):
    decoders = [await cluster.decoder(model="a/b", max_model_len=length) for length in (900, 700)]
    router = await cluster.router(await cluster.prefiller(), *decoders)
    async with router.session.get("/v1/models") as reply:
        (card,) = (await reply.json())["data"]
    assert (card["id"], card["max_model_len"]) == ("a/b", 700)
    async with router.session.get("/v1/models/a/b") as reply:
        assert await reply.json() == card
    async with router.session.get("/v1/models/c") as reply:
        assert (reply.status, (await reply.json())["error"]["code"]) == (404, "model_not_found")


@in_cluster
async def test_a_models_other_names_are_listed_after_its_own(cluster):
    router = await cluster.router(await cluster.prefiller(), await cluster.decoder(aliases=["a"]))
    async with router.session.get("/v1/models") as reply:
        assert [card["id"] for card in (await reply.json())["data"]] == ["m", "a"]


@in_cluster
async def test_the_context_is_no_longer_than_the_longest_prefillers(cluster):
    prefillers = [await cluster.prefiller(max_model_len=length) for length in (3, 4)]
    other_model = await cluster.prefiller(settings=["layers 9"])
    decoder = await cluster.decoder()
    router = await cluster.router(*prefillers, other_model, decoder)
    async with router.session.get("/v1/models/m") as reply:
        assert (await reply.json())["max_model_len"] == 4
    status, body = await router.ask([1, 2, 3, 4])
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 4 tokens. However, you requested 5" in body["error"]["message"]
    assert cluster.accepted == []


@in_cluster
async def test_a_decoders_refusal_of_a_request_is_passed_on(cluster):
    refusal_error = ApiError(400, "too long", param="prompt", code="context_length_exceeded")
    first, second = await cluster.decoder(refusal_error), await cluster.decoder()
    router = await cluster.router(await cluster.prefiller(), first, second)
    assert await router.ask(stream=True) == (400, json.loads(OPENAI_ERRORS.body(refusal_error)))
    assert second.requests == []
    assert await router.metric('router_requests_total{outcome="refused"}') == 1


@in_cluster
async def test_a_client_that_leaves_closes_both_upstream_requests(cluster):
    prefiller, decoder = await cluster.prefiller(asyncio.Event()), await cluster.decoder()
    router = await cluster.router(prefiller, decoder)
    asking = router.ask(stream=True)
    await until(lambda: cluster.accepted)
    asking.cancel()
    await until(lambda: (prefiller.cancelled, decoder.cancelled) == (1, 1))
    assert decoder.reorders == 0
    assert await router.metric('router_requests_total{outcome="abort"}') == 1
    assert await router.metric("router_requests_running") == 0


@in_cluster
async def test_a_client_that_stops_reading_pauses_its_own_stream_and_no_other(cluster):
    decoder = await cluster.decoder(48)
    router = await cluster.router(await cluster.prefiller(), decoder)
    async with router.post(stream=True) as stalled:
        await until(lambda: decoder.paused)
        assert await router.ask(stream=True) == STREAM
        assert decoder.filler_sent < 32 * 2**20  # The sockets hold nearly all of this.
        assert parse_events(await stalled.read()) == [1, *[FILLER] * 48 * 16, 2, 3, "[DONE]"]


@in_cluster
async def test_a_paused_stream_ends_when_its_client_leaves(cluster):
    decoder = await cluster.decoder(100)
    router = await cluster.router(await cluster.prefiller(), decoder)
    async with router.post(stream=True):
        await until(lambda: decoder.paused)
    await until(lambda: decoder.cancelled)
    await router.reaches("router_requests_running", 0)


@in_cluster
async def test_a_burst_of_streams_opens_no_connection_and_loses_none(cluster):
    prefiller, decoder = await cluster.prefiller(), await cluster.decoder(max_num_seqs=400)
    router = await cluster.router(prefiller, decoder)
    assert await asyncio.gather(*(router.ask(stream=True) for _ in range(400))) == [STREAM] * 400
    assert (prefiller.dials, decoder.dials) == (1, 1)


@in_cluster
async def test_tokens_wake_no_task_in_the_router(cluster, monkeypatch):
    received, receive = [], Call.receive

    async def counting(call):
        received.append(await receive(call))
        return received[-1]

    monkeypatch.setattr(Call, "receive", counting)
    router = await cluster.router(await cluster.prefiller(), await cluster.decoder())
    assert await router.ask(range(200), stream=True, max_tokens=200) == (200, [*range(200), "[DONE]"])
    assert 0 < len(received) <= 5


@in_cluster
async def test_each_front_process_of_a_decoder_gets_its_share(cluster):
    release = asyncio.Event()
    decoder = await cluster.decoder(*[release] * 6, fronts=3)
    decoder.next_fronts = [1, 1, 0, 1, 0, 0, 2]
    router = await cluster.router(await cluster.prefiller(), decoder)
    await until(lambda: sorted(front for front, _ in decoder.links.values()) == [0, 1, 2])
    await decoder.polled()
    asking = [router.ask() for _ in range(6)]
    await until(lambda: decoder.load == 6)
    assert decoder.calls_by_front == {0: 2, 1: 2, 2: 2}
    next(iter(decoder.links.values()))[1].abort()
    await until(lambda: len(decoder.bodies) == 8)  # Only that front's two requests run again.
    release.set()
    assert (await asyncio.gather(*asking), len(decoder.bodies)) == ([ANSWER] * 6, 8)


@in_cluster
async def test_a_prefill_call_may_outlast_its_response_but_not_for_ever(cluster):
    prefiller = await cluster.prefiller()
    prefiller.before_reporting = asyncio.Event()
    router = await cluster.router(prefiller, await cluster.decoder(), health_timeout=1)
    assert await router.ask() == ANSWER
    await prefiller.polled()
    assert (prefiller.load, prefiller.cancelled) == (3, 0)
    await until(lambda: prefiller.cancelled)


@in_cluster
async def test_a_burst_between_polls_is_spread_by_tokens_and_by_sequences(cluster):
    prefillers = [await cluster.prefiller(*[asyncio.Event()] * 9) for _ in range(2)]
    decoders = [await cluster.decoder() for _ in range(2)]
    router = await cluster.router(*prefillers, *decoders, poll_seconds=60, health_timeout=600)
    asking = []
    for length, n in ((60, 1), (10, 3), (10, 1), (10, 1)):
        accepted = len(cluster.accepted) + n
        asking.append(router.ask([1] * length, n=n))
        await until(lambda accepted=accepted: len(cluster.accepted) == accepted)
    assert [prefiller.load for prefiller in prefillers] == [60, 50]
    assert [decoder.load for decoder in decoders] == [3, 3]
    for task in asking:
        task.cancel()


@in_cluster
async def test_a_prompt_goes_to_a_prefiller_that_is_long_enough(cluster):
    short, long = await cluster.prefiller(max_model_len=3), await cluster.prefiller()
    long.foreign_load = 1000
    router = await cluster.router(short, long, await cluster.decoder())
    assert await router.ask() == ANSWER
    assert short.bodies == []


@pytest.mark.parametrize(("status", "options"), [({"max_num_seqs": 1}, {}), ({}, {"max_batch_size": 1})])
@in_cluster
async def test_requests_over_the_cap_wait_in_order_in_a_bounded_queue(cluster, status, options):
    release = asyncio.Event()
    decoder = await cluster.decoder(release, **status)
    router = await cluster.router(await cluster.prefiller(), decoder, max_waiting_requests=3, **options)
    asking = [router.ask([0])]
    await until(lambda: decoder.load)
    for number in (1, 2, 3):
        asking.append(router.ask([number]))
        await router.reaches("router_requests_waiting", number)
    assert await router.refusal() == (
        429,
        "every decoder is full, and the router's queue is at its limit of 3 requests",
    )
    await router.reaches("decoders_wanted", 4)
    asking.pop(2).cancel()
    await router.reaches("router_requests_waiting", 2)
    release.set()
    assert await asyncio.gather(*asking) == [(200, [0]), (200, [1]), (200, [3])]
    assert [json.loads(body)["prompt"] for body in decoder.bodies] == [[0], [1], [3]]
    assert decoder.peak == 1


@in_cluster
async def test_another_routers_requests_count_towards_the_cap(cluster):
    decoder = await cluster.decoder()
    decoder.foreign_load = 8
    prefiller = await cluster.prefiller()
    hasty, patient = [
        await cluster.router(prefiller, decoder, queue_timeout=seconds) for seconds in (0.05, 60)
    ]
    asking = patient.ask()
    assert await hasty.refusal() == (503, "every decoder stayed full for 0.05 s")
    await patient.reaches("router_requests_waiting", 1)
    decoder.foreign_load = 7
    assert await asking == ANSWER


@in_cluster
async def test_routers_agree_on_the_replicas_wanted(cluster):
    prefiller = await cluster.prefiller(filled_tokens=5000, busy_seconds=5)
    decoders = [await cluster.decoder() for _ in range(2)]
    routers = [await cluster.router(prefiller, *decoders, prefill_utilization=0.5) for _ in range(2)]
    assert [await routers[0].metric(f"{role}_wanted") for role in ("prefillers", "decoders")] == [1, 1]
    prefiller.foreign_load = 90_000
    decoders[0].foreign_load, decoders[1].foreign_load = 12, 8
    for router in routers:
        await router.reaches("prefillers_wanted", 90_000 / 30 / (1000 * 0.5))
        await router.reaches("decoders_wanted", 20 / 8)
        assert await router.metric("router_prefill_tokens_per_second") == 1000
        assert await router.metric("router_prefill_queued_tokens") == 90_000
        assert await router.metric("router_input_tokens_per_second") == 0
    prefiller.status["accepted_tokens"] = 100
    await until(lambda: routers[0].metric("router_input_tokens_per_second"))


@in_cluster
async def test_a_drain_finishes_what_it_can_and_ends_the_rest_with_an_error(cluster):
    release = asyncio.Event()
    decoder = await cluster.decoder(release, asyncio.Event())
    router = await cluster.router(await cluster.prefiller(), decoder)
    async with router.post(stream=True) as quick, router.post(stream=True) as slow:
        router.lifecycle.drain()
        assert await router.refusal() == (503, "the server is shutting down")
        assert await router.health() == "the server is shutting down"
        release.set()
        assert (200, parse_events(await quick.read())) == STREAM
        assert not router.task.done()
        router.lifecycle.drain()
        first, last = parse_events(await slow.read())
    assert (first, last["error"]["code"]) == (1, "shutting_down")
    await router.task
    await until(lambda: decoder.cancelled)


@in_cluster
async def test_the_body_limit_follows_the_decoders_context_and_bodies_have_a_budget(cluster):
    release, junk = asyncio.Event(), "a" * (9 << 20)
    decoder = await cluster.decoder(release, max_model_len=300_000, max_num_seqs=1)
    with mock.patch.object(body_budget, "LEAST_BUDGET", 0):  # That leaves room for three of these.
        router = await cluster.router(await cluster.prefiller(), decoder)
        assert await router.refusal(user=junk * 2) == (
            413,
            "the body is larger than the limit of 9600000 bytes",
        )
        asking = []
        for waiting in range(3):
            asking.append(router.ask(user=junk))
            await until(lambda: decoder.load)
            await router.reaches("router_requests_waiting", waiting)
        status, message = await router.refusal(user=junk)
        assert (status, "fill their budget" in message) == (429, True)
        release.set()
        assert [status for status, _ in await asyncio.gather(*asking, router.ask())] == [200] * 4


@in_cluster
async def test_long_answers_that_wait_for_their_clients_share_a_budget(cluster, monkeypatch):
    monkeypatch.setattr("shunter.router.client_response.MAX_HELD_BYTES", 40 * 2**20)
    router = await cluster.router(await cluster.prefiller(), await cluster.decoder())
    async with router.post(padding=30 * 2**20) as unread:
        status, body = await router.ask(padding=11 * 2**20)
        assert (status, body["error"]["code"]) == (429, "answers_full")
        assert await router.ask() == ANSWER
        assert await unread.json() == [1, 2, 3]
    await router.reaches('router_requests_total{outcome="success"}', 2)
    assert await router.ask(padding=11 * 2**20) == ANSWER
