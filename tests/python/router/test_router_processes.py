"""A router of several processes acts as one, against scripted replicas."""

import asyncio
import json
from contextlib import ExitStack, asynccontextmanager

import aiohttp

from commands import run
from fake_replicas import WAIT_SECONDS, Router, in_cluster, parse_events, until
from serving import route
from shunter.router.admission import ORDER_SLACK_SECONDS

ANSWER = (200, [1, 2, 3])


@asynccontextmanager
async def three_processes(fakes, *flags):
    """Each request opens a connection, so they go to the processes in turn."""
    urls = [flag for fake in fakes for flag in (f"--{fake.ROLE}", fake.url)]
    with ExitStack() as stack:
        server = await asyncio.to_thread(stack.enter_context, route(*urls, "--api-server-count", 3, *flags))
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(server.url, connector=connector) as session:
            yield server, Router(session, None, None)


@in_cluster
async def test_the_cap_the_queue_the_metrics_and_the_drain_are_those_of_one_router(cluster):
    release, last = asyncio.Event(), asyncio.Event()
    decoder = await cluster.decoder(release, *[None] * 4, last, max_num_seqs=1)
    fakes = await cluster.prefiller(), decoder
    async with three_processes(fakes, "--max-waiting-requests", 4) as (server, router):
        assert len(decoder.links) == 3
        asking = [router.ask([0])]
        await until(lambda: decoder.load)
        for number in range(1, 5):
            asking.append(router.ask([number]))
            await router.reaches("router_requests_waiting", number)
            await asyncio.sleep(2 * ORDER_SLACK_SECONDS)
        assert [(await router.refusal())[0] for _ in range(3)] == [429] * 3
        release.set()
        assert await asyncio.gather(*asking) == [(200, [number]) for number in range(5)]
        assert [json.loads(body)["prompt"] for body in decoder.bodies] == [[0], [1], [2], [3], [4]]
        assert decoder.peak == 1
        for _ in range(3):
            await router.reaches('router_requests_total{outcome="success"}', 5)

        async with router.post(stream=True) as reply:
            server.process.terminate()
            await until(router.health)
            await until(lambda: all_refuse(router))
            last.set()
            assert parse_events(await reply.read()) == [1, 2, 3, "[DONE]"]
        assert await asyncio.to_thread(server.process.wait, WAIT_SECONDS) == 0
        assert server.log().count(f"at {decoder.url} is healthy") == 1


async def all_refuse(router):
    return all([await router.health() for _ in range(3)])


@in_cluster
async def test_a_request_that_killed_decoders_is_refused_by_every_process(cluster):
    fakes = [await cluster.prefiller(), *[await cluster.decoder() for _ in range(4)]]
    async with three_processes(fakes) as (_, router):
        assert (await router.refusal(poison=True))[0] == 500
        for _ in range(3):
            assert "this very request" in (await router.refusal(poison=True))[1]
        assert (len(cluster.poisoned), await router.ask()) == (3, ANSWER)


@in_cluster
async def test_a_mismatch_ends_all_processes_with_one_error(cluster):
    prefiller, decoder = await cluster.prefiller(settings=["layers 3"]), await cluster.decoder()
    flags = ["--port", 0, "--prefill", prefiller.url, "--decode", decoder.url, "-asc", 2]
    result = await asyncio.to_thread(run, "route", *flags)
    assert result.returncode == 1
    assert "do not match" in result.stderr.splitlines()[-1]
