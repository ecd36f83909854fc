"""Scripted replicas that speak the router's protocol, and a router in the same event loop."""

import asyncio
import functools
import inspect
import itertools
import json
import re
import time
from contextlib import AsyncExitStack

import aiohttp
import msgspec
from aiohttp import web

from serving import COMPLETIONS
from shunter.http import protocol
from shunter.http.app import listen
from shunter.http.errors import ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.http.middleware import render_errors, require_cluster_secret
from shunter.http.protocol import End, Events, Failure, PrefillRequest, PrefillResult, ReissueRequest, Status
from shunter.http.sse import event
from shunter.router.options import RouterOptions
from shunter.router.replica import NOUNS
from shunter.router.serve import run

WAIT_SECONDS = 20  # Seconds. Only a failing test waits this long.
FILLER = "x" * 2**16
_numbers = itertools.count()


async def until(condition):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, f"waited {WAIT_SECONDS} s"
        await asyncio.sleep(0.005)


class Fake:
    """Each call takes its behaviour from the front of `script`, and is normal once that is empty.

    A behaviour is an ApiError to refuse with, a Response, an Event to wait for, or one of the role's words.
    """

    def __init__(self, cluster, script=(), secret=None, **status):
        self.cluster = cluster
        self.script = list(script)
        self.secret = secret
        self.status = {"role": self.ROLE, "draining": False, "model": "m", "max_model_len": 4096}
        self.status |= {"settings": ["layers 2", "kv_cache_dtype fp8"], "kv_cache_tokens": 2**16}
        self.status |= {"max_num_seqs": 8} | status
        self.foreign_load = 0
        self.awake = asyncio.Event()
        self.awake.set()
        self.requests, self.bodies = [], []
        self.load = self.peak = self.cancelled = self.polls = self.port = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        self.status["instance"] = f"instance {next(_numbers)}"
        guards = [require_cluster_secret(self.secret)] if self.secret else []
        app = web.Application(middlewares=[render_errors({}), *guards])
        app.add_routes([web.get(protocol.STATUS_PATH, self._status), *self.routes()])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = listen("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener).start()
        return self

    async def kill(self):
        if server := self._runner.server:
            for site in self._runner.sites:
                await site.stop()
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    async def polled(self):
        """Returns once the router has acted on the present status."""
        polls = self.polls
        await until(lambda: self.polls >= polls + 2)

    async def _status(self, request):
        await self.awake.wait()
        self.polls += 1
        loads = {"sequences": 0, self.LOAD: self.load + self.foreign_load}
        return web.Response(body=msgspec.msgpack.encode(Status(**self.status | loads)))

    async def _handle(self, request):
        body = await request.read()
        self.requests.append(request)
        self.bodies.append(body)
        behaviour = self.script.pop(0) if self.script else None
        if isinstance(behaviour, ApiError):
            raise behaviour
        if isinstance(behaviour, web.Response):
            return behaviour
        size = self.size_of(body)
        self.load += size
        self.peak = max(self.peak, self.load)
        try:
            await self.awake.wait()
            response = web.StreamResponse()
            await response.prepare(request)
            await self.work(request, response, body, behaviour)
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled += 1
        finally:
            self.load -= size
        return response


class Prefiller(Fake):
    """Its words: "fail" reports an error, "die" hangs up, and "deliver and die" does so after the KV."""

    ROLE, LOAD = "prefill", "queued_tokens"
    before_reporting = None
    cause = "the link failed"

    def routes(self):
        return [web.post(protocol.FILL_PATH, self._handle)]

    def size_of(self, body):
        return json.loads(body)["tokens"]

    async def work(self, request, response, body, behaviour):
        self.cluster.accepted.append(body)
        if isinstance(behaviour, asyncio.Event):
            await behaviour.wait()
        if behaviour not in ("fail", "die") and (arrival := self.cluster.orders.pop(body, None)):
            arrival.put_nowait("filled")
        if self.before_reporting:
            await self.before_reporting.wait()
        if behaviour in ("die", "deliver and die"):
            request.transport.abort()
        else:
            error = f"{self.cause}{self.secret or ''}" if behaviour == "fail" else None
            await response.write(msgspec.msgpack.encode(PrefillResult(error)))


class Decoder(Fake):
    """Echoes the prompt's first three tokens, after ordering the KV of `n` sequences.

    Its behaviours happen after the first token: also a Failure to send, "die" and "preempt". A number is the
    MiB of events to send before a preemption.
    """

    ROLE, LOAD = "decode", "sequences"
    reorder_status = 204

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reorders = 0
        self._arrivals = {}

    def routes(self):
        return [
            web.post(f"{protocol.PREFIX}/v1/{{route:(chat/)?completions}}", self._handle),
            web.post(protocol.REORDER_PATH, self._reorder),
        ]

    def size_of(self, body):
        return json.loads(body).get("n", 1)

    async def _reorder(self, request):
        self.reorders += 1
        sequence = msgspec.msgpack.decode(await request.read(), type=ReissueRequest).sequence
        if self.reorder_status == 204 and sequence in self._arrivals:
            self._arrivals[sequence].put_nowait("reorder")
        return web.Response(status=self.reorder_status)

    async def work(self, request, response, body, behaviour):
        fields = json.loads(body)
        prompt, streamed = fields["prompt"], fields.get("stream", False)

        async def send(frame):
            await self.awake.wait()
            await response.write(protocol.encode_frame(frame))

        sequences = [next(_numbers) for _ in range(fields.get("n", 1))]
        await asyncio.gather(*(self._fetch_kv(send, sequence, prompt) for sequence in sequences))
        for index, token in enumerate(prompt[:3]):
            if streamed:
                await send(Events(event(b"%d" % token)))
            if index == 0:
                if isinstance(behaviour, asyncio.Event):
                    await behaviour.wait()
                elif isinstance(behaviour, Failure):
                    return await send(behaviour)
                elif behaviour == "die":
                    return request.transport.close()
                elif isinstance(behaviour, int):
                    for _ in range(behaviour * 2**20 // len(FILLER)):
                        await send(Events(event(b'"%b"' % FILLER.encode())))
                    await self._fetch_kv(send, sequences[0], prompt)
                elif behaviour == "preempt" and sequences:
                    await self._fetch_kv(send, sequences[0], prompt)
        return await send(End(event(b"[DONE]") if streamed else json.dumps(prompt[:3]).encode(), streamed))

    async def _fetch_kv(self, send, sequence, prompt):
        ends = range(protocol.BLOCK_TOKENS, len(prompt) + 1, protocol.BLOCK_TOKENS)
        prefixes = [hash(tuple(prompt[:end])) for end in ends]
        self._arrivals[sequence] = arrival = asyncio.Queue()
        try:
            while True:
                order = json.dumps({"number": next(_numbers), "tokens": len(prompt)}).encode()
                self.cluster.orders[order] = arrival
                await send(PrefillRequest(sequence, len(prompt), prefixes, order))
                if await arrival.get() == "filled":
                    return
                self.cluster.orders.pop(order, None)
        finally:
            del self._arrivals[sequence]


class Router:
    def __init__(self, session, lifecycle, task):
        self.session = session
        self.lifecycle = lifecycle
        self.task = task

    def post(self, prompt=(1, 2, 3), **fields):
        return self.session.post(COMPLETIONS, json={"prompt": list(prompt)} | fields)

    def ask(self, *prompt, **fields):
        """A task that gives the status, and the body or the list of events."""

        async def asking():
            async with self.post(*prompt, **fields) as reply:
                if reply.content_type == "application/json":
                    return reply.status, await reply.json()
                return reply.status, parse_events(await reply.read())

        return asyncio.create_task(asking())

    async def refusal(self, *prompt, **fields):
        status, body = await self.ask(*prompt, **fields)
        assert status >= 400, body
        return status, body["error"]["message"]

    async def health(self):
        """Returns the router's error message, or "" when it is healthy."""
        async with self.session.get("/health") as reply:
            return "" if reply.status == 200 else (await reply.json())["error"]["message"]

    async def metric(self, name):
        async with self.session.get("/metrics") as reply:
            return float(re.search(rf"^shunter:{re.escape(name)} (\S+)$", await reply.text(), re.M)[1])

    async def reaches(self, name, value):
        async def reached():
            return await self.metric(name) == value

        await until(reached)

    async def has(self, count, role, state):
        await self.reaches(f'router_replicas{{role="{role}",state="{state}"}}', count)


def parse_events(text):
    return [json.loads(line[6:].replace(b"[DONE]", b'"[DONE]"')) for line in text.split(b"\n\n") if line]


class Cluster:
    def __init__(self, stack):
        self.orders = {}  # These are the prefill requests that a decoder waits for.
        self.accepted = []
        self._stack = stack

    async def prefiller(self, *script, **options):
        return await self.start(Prefiller(self, script, **options))

    async def decoder(self, *script, **options):
        return await self.start(Decoder(self, script, **options))

    async def start(self, fake):
        self._stack.push_async_callback(fake.kill)
        return await fake.start()

    async def router(self, *fakes, **options):
        """Between equals, it begins with the replica that is listed first."""
        listed = {role: [fake.url for fake in fakes if role == fake.ROLE] for role in ("prefill", "decode")}
        for number, fake in enumerate(sorted(fakes, key=lambda fake: fake.ROLE != "prefill"), 1):
            fake.name = f"{NOUNS[fake.ROLE]} {number}"
        options = RouterOptions(**listed | {"poll_seconds": 0.02, "discovery_seconds": 0.02} | options)
        listener = self._stack.enter_context(listen("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        lifecycle = Lifecycle(options.shutdown_timeout)
        task = asyncio.create_task(run(listener, options, lifecycle))
        self._stack.push_async_callback(asyncio.wait_for, task, WAIT_SECONDS)
        self._stack.callback(lifecycle.ended.set)
        session = aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=WAIT_SECONDS)
        )
        router = Router(await self._stack.enter_async_context(session), lifecycle, task)
        await router.metric("decoders_wanted")
        return router


def in_cluster(test):
    """Runs an async test, whose `cluster` argument is made here."""

    @functools.wraps(test)
    def run_test(**arguments):
        async def main():
            async with AsyncExitStack() as stack:
                cluster = Cluster(stack)
                await test(**arguments | {"cluster": cluster})
                assert len(set(cluster.accepted)) == len(cluster.accepted), "an order was accepted twice"

        asyncio.run(main())

    signature = inspect.signature(test)
    others = [parameter for name, parameter in signature.parameters.items() if name != "cluster"]
    run_test.__signature__ = signature.replace(parameters=others)
    return run_test
