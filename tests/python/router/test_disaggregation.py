"""Real prefillers and decoders behind a router, each in its own process."""

import asyncio
import json
from contextlib import asynccontextmanager, closing

import aiohttp
import msgspec
import pytest

from checkpoints import write_checkpoint
from commands import failure, run
from serving import CHAT, COMPLETIONS, WAIT_SECONDS, deploy, read_events, serve, wait_for
from shunter.http import protocol

SECRET = {"Authorization": "Bearer s3cret"}
VERSION = {protocol.VERSION_HEADER: str(protocol.VERSION)}
FLOAT32 = ("--dtype", "float32")
NO_PEER_MEMORY = "--no-enable-peer-memory-handoff"
SEEDED = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def pair(random_model):
    environment = {"SHUNTER_CLUSTER_SECRET": "s3cret"}
    prefill = (*FLOAT32, "-tp", 2, "--max-num-batched-tokens", 100)
    with deploy(
        random_model, prefill, (*FLOAT32, "-dp", 2, "--prefill-timeout-seconds", 5), env=environment
    ) as pair:
        yield pair


class Link:
    """Calls a replica as a router would."""

    def __init__(self, socket):
        self.socket, self._unread = socket, []

    async def send(self, message):
        await self.socket.send_bytes(msgspec.msgpack.encode([message]))

    async def receive(self):
        while not self._unread:
            self._unread = protocol.FROM_REPLICA.decode(await self.socket.receive_bytes(timeout=WAIT_SECONDS))
        return self._unread.pop(0)

    async def generate(self, call, length):
        """Returns the first prefill request."""
        body = json.dumps(SEEDED | {"prompt": [length % 200] * length}).encode()
        await self.send(protocol.Generate(call, COMPLETIONS, body, "tenant", "0" * 32, 0))
        assert await self.receive() == protocol.Accepted(call)
        return await self.receive()


@asynccontextmanager
async def link_to(replica):
    async with (
        aiohttp.ClientSession(headers=SECRET | VERSION) as session,
        session.ws_connect(replica.url + protocol.LINK_PATH) as socket,
    ):
        await socket.receive_bytes()
        yield Link(socket)


def test_answers_are_those_of_a_combined_server(pair, random_server):
    completion = SEEDED | {"prompt": [[1] * 250, [2], [3, 4]], "n": 2, "repetition_penalty": 1.5}
    chat = SEEDED | {"messages": [{"role": "user", "content": "Grüß dich"}]}
    for path, body in ((COMPLETIONS, completion), (CHAT, chat)):
        expected = random_server.post(path, body)["choices"]
        assert pair.router.post(path, body)["choices"] == expected
    streamed = [chunk["choices"][0].get("token_ids") or [] for chunk in pair.router.stream(CHAT, chat)]
    assert [token for tokens in streamed for token in tokens] == expected[0]["token_ids"]
    assert pair.prefiller.metric("handoff_bytes_total") > 0
    wait_for(lambda: "through peer memory" in pair.prefiller.log(), "the log line")
    assert pair.prefiller.metric("generation_tokens_total") == 0
    # The decoder has run one token of each prompt, for the first output, and no more.
    outputs = pair.decoder.metric("generation_tokens_total")
    assert pair.decoder.metric("expert_tokens_total") == outputs * 2 * 3  # Layers and top-k.


def test_a_cache_that_cannot_be_mapped_goes_over_the_transport(random_model, random_server):
    body = SEEDED | {"prompt": [[1] * 250, [2], [3, 4]]}
    with deploy(random_model, FLOAT32, (*FLOAT32, "-tp", 2, NO_PEER_MEMORY)) as pair:
        answer = pair.router.post(COMPLETIONS, body)
        wait_for(lambda: "over tcp, because it cannot map that cache" in pair.prefiller.log(), "the log line")
    assert answer["choices"] == random_server.post(COMPLETIONS, body)["choices"]


def test_a_clients_mistake_comes_back_as_it_is(pair, random_server):
    for body in ({"prompt": [10**6]}, {"prompt": [1], "model": "other"}, b"{"):
        assert pair.router.refusal(COMPLETIONS, body) == random_server.refusal(COMPLETIONS, body)


def test_a_client_cannot_reach_the_replicas_own_routes(pair):
    for path in (protocol.LINK_PATH, protocol.STATUS_PATH):
        assert pair.router.refusal(path, None, SECRET | VERSION)[0] == 404
        for replica in (pair.prefiller, pair.decoder):
            assert replica.refusal(path, None, VERSION)[0] == 401
    for replica in (pair.prefiller, pair.decoder):
        assert "send requests to its router" in replica.refusal(COMPLETIONS, {"prompt": [1]})[1]["message"]


def test_a_replica_tells_a_router_of_another_version_so(pair):
    for path, body in ((protocol.STATUS_PATH, None), (protocol.PREFIX + COMPLETIONS, {"prompt": [1]})):
        status, error = pair.decoder.refusal(path, body, SECRET)
        assert (status, error["message"]) == (409, protocol.version_mismatch(1, protocol.VERSION))


def test_a_call_that_ends_before_or_during_the_transfer_frees_both_sides(pair):
    async def call():
        async with link_to(pair.decoder) as decoder:
            await decoder.generate(1, 500)
            assert pair.decoder.metric("kv_cache_usage_perc") > 0
        async with link_to(pair.decoder) as decoder, link_to(pair.prefiller) as prefiller:
            order = (await decoder.generate(1, 501)).order
            await decoder.send(protocol.Cancel(1))
            await decoder.send(protocol.Poll(0))
            await decoder.receive()
            await prefiller.send(protocol.Fill(1, order))
            assert await prefiller.receive() == protocol.Accepted(1)
            pair.prefiller.wait_until_idle()
            pair.decoder.wait_until_idle()

    generated = pair.decoder.metric("generation_tokens_total")
    asyncio.run(call())
    assert pair.decoder.metric("generation_tokens_total") == generated


def test_a_refused_prefill_request_can_be_reissued_and_an_unserved_one_times_out(pair):
    async def call():
        async with link_to(pair.decoder) as decoder, link_to(pair.prefiller) as prefiller:
            first = await decoder.generate(1, 90)
            assert (first.tokens, len(first.prefixes)) == (90, 1)
            await prefiller.send(protocol.Fill(1, first.order[:-1]))
            assert (await prefiller.receive()).status == 400
            await decoder.send(protocol.Reissue(1, first.sequence))
            assert (await decoder.receive()).order != first.order
            return await decoder.receive()

    last = asyncio.run(call())
    assert last.status == 504
    assert b"no prefiller sent the prompt's KV cache within 5 s" in last.body


def test_a_router_refuses_sides_with_different_caches(pair, random_model):
    with serve(
        random_model, *FLOAT32, "--role", "decode", "--transport", "tcp", "--kv-cache-dtype", "fp8"
    ) as other:
        flags = ("--prefill", pair.prefiller.url, "--decode", other.url, "--cluster-secret", "s3cret")
        result = run("route", "--port", 0, *flags)
    assert result.returncode == 1
    assert "kv_cache_dtype fp8" in result.stderr
    assert "kv_cache_dtype float32" in result.stderr


def test_a_replica_refuses_to_listen_beyond_loopback_without_a_secret(random_model):
    assert "--cluster-secret" in failure("serve", random_model, "--role", "prefill", "--host", "0.0.0.0")


def test_an_api_key_alone_does_not_pass_for_closing_a_replica(random_model):
    assert "add --cluster-secret" in failure("serve", random_model, "--role", "decode", "--api-key", "k")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_timeline_shows_layers_landing_during_the_prefill(tmp_path, device):
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=4, max_position_embeddings=4096)
    plot = tmp_path / "timeline.png"
    flags = ("--tokens", 1500, "--rounds", 1, "--device", device, "--cpu-threads", 1)
    result = run("bench", "handoff", folder, *flags, "--json", *(("--plot", plot) if device == "cpu" else ()))
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    assert {row["layer"] for row in figures["timeline"]} == {0, 1, 2, 3}
    assert sum(row["bytes"] for row in figures["timeline"]) == figures["bytes"]
    if device == "cpu":  # A GPU is done with so small a model before the first write.
        assert figures["share_hidden"] > 0.3
        assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.parametrize("maps", [True, False], ids=["peer_memory", "tcp"])
def test_two_processes_share_a_gpu_and_free_cancelled_work(reciter_model, maps):
    """The decoder's cache can be mapped both times, as it can where the prefiller is on another host."""
    from reciter import CUE, RECITAL

    small = ("--kv-cache-memory-bytes", 2**26, "--max-num-seqs", 8)
    prefill = (*small, "--max-num-batched-tokens", 128, *(() if maps else (NO_PEER_MEMORY,)))
    with deploy(reciter_model, prefill, small, "cuda") as pair:
        body = {"prompt": [CUE, "a" * 300 + CUE], "n": 6, "max_tokens": 100}
        assert [choice["text"] for choice in pair.router.post(COMPLETIONS, body)["choices"]] == [RECITAL] * 12
        assert ("through peer memory" in pair.prefiller.log()) == maps
        long = {"prompt": "b" * 300 + CUE, "n": 64, "max_tokens": 500, "ignore_eos": True, "stream": True}
        with closing(pair.router.begin(COMPLETIONS, long)) as connection:
            assert next(read_events(connection.getresponse()))["choices"][0]["text"] == "H"
        pair.prefiller.wait_until_idle()
        pair.decoder.wait_until_idle()


def test_a_decoder_of_several_processes_pauses_only_the_stream_whose_client_stops_reading(endless_model):
    flags = ("--max-model-len", 65536, "--cpu-threads", 1)
    body = {"prompt": [1], "ignore_eos": True, "logprobs": 20, "n": 16, "max_tokens": 60_000}
    with deploy(endless_model, flags, (*flags, "--api-server-count", 2)) as pair:

        def generated():
            return pair.decoder.metric("generation_tokens_total")

        def is_paused():
            before = generated()
            pair.router.complete([2], max_tokens=200, ignore_eos=True)
            return before > 1000 and generated() == before + 200

        with closing(pair.router.begin(COMPLETIONS, body | {"stream": True})) as stalled:
            events = read_events(stalled.getresponse())
            wait_for(is_paused, "the stream to be paused")
            assert all("error" not in next(events) for _ in range(int(generated())))  # It goes on.
        pair.decoder.wait_until_idle()
        long = pair.router.post(COMPLETIONS, body | {"max_tokens": 300})  # It comes in several parts.
        assert [len(choice["logprobs"]["tokens"]) for choice in long["choices"]] == [300] * 16


@pytest.mark.gpu
def test_a_decoders_mixed_steps_continue_cached_prompts_beside_its_streams(reciter_model):
    from reciter import CUE, RECITAL

    small = ("--kv-cache-memory-bytes", 2**26, "--max-num-seqs", 64)
    with deploy(reciter_model, small, (*small, "-dp", 2), "cuda") as pair:
        for prompts in (["a" * 200 + CUE] * 4, ["a" * 200 + "b" * extra + CUE for extra in range(0, 200, 9)]):
            handed_off = pair.prefiller.metric("prefix_cache_queries_total")
            answer = pair.router.post(COMPLETIONS, {"prompt": prompts, "max_tokens": 100})
            assert [choice["text"] for choice in answer["choices"]] == [RECITAL] * len(prompts)
        assert pair.prefiller.metric("prefix_cache_queries_total") == handed_off
