"""Replicas that join, leave, drain and do not fit, and the command's own flags."""

import asyncio
import json
import logging
import signal
import socket
import time
from contextlib import closing

import pytest
from aiohttp import web

from commands import failure, run
from fake_replicas import Decoder, in_cluster, until
from serving import COMPLETIONS, WAIT_SECONDS, read_events, route, wait_for
from shunter import _core
from shunter.http.protocol import VERSION
from shunter.router.replicas.addresses import parse_address, read_replicas_file

ANSWER = (200, [1, 2, 3])
NOT_READY = "the router is not ready; its log has the cause"
BFLOAT16 = ["layers 2", "kv_cache_dtype bfloat16"]


def write_list(path, *fakes):
    listed = {role: [fake.url for fake in fakes if role == fake.ROLE] for role in ("prefill", "decode")}
    path.with_suffix(".new").write_text(json.dumps(listed), encoding="utf-8-sig")
    return path.with_suffix(".new").rename(path)


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("http://localhost:81/", "http://localhost:81"),
        (" HTTP://Localhost/v1/ ", "http://localhost:80"),
        ("https://[::1]/v1", "https://[::1]:443"),
        ("dns+http://localhost:81", "dns+http://localhost:81"),
    ],
)
def test_urls_are_normalised(given, url):
    assert parse_address("decode", given).url == url


@pytest.mark.parametrize(
    "url",
    [
        "",
        "a:81",
        "ftp://a",
        "http://",
        "http://a:0",
        "http://a:x",
        "http://a/b",
        "http://a?b",
        "http://[",
        "http://a..b",
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(_core.InvalidInput, match=r"the decode URL .* must look like http://HOST:PORT"):
        parse_address("decode", url)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "must be JSON like"),
        (b'{"decode": ["\xff"]}', "must be JSON like"),
        (b'{"decoder": []}', "unknown field `decoder`"),
        (b'{"decode": "http://a"}', "Expected `array`"),
        (b'{"decode": ["a"]}', "the decode URL 'a'"),
        (b'{"decode": ["http://me:hush@a"]}', "a user name or password"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, cause):
    path = tmp_path / "replicas.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(_core.InvalidInput, match=rf"replicas\.json.*{cause}") as raised:
        read_replicas_file(path)
    assert "hush" not in str(raised.value)


@in_cluster
async def test_replicas_join_and_leave_through_the_file(cluster, tmp_path, caplog):
    release = asyncio.Event()
    prefiller, old, new = await cluster.prefiller(), await cluster.decoder(release), await cluster.decoder()
    path = write_list(tmp_path / "replicas.json")
    router = await cluster.router(replicas_file=path)
    assert await router.refusal() == (
        503,
        "no prefiller is healthy (none is listed); no decoder is healthy (none is listed)",
    )
    write_list(path, prefiller, old)
    await router.has(1, "decode", "healthy")
    await router.has(1, "prefill", "healthy")
    asking = router.ask()
    await until(lambda: old.load)

    new.foreign_load = 5
    write_list(path, prefiller, new)
    await router.has(1, "decode", "draining")
    await router.has(1, "decode", "healthy")
    assert await router.ask() == ANSWER
    release.set()
    assert (await asking, len(old.bodies)) == (ANSWER, 1)
    await router.has(0, "decode", "draining")

    path.write_text("{")
    await until(lambda: "Keeping the last list" in caplog.text)
    for _ in range(3):
        await new.polled()
    assert await router.ask() == ANSWER
    assert caplog.text.count("truncated") == 1


@in_cluster
async def test_a_name_stands_for_its_addresses_as_they_change(cluster, monkeypatch, caplog):
    decoder = await cluster.decoder()
    answer, lookups = ["127.0.0.1"], []

    def resolve(host, port, *_, **__):
        assert host == "decoders.test"
        lookups.append(host)
        if isinstance(answer, int):
            raise socket.gaierror(answer, "try again")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in answer]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    router = await cluster.router(
        await cluster.prefiller(), decode=[f"dns+http://decoders.test:{decoder.port}"]
    )
    assert await router.ask() == ANSWER
    answer = socket.EAI_AGAIN
    lookups.clear()
    await until(lambda: len(lookups) > 3)
    assert await router.ask() == ANSWER
    assert caplog.text.count("Keeping the last addresses of decoders.test: try again") == 1
    answer = socket.EAI_NONAME
    await router.has(0, "decode", "healthy")
    answer = ["127.0.0.1", "127.0.0.2"]
    await router.has(1, "decode", "healthy")
    await router.has(1, "decode", "down")


@in_cluster
async def test_a_process_with_two_addresses_counts_once(cluster):
    decoder = await cluster.decoder()
    decoder.foreign_load = 16
    urls = [decoder.url, f"{decoder.url}/v1", f"http://localhost:{decoder.port}"]
    router = await cluster.router(await cluster.prefiller(), decode=urls)
    await router.has(0, "decode", "down")
    assert await router.metric("decoders_wanted") == 2


@in_cluster
async def test_replicas_that_drain_finish_their_work_and_get_no_more(cluster):
    release = asyncio.Event()
    prefiller, decoder = await cluster.prefiller(release), await cluster.decoder()
    router = await cluster.router(prefiller, decoder)
    asking = router.ask()
    await until(lambda: cluster.accepted)
    for fake in (prefiller, decoder):
        fake.status["draining"] = True
        await router.has(1, fake.ROLE, "draining")
    status, message = await router.refusal()
    assert (status, f"no decoder is healthy ({decoder.name}: it is draining)" in message) == (503, True)
    release.set()
    assert await asking == ANSWER


class Combined(Decoder):
    async def _status(self, request):
        raise web.HTTPNotFound


class Stranger(Decoder):
    async def _status(self, request):
        return web.Response(text=f"<html>{request.headers}")


@in_cluster
async def test_a_replica_that_is_not_what_it_should_be_is_named_once(cluster, caplog):
    caplog.set_level(logging.INFO, "shunter")
    prefiller = await cluster.prefiller()
    causes = {
        prefiller: "it has --role prefill, but is listed under decode",
        await cluster.decoder(secret="other"): "it refuses the router's cluster secret",
        await cluster.decoder(
            protocol=1
        ): f"the router speaks protocol version {VERSION} and the replica version 1",
        await cluster.start(Combined(cluster)): "it was not started with --role decode",
        await cluster.start(Stranger(cluster)): "its answer is not that of a Shunter replica",
    }
    router = await cluster.router(prefiller, decode=[fake.url for fake in causes], cluster_secret="hush")
    for _ in range(3):
        await prefiller.polled()
    _, message = await router.refusal()
    for number, (fake, cause) in enumerate(causes.items(), 2):
        assert f"decoder {number}: {cause}" in message
        assert caplog.text.count(f"The decoder {number} at {fake.url} is down: {cause}") == 1
    assert "hush" not in message + caplog.text
    assert "127.0.0.1" not in message
    assert await router.health() == NOT_READY


@in_cluster
async def test_only_replicas_with_equal_settings_are_paired(cluster):
    odd, even = await cluster.prefiller(settings=BFLOAT16), await cluster.prefiller()
    lonely, decoder = await cluster.decoder(settings=["layers 3"]), await cluster.decoder()
    router = await cluster.router(odd, even, lonely, decoder)
    assert [await router.ask(), await router.ask()] == [ANSWER, ANSWER]
    assert odd.bodies == lonely.bodies == []
    await router.has(1, "prefill", "unmatched")
    await even.kill()
    await lonely.kill()
    await router.has(1, "prefill", "down")
    await router.has(1, "decode", "down")
    assert await router.health() == NOT_READY
    assert await router.refusal() == (
        503,
        f"the {odd.name} and the {decoder.name} do not match: "
        "the first has kv_cache_dtype bfloat16, and the second has kv_cache_dtype fp8",
    )


@in_cluster
async def test_a_mismatch_ends_the_command_unless_another_replica_may_come(cluster, tmp_path):
    prefiller, decoder = await cluster.prefiller(settings=BFLOAT16), await cluster.decoder()
    flags = ["route", "--port", 0, "--prefill", prefiller.url, "--decode", decoder.url]
    result = await asyncio.to_thread(run, *flags)
    message = result.stderr.splitlines()[-1]
    assert (result.returncode, message[:7]) == (1, "error: ")
    assert all(part in message for part in (prefiller.url, decoder.url, "kv_cache_dtype bfloat16", "fp8"))
    router = await cluster.router(prefiller, decoder, replicas_file=write_list(tmp_path / "empty.json"))
    assert "do not match" in (await router.refusal())[1]
    late = await cluster.prefiller()
    await late.kill()
    router = await cluster.router(prefiller, late, decoder)
    assert "do not match" in (await router.refusal())[1]
    await late.start()
    await router.has(1, "decode", "healthy")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prefill", "http://127.0.0.1:1"], "there is no decode replica; give --decode URL"),
        (["--replicas-file", "missing.json"], "cannot read missing.json: No such file"),
        (["--max-batch-size", 0], "--max-batch-size must be from 1"),
        (["--cluster-secret", "two\nlines"], "it must be one line of text"),
    ],
)
def test_bad_flags_end_the_command(flags, message):
    assert message in failure("route", "--port", 0, *flags)


@in_cluster
async def test_the_command_reads_its_secrets_survives_a_suspension_and_drains(cluster):
    release, loop = asyncio.Event(), asyncio.get_running_loop()
    prefiller, decoder = (
        await cluster.prefiller(secret="inner"),
        await cluster.decoder(release, secret="inner"),
    )
    flags = ["--prefill", prefiller.url, "--decode", decoder.url, "--health-timeout", 1]

    def use():
        with route(*flags, env={"SHUNTER_API_KEY": "outer", "SHUNTER_CLUSTER_SECRET": "inner"}) as router:
            assert router.refusal(COMPLETIONS, {"prompt": [4]})[0] == 401
            body, key = {"prompt": [4], "stream": True}, {"Authorization": "Bearer outer"}
            with closing(router.begin(COMPLETIONS, body, key)) as connection:
                events = read_events(connection.getresponse())
                router.process.send_signal(signal.SIGSTOP)
                time.sleep(1.2)
                router.process.send_signal(signal.SIGCONT)
                router.process.terminate()
                wait_for(lambda: router.fetch("/health")[0] == 503, "the drain")
                loop.call_soon_threadsafe(release.set)
                assert list(events) == [4, "[DONE]"]
            assert router.process.wait(WAIT_SECONDS) == 0

    await asyncio.to_thread(use)
