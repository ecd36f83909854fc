"""Replicas that refuse, fail, die and freeze."""

import asyncio
import collections
import errno
import json
import random
import re
import socket
import ssl

import pytest

from fake_replicas import Breaks, in_cluster, parse_events, until
from shunter.http.errors import ApiError
from shunter.http.protocol import Events
from shunter.http.sse import event

ANSWER = (200, [1, 2, 3])
STREAM = (200, [1, 2, 3, "[DONE]"])
NO_MORE_POLLS = {"poll_seconds": 60, "health_timeout": 600}


def failure(status, message="broken"):
    return Breaks(ApiError(status, message))


@pytest.mark.parametrize("status", [400, 429, 500, 503])
@in_cluster
async def test_a_refused_prefill_request_goes_elsewhere_as_it_is(cluster, status):
    refusing, willing = await cluster.prefiller(ApiError(status, "no")), await cluster.prefiller()
    decoder = await cluster.decoder()
    router = await cluster.router(refusing, willing, decoder)
    assert await router.ask() == ANSWER
    assert (refusing.bodies, decoder.reorders) == (willing.bodies, 0)
    assert await router.metric('router_retries_total{role="prefill"}') == 1


@in_cluster
async def test_replicas_that_die_are_down_at_once_and_cost_no_attempt(cluster):
    dead = [await start() for start in (cluster.prefiller, cluster.decoder) for _ in range(4)]
    decoder = await cluster.decoder()
    router = await cluster.router(*dead, await cluster.prefiller(), decoder, **NO_MORE_POLLS)
    for fake in dead:
        await fake.kill()
    await router.has(4, "prefill", "down")
    await router.has(4, "decode", "down")
    assert await router.ask() == ANSWER
    assert decoder.reorders == 0


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.EHOSTUNREACH, "Connect call failed ('127.0.0.1', 1)"), "no route to host"),
        (OSError("Multiple exceptions: Connect call failed ('127.0.0.1', 1)"), "the connection failed"),
        (socket.gaierror(socket.EAI_NONAME, "127.0.0.1"), "its name does not resolve"),
        (
            ssl.SSLCertVerificationError(1, "not valid for '127.0.0.1'"),
            "TLS failed with SSLCertVerificationError",
        ),
    ],
)
@in_cluster
async def test_a_failed_connection_is_explained_without_its_address(cluster, monkeypatch, error, reason):
    prefiller = await cluster.prefiller()
    loop = asyncio.get_running_loop()
    connect = loop.sock_connect

    async def cut_off(link, address):
        if prefiller.url.endswith(f":{address[1]}"):
            raise error
        await connect(link, address)

    monkeypatch.setattr(loop, "sock_connect", cut_off)
    router = await cluster.router(prefiller, await cluster.decoder())
    message = f"no prefiller is healthy ({prefiller.name}: cannot connect: {reason})"
    assert await router.refusal() == (503, message)


@in_cluster
async def test_the_addresses_in_an_efa_error_reach_no_client(cluster):
    hosts = "My EFA addr: [fe80::1]:0:7 My host id: i-01 Peer EFA addr: [fe80::2]:0:8 Peer host id: N/A"
    prefiller = await cluster.prefiller("fail", "fail", "fail")
    prefiller.cause = f"the fabric reported: No route (Unreachable remote {hosts})"
    router = await cluster.router(prefiller, await cluster.decoder())
    message = f"prefill failed: {prefiller.name}: the fabric reported: No route (Unreachable remote)"
    assert await router.refusal() == (503, message)


@pytest.mark.parametrize("fault", ["fail", "die"])
@in_cluster
async def test_a_prefill_request_that_may_have_been_accepted_is_reissued(cluster, fault):
    faulty = await cluster.prefiller(fault)
    sound, decoder = await cluster.prefiller(), await cluster.decoder()
    sound.foreign_load = 1000
    router = await cluster.router(faulty, sound, decoder)
    assert await router.ask(stream=True) == STREAM
    assert (len(faulty.bodies), len(sound.bodies), decoder.reorders) == (1, 1, 1)
    assert faulty.bodies != sound.bodies


@in_cluster
async def test_the_last_attempt_succeeds_if_its_kv_arrived(cluster):
    release = asyncio.Event()
    prefiller, decoder = (
        await cluster.prefiller("fail", "die", "deliver and die"),
        await cluster.decoder(release),
    )
    router = await cluster.router(prefiller, decoder)
    asking = router.ask()
    await until(lambda: decoder.reorders == 3)
    await decoder.polled()
    release.set()
    assert await asking == ANSWER


@in_cluster
async def test_a_late_failure_does_not_spend_the_prefill_request_that_followed_it(cluster):
    report, fill = asyncio.Event(), asyncio.Event()
    late, sound = await cluster.prefiller("deliver and die"), await cluster.prefiller(fill)
    late.before_reporting = report
    decoder = await cluster.decoder("preempt")
    router = await cluster.router(late, sound, decoder)
    asking = router.ask()
    await until(lambda: sound.load)
    report.set()
    await late.polled()
    fill.set()
    assert (await asking, decoder.reorders) == (ANSWER, 0)


@in_cluster
async def test_a_retry_goes_ahead_of_the_queue(cluster):
    doomed = await cluster.decoder(asyncio.Event(), max_num_seqs=1)
    release = asyncio.Event()
    survivor = await cluster.decoder(release, max_num_seqs=1)
    router = await cluster.router(await cluster.prefiller(), doomed, survivor)
    asking = []
    for number, gauge, value in ((0, "running", 1), (1, "running", 2), (2, "waiting", 1)):
        asking.append(router.ask([number]))
        await router.reaches(f"router_requests_{gauge}", value)
    await until(lambda: doomed.load and survivor.load)
    await doomed.kill()
    await router.reaches("router_requests_waiting", 2)
    await router.has(1, "decode", "down")
    release.set()
    await asyncio.gather(*asking)
    assert [json.loads(body)["prompt"] for body in survivor.bodies] == [[1], [0], [2]]


@in_cluster
async def test_the_final_error_has_every_cause_and_no_secret(cluster):
    prefiller = await cluster.prefiller("fail", "die", "fail", secret="hush")
    decoder = await cluster.decoder(secret="hush")
    router = await cluster.router(prefiller, decoder, cluster_secret="hush")
    name = prefiller.name
    message = f"prefill failed: {name}: the link failed[secret]; {name}: its connection broke"
    assert await router.refusal(stream=True) == (503, message)
    assert len(prefiller.bodies) == 3
    await until(lambda: decoder.cancelled)
    assert await router.metric('router_requests_total{outcome="error"}') == 1


@pytest.mark.parametrize(
    ("statuses", "expected"), [((400, 400), 400), ((429, 429), 429), ((400, 429), 503), ((404, 404), 503)]
)
@in_cluster
async def test_a_status_is_kept_when_all_prefillers_agree(cluster, statuses, expected):
    prefillers = [await cluster.prefiller(ApiError(status, f"said {status}")) for status in statuses]
    router = await cluster.router(*prefillers, await cluster.decoder())
    status, message = await router.refusal()
    assert status == expected
    assert all(
        f"{fake.name}: said {said}" in message for fake, said in zip(prefillers, statuses, strict=True)
    )


@in_cluster
async def test_a_prefill_after_a_preemption_has_its_own_attempts_and_waits_for_room(cluster):
    full = ApiError(429, "full")
    prefiller = await cluster.prefiller(
        "fail", "fail", None, "fail", "fail", None, None, full, None, None, *[full] * 99
    )
    router = await cluster.router(prefiller, await cluster.decoder(*["preempt"] * 3), resume_timeout=0.5)
    assert await router.ask(stream=True) == STREAM
    assert await router.ask(stream=True) == STREAM
    status, (first, last) = await router.ask(stream=True)
    assert (status, first, last["error"]["code"]) == (200, 1, "queue_full")


@pytest.mark.parametrize("fault", [ApiError(429, "full"), ApiError(503, "ending"), failure(500), "die"])
@in_cluster
async def test_a_decoder_that_fails_before_the_first_byte_is_replaced(cluster, fault):
    faulty, sound = await cluster.decoder(fault), await cluster.decoder()
    sound.foreign_load = 5
    router = await cluster.router(await cluster.prefiller(), faulty, sound)
    assert await router.ask() == ANSWER
    assert len(faulty.bodies) == 1
    assert await router.metric('router_retries_total{role="decode"}') == 1


@in_cluster
async def test_a_request_tries_three_decoders(cluster):
    decoders = [await cluster.decoder(ApiError(429, "full")) for _ in range(4)]
    router = await cluster.router(await cluster.prefiller(), *decoders)
    assert (await router.refusal())[0] == 429
    assert [len(decoder.bodies) for decoder in decoders] == [1, 1, 1, 0]


@in_cluster
async def test_a_retry_waits_for_a_full_decoder_when_its_own_is_shutting_down(cluster):
    ending = await cluster.decoder(None, ApiError(503, "bye", code="shutting_down"))
    release = asyncio.Event()
    full = await cluster.decoder(release, max_num_seqs=1)
    router = await cluster.router(await cluster.prefiller(), ending, full, **NO_MORE_POLLS)
    assert await router.ask() == ANSWER
    first = router.ask()
    await until(lambda: full.load)
    second = router.ask()
    await router.reaches("router_requests_waiting", 1)
    release.set()
    assert [await first, await second] == [ANSWER, ANSWER]


@in_cluster
async def test_frozen_replicas_lose_their_work_and_come_back(cluster):
    prefiller, decoder = await cluster.prefiller(), await cluster.decoder(asyncio.Event())
    spares = await cluster.prefiller(), await cluster.decoder()
    spares[0].foreign_load = spares[1].foreign_load = 5
    router = await cluster.router(prefiller, decoder, *spares, health_timeout=1)
    async with router.post(stream=True) as begun:
        decoder.awake.clear()
        assert await router.ask(stream=True) == (200, [1, 2, 3, "[DONE]"])
        assert (200, parse_events(await begun.read())) == STREAM
    prefiller.awake.clear()
    assert await router.ask() == ANSWER
    assert (len(decoder.bodies), spares[1].reorders) == (2, 1)
    for fake in (prefiller, decoder):
        await router.has(1, fake.ROLE, "down")
        fake.awake.set()
        await router.has(2, fake.ROLE, "healthy")


@in_cluster
async def test_a_decoder_that_sends_tokens_lives_though_it_answers_no_poll(cluster):
    decoder = await cluster.decoder(asyncio.Event())
    router = await cluster.router(await cluster.prefiller(), decoder, health_timeout=0.4)
    async with router.post(stream=True) as reply:
        decoder.answers_polls = False
        (link,) = decoder.links
        for _ in range(50):
            link.send(Events(decoder.requests[0].call, event(b"7"), b""))
            await asyncio.sleep(0.02)
        decoder.answers_polls = True
        assert parse_events(await reply.content.readexactly(9 * 51)) == [1, *[7] * 50]
        assert (decoder.dials, decoder.cancelled) == (1, 0)


@pytest.mark.parametrize("role", [0, 1], ids=["prefiller", "decoder"])
@in_cluster
async def test_a_request_that_arrives_while_a_broken_link_is_made_again_waits_for_it(cluster, role):
    fakes = await cluster.prefiller(), await cluster.decoder()
    router = await cluster.router(*fakes)
    fakes[role].awake.clear()
    for _, transport in fakes[role].links.values():
        transport.abort()
    await router.has(1, fakes[role].ROLE, "down")
    asking = router.ask()
    await router.reaches("router_requests_waiting", 1)
    fakes[role].awake.set()
    assert await asking == ANSWER


@in_cluster
async def test_prefillers_that_were_lost_already_cost_no_attempt(cluster):
    lost = [await cluster.prefiller() for _ in range(4)]
    router = await cluster.router(*lost, await cluster.prefiller(), await cluster.decoder(), **NO_MORE_POLLS)
    for prefiller in lost:
        prefiller.awake.clear()
    asking = router.ask()
    for prefiller in lost:
        await until(lambda prefiller=prefiller: prefiller.requests or asking.done())
        await prefiller.kill()
    assert await asking == ANSWER


@in_cluster
async def test_the_queue_outlasts_a_stalled_front_process_of_the_only_decoder(cluster):
    decoder = await cluster.decoder(fronts=2)
    decoder.foreign_load = 8
    router = await cluster.router(await cluster.prefiller(), decoder, health_timeout=1)
    asking = router.ask()
    await router.reaches("router_requests_waiting", 1)
    decoder.stalled_fronts.add(1)
    await until(lambda: decoder.dials > 2)
    decoder.stalled_fronts.clear()
    decoder.foreign_load = 0
    assert await asking == ANSWER


@in_cluster
async def test_the_queue_is_told_when_the_last_prefiller_dies(cluster):
    prefiller, decoder = await cluster.prefiller(), await cluster.decoder()
    decoder.foreign_load = 8
    router = await cluster.router(prefiller, decoder)
    asking = asyncio.create_task(router.refusal())
    await router.reaches("router_requests_waiting", 1)
    await prefiller.kill()
    status, message = await asking
    assert (status, message.startswith(f"no prefiller is healthy ({prefiller.name}: ")) == (503, True)


@pytest.mark.parametrize("seed", range(3))
@in_cluster
async def test_under_random_faults_every_request_ends_properly_and_nothing_is_left(cluster, seed, caplog):
    source, tally = random.Random(seed), collections.Counter()
    prefill_faults = [None] * 12 + ["fail", "die", "deliver and die", ApiError(429, "full")]
    decode_faults = [None] * 12 + ["preempt", "preempt", "die", failure(500), ApiError(503, "no")]
    prefillers = [await cluster.prefiller(*source.choices(prefill_faults, k=400)) for _ in range(3)]
    decoders = [
        await cluster.decoder(*source.choices(decode_faults, k=200), max_num_seqs=4) for _ in range(3)
    ]
    fakes = prefillers + decoders
    router = await cluster.router(*fakes)
    requests = [
        (
            source.choices(range(99), k=source.randrange(3, 200)),
            {"stream": source.random() < 0.5, "n": source.choice([0, 1, 1, 1, 3])},
            source.uniform(0, 0.05) if source.random() < 0.2 else None,
            source.choice(fakes) if number % 25 == 0 else None,
        )
        for number in range(200)
    ]
    restarting = asyncio.Lock()

    async def client():
        while requests:
            prompt, fields, timeout, victim = requests.pop()
            if victim:
                async with restarting:
                    await victim.kill()
                    await victim.start()
            try:
                status, body = await asyncio.wait_for(router.ask(prompt, **fields), timeout)
            except TimeoutError:
                assert timeout is not None, "a request hung"
                tally["left"] += 1
                continue
            if status == 200 and body == prompt[:3] + ["[DONE]"] * fields["stream"]:
                tally["right"] += 1
            else:
                *tokens, error = body if status == 200 else [body]
                assert tokens == prompt[: len(tokens)]
                assert re.search(r"(prefiller|decoder) \d: \w", error["error"]["message"]), json.dumps(body)
                tally["error"] += 1

    await asyncio.gather(*(client() for _ in range(20)))
    assert tally["right"] > 100, tally
    await until(lambda: not any(fake.load for fake in fakes))
    await router.reaches("router_requests_running", 0)
    assert await router.metric("router_requests_waiting") == 0
    assert not [record for record in caplog.records if record.exc_info and record.name.startswith("shunter")]
    # No slot has leaked: all twelve can be taken at once.
    await router.has(3, "decode", "healthy")
    await router.has(3, "prefill", "healthy")
    release = asyncio.Event()
    for fake in fakes:
        await fake.polled()
        fake.script = [release] * 12
    asking = [router.ask() for _ in range(12)]
    await until(lambda: [decoder.load for decoder in decoders] == [4, 4, 4])
    release.set()
    assert await asyncio.gather(*asking) == [ANSWER] * 12
