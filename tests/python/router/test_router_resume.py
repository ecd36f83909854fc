"""Real replicas, whose link to the router is cut after a chosen number of tokens."""

import asyncio
import json
import math
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing

import aiohttp
import msgspec
import pytest
from aiohttp import web

from fake_replicas import in_cluster
from reciter import write_reciter
from serving import CHAT, COMPLETIONS, WAIT_SECONDS, launch_server, read_events, route, wait_for
from shunter.api.neutral.adapter import GenerationRoute
from shunter.api.registry import APIS
from shunter.http import protocol
from shunter.http.app import listen
from tool_call_texts import WEATHER, hermes

CALLS = [("weather", {"city": "Zürich", "days": 2}), ("weather", {"city": "Oslo"})]
# A reciter cannot say a token twice, so these are its tokens. Markers and stop strings straddle them.
TOKENS = ["<think>\nFirst", " so.\n</thi", "nk>\n\nI look", " it up.\n<tool"]
TOKENS += [hermes(CALLS[:1]).removeprefix("<tool"), "\n" + hermes(CALLS[1:])]
RECITAL = "".join([*TOKENS[:3], " é€🚃", *TOKENS[3:]])
QUESTION = [{"role": "user", "content": "Rain?"}]
FUNCTION = WEATHER["function"]
SCHEMA = {"type": "array", "items": {"enum": ["wagon", "€", 12]}, "minItems": 6}
# The random checkpoint's tokens are bytes, so many characters span several.
SAMPLED = {"max_tokens": 24, "seed": 3, "temperature": 1, "frequency_penalty": 1, "repetition_penalty": 1.3}
USAGE = {"stream_options": {"include_usage": True}}
RECITED = {
    "tools": (CHAT, {"messages": QUESTION, "tools": [WEATHER], "temperature": 0, "n": 2}),
    "stop": (CHAT, {"messages": QUESTION, "stop": "🚃 it", "temperature": 0, "logprobs": True}),
    "responses": (
        "/v1/responses",
        {"input": "Rain?", "tools": [{"type": "function", **FUNCTION}], "temperature": 0},
    ),
    "messages": (
        "/v1/messages",
        {
            "messages": QUESTION,
            "tools": [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}],
            "temperature": 0,
            "max_tokens": 99,
        },
    ),
}
RANDOM = {
    "choices": (COMPLETIONS, SAMPLED | {"prompt": [[1] * 9, [2]], "n": 3, "logprobs": 2, "stop": ["a", "e"]}),
    "echo": (COMPLETIONS, SAMPLED | {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "ignore_eos": True}),
    "schema": (
        CHAT,
        SAMPLED
        | {
            "messages": QUESTION,
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        },
    ),
    "min_tokens": (COMPLETIONS, SAMPLED | {"prompt": [4], "min_tokens": 15, "logit_bias": {"258": 100}}),
}
THINKING = {"messages": QUESTION, "temperature": 0, "max_tokens": 30}
BUDGETED = {
    "chat": (CHAT, THINKING | {"thinking_token_budget": 4}),
    "schema": (
        CHAT,
        THINKING
        | {"thinking_token_budget": 2, "n": 2}
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}},
    ),
}


class Relay:
    """Stands between a router and a real decoder. It gives every request one id, so that answers can be
    compared byte for byte."""

    ROLE = "decode"

    def __init__(self, decoder, session):
        self.cuts = []  # Each is the number of Events to pass before the link is cut.
        self.last_journal = self.planted_journal = b""  # The second replaces that of the next request.
        self._decoder, self._session = decoder, session

    async def status(self, request):
        async with self._session.get(self._decoder.url + request.path) as reply:
            return web.Response(body=await reply.read())

    async def link(self, request):
        ours = web.WebSocketResponse()
        await ours.prepare(request)
        async with self._session.ws_connect(self._decoder.url + request.path) as theirs:
            await ours.send_bytes(await theirs.receive_bytes())
            upward = asyncio.create_task(self._carry_up(ours, theirs))
            try:
                await self._carry_down(theirs, ours)
            finally:
                upward.cancel()
        request.transport.close()
        return ours

    async def _carry_up(self, router, decoder):
        async for batch in router:
            messages = protocol.FROM_ROUTER.decode(batch.data)
            for message in messages:
                if isinstance(message, protocol.Generate):
                    message.id, message.created = "7" * 32, 1
                    self.last_journal = message.journal = self.planted_journal or message.journal
                    self.planted_journal = b""
            await decoder.send_bytes(msgspec.msgpack.encode(messages))

    async def _carry_down(self, decoder, router):
        async for batch in decoder:
            for message in protocol.FROM_REPLICA.decode(batch.data):
                await router.send_bytes(msgspec.msgpack.encode([message]))
                if isinstance(message, protocol.Events) and self.cuts:
                    self.cuts[0] -= 1
                    if not self.cuts[0]:
                        del self.cuts[0]
                        return


@asynccontextmanager
async def relayed(cluster, replicas):
    prefiller, decoder = replicas
    async with aiohttp.ClientSession(headers={protocol.VERSION_HEADER: str(protocol.VERSION)}) as session:
        relay, app = Relay(decoder, session), web.Application()
        app.add_routes([web.get(protocol.STATUS_PATH, relay.status), web.get(protocol.LINK_PATH, relay.link)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener := listen("127.0.0.1", 0)).start()
        relay.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            router = await cluster.router(relay, prefill=[prefiller.url])
            await router.has(1, "prefill", "healthy")
            await router.has(1, "decode", "healthy")
            yield router, relay
        finally:
            await runner.cleanup()


def launch_replica(model, role, *flags):
    return launch_server(model, "--role", role, "--transport", "tcp", "--dtype", "float32", *flags)


def launch_pair(model, *flags):
    with (
        launch_replica(model, "prefill", *flags) as prefiller,
        launch_replica(model, "decode", *flags) as decoder,
    ):
        yield prefiller.wait_until_listening(), decoder.wait_until_listening()


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    model = write_reciter(tmp_path_factory.mktemp("agent"), RECITAL, TOKENS)
    yield from launch_pair(model, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")


@pytest.fixture(scope="module")
def sampling(random_model):
    yield from launch_pair(random_model)


@pytest.fixture
def thinking(tmp_path):
    model = write_reciter(tmp_path, "<think>abcé€</think>No", ["<think>", "</think>"])
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}{{ '\\n' }}<think>")
    yield from launch_pair(model, "--seed", 1, "--api-server-count", 2)


def by_choice(answer):
    """The events of different choices may interleave in any way."""
    events = answer.split(b"\n\n")

    def index(event):
        chunk = json.loads(event.removeprefix(b"data: ")) if event.startswith(b"data: {") else {}
        return chunk["choices"][0]["index"] if chunk.get("choices") else len(events)

    return sorted(events, key=index)


async def assert_cuts_change_nothing(cluster, replicas, cases):
    async with relayed(cluster, replicas) as (router, relay):

        async def answer(path, body, cuts):
            relay.cuts = list(cuts)
            async with router.session.post(path, json=body) as reply:
                assert reply.status == 200, await reply.text()
                return by_choice(await reply.read())

        for name, (path, fields) in cases.items():
            for stream in (True, False):
                body = (
                    fields
                    | {"model": "m", "stream": stream}
                    | (USAGE if stream and "ompletions" in path else {})
                )
                await answer(path, body, ())  # This fills the prefix cache, which the usage shows.
                expected = await answer(path, body, ())
                assert not any(b'"error":{' in event for event in expected), expected
                retries = await router.metric('router_retries_total{role="decode"}')
                for cuts in ([1] * 7, [2, 3, 1, 4], [5, 2], [8], [11]):
                    assert await answer(path, body, cuts) == expected, (name, stream, cuts)
                assert await router.metric('router_retries_total{role="decode"}') > retries
        assert await router.metric("router_resumed_total") >= len(cases)
    for replica in replicas:
        await asyncio.to_thread(replica.wait_until_idle)


def test_every_registered_api_is_resumed_here():
    paths = {route.path for api in APIS for route in api.routes if isinstance(route, GenerationRoute)}
    assert paths == {path for path, _ in (RECITED | RANDOM).values()}


@in_cluster
async def test_reasoning_calls_and_stop_strings_resume_byte_for_byte_in_every_api(cluster, reciting):
    await assert_cuts_change_nothing(cluster, reciting, RECITED)


@in_cluster
async def test_choices_logprobs_penalties_and_schemas_resume_byte_for_byte(cluster, sampling):
    await assert_cuts_change_nothing(cluster, sampling, RANDOM)


@in_cluster
async def test_thinking_budgets_resume_byte_for_byte_on_replicas_of_two_front_processes(cluster, thinking):
    await assert_cuts_change_nothing(cluster, thinking, BUDGETED)


@in_cluster
async def test_a_request_without_a_seed_keeps_the_noise_of_its_first_run(cluster, sampling):
    body = {"prompt": [[1], [1]], "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    async with relayed(cluster, sampling) as (router, relay):
        relay.cuts = [1]
        async with router.session.post(COMPLETIONS, json=body | {"prompt": [1]}) as reply:
            (resumed,) = (await reply.json())["choices"]
        relay.planted_journal = relay.last_journal  # This holds the first run's first tokens.
        async with router.session.post(COMPLETIONS, json=body | {"prompt": [1]}) as reply:
            (replayed,) = (await reply.json())["choices"]
        assert resumed["token_ids"] == replayed["token_ids"]
        async with router.session.post(COMPLETIONS, json=body) as reply:
            first, second = (await reply.json())["choices"]
        assert first["token_ids"] != second["token_ids"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "cut off by its drain"])
def test_a_stream_goes_on_when_its_only_decoder_restarts(endless_model, ending):
    body = {"prompt": [1], "max_tokens": 50_000, "ignore_eos": True, "seed": 1, "return_token_ids": True}
    flags = "--shutdown-timeout", 0, "--max-model-len", 65536, "--cpu-threads", 1
    enough = math.inf

    def read_until_enough(chunks):
        while len(tokens) < enough:
            tokens.extend(next(chunks)["token_ids"])

    with ExitStack() as stack:
        prefiller, decoder = (
            stack.enter_context(launch_replica(endless_model, role, *flags)) for role in ("prefill", "decode")
        )
        urls = [replica.wait_until_listening().url for replica in (prefiller, decoder)]
        router = stack.enter_context(route("--prefill", urls[0], "--decode", urls[1]))
        wait_for(lambda: router.fetch("/health")[0] == 200, "the router to be healthy")
        with closing(router.begin(COMPLETIONS, body | {"stream": True})) as connection:
            chunks = (event["choices"][0] for event in read_events(connection.getresponse()))
            tokens = next(chunks)["token_ids"]
            decoder.process.send_signal(ending)
            decoder.process.wait(WAIT_SECONDS)
            router.wait_until(router_requests_waiting=1)
            reading = stack.enter_context(ThreadPoolExecutor(1)).submit(read_until_enough, chunks)
            stack.enter_context(launch_replica(endless_model, "decode", "--port", decoder.port, *flags))
            router.wait_until(router_resumed_total=1)
            enough = len(tokens) + 200
            reading.result(WAIT_SECONDS)
        expected = router.post(COMPLETIONS, body | {"max_tokens": len(tokens)})["choices"][0]["token_ids"]
        assert tokens == expected
