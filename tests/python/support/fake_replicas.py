"""Scripted replicas that speak the router's protocol, and a router in the same event loop."""

import asyncio
import collections
import functools
import inspect
import itertools
import json
import re
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from serving import COMPLETIONS
from shunter.http import protocol
from shunter.http.app import listen
from shunter.http.errors import OPENAI_ERRORS, ApiError
from shunter.http.lifecycle import Lifecycle
from shunter.http.link import Link
from shunter.http.middleware import render_errors, require_cluster_secret
from shunter.http.protocol import End, Events, Failure, PrefillRequest, PrefillResult, Status
from shunter.http.sse import event
from shunter.router.options import RouterOptions
from shunter.router.replicas.replica import NOUNS
from shunter.router.serve import run

WAIT_SECONDS = 20  # Seconds. Only a failing test waits this long.
FILLER = "x" * 2**16
_numbers = itertools.count()


async def until(condition):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, f"waited {WAIT_SECONDS} s"
        await asyncio.sleep(0.005)


def prefixes_of(prompt):
    ends = range(protocol.BLOCK_TOKENS, len(prompt) + 1, protocol.BLOCK_TOKENS)
    return [hash(tuple(prompt[:end])) % 2**64 for end in ends]


class FakeCache:
    """It holds only what a test puts there, and reports all of its buckets at each change."""

    BUCKETS = 7

    def __init__(self, needs_snapshots=False):
        self.needs_snapshots = needs_snapshots
        self.version = 0
        self.pages, self.snapshots = set(), set()

    def hold(self, prompt):
        self.version += 1
        self.pages.update(prefixes_of(prompt))
        self.snapshots.update(prefixes_of(prompt)[-1:])

    def clear(self):
        self.version += 1
        self.pages, self.snapshots = set(), set()

    def changes(self):
        buckets = dict.fromkeys(range(self.BUCKETS), b"")
        for hashes, mask in ((self.pages, 0), (self.snapshots, 2**32 - 1)):
            for one in hashes:
                buckets[one % self.BUCKETS] += (one >> 32 ^ mask).to_bytes(4, "little")
        table = self.BUCKETS, len(self.pages), self.needs_snapshots
        return protocol.CacheChanges(0, self.version, *table, buckets)


class FakeCall:
    def __init__(self, request, link, message):
        self.message, self.link = message, link
        self.transport = request.transport
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self.proceed = asyncio.Queue()

    def send(self, kind, *fields):
        self.link.send(kind(self.message.call, *fields))

    def fail(self, error):
        self.send(Failure, error.status, OPENAI_ERRORS.body(error))

    async def die(self):
        await self.link.flushed()
        self.transport.close()
        await asyncio.Event().wait()


class Fake:
    """Each call takes its behaviour from the front of `script`, and is normal once that is empty.

    A behaviour is an ApiError to refuse with, an Event to wait for, or one of the role's words.
    """

    def __init__(self, cluster, script=(), secret=None, **status):
        self.cluster = cluster
        self.script = list(script)
        self.secret = secret
        self.status = {"protocol": protocol.VERSION, "role": self.ROLE, "draining": False, "fronts": 1}
        self.status |= {"settings": ["layers 2", "kv_cache_dtype fp8"], "kv_cache_tokens": 2**16}
        self.status |= {"max_num_seqs": 8, "model": "m", "max_model_len": 4096} | status
        self.foreign_load = 0
        self.awake = asyncio.Event()
        self.awake.set()
        self.answers_polls = True
        self.stalled_fronts = set()
        self.next_fronts = []  # These take the next links. After them, the fronts take turns.
        self.requests, self.bodies = [], []
        self.links = {}  # The values are each link's front and transport.
        self.calls_by_front = collections.Counter()
        self.load = self.peak = self.cancelled = self.polls = self.port = self.dials = self.served = 0
        self.cached_load = 0
        self.watches = set()  # These links carry the cache's reports.
        self.local_limits = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        self.status["instance"] = f"instance {next(_numbers)}"
        self.cache = FakeCache()
        guards = [require_cluster_secret(self.secret)] if self.secret else []
        app = web.Application(middlewares=[render_errors({}), *guards])
        app.add_routes([web.get(protocol.STATUS_PATH, self._status), web.get(protocol.LINK_PATH, self._link)])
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

    def _report(self, front=0):
        load = {"cached_queued_tokens": self.cached_load, self.LOAD: self.load + self.foreign_load}
        return Status(**self.status | {"front": front, "sequences": 0} | load)

    async def _status(self, request):
        await self.awake.wait()
        self.polls += 1
        return web.Response(body=msgspec.msgpack.encode(self._report()))

    async def _link(self, request):
        front = self.next_fronts.pop(0) if self.next_fronts else self.dials % self.status["fronts"]
        self.dials += 1
        socket = web.WebSocketResponse(max_msg_size=0)
        try:
            await socket.prepare(request)
            await socket.send_bytes(msgspec.msgpack.encode(self._report(front)))
        except ConnectionError:
            return web.Response()
        link, calls, tasks = Link(socket), {}, {}

        async def answer_poll():
            await self.awake.wait()
            await until(lambda: self.answers_polls and front not in self.stalled_fronts)
            self.polls += 1
            link.send(protocol.Report(0, self._report(front)))

        async def report_cache(version):
            self.watches.add(link)
            while True:
                if self.cache.version > version:
                    link.send(self.cache.changes())
                    version = self.cache.version
                await asyncio.sleep(0.005)

        def on_batch(messages):
            for message in messages:
                match message:
                    case protocol.Poll():
                        tasks[0] = asyncio.create_task(answer_poll())
                    case protocol.Generate() | protocol.Fill():
                        self.calls_by_front[front] += 1
                        call = calls[message.call] = FakeCall(request, link, message)
                        tasks[message.call] = asyncio.create_task(self._handle(call))
                    case protocol.WatchCache():
                        tasks["watch"] = asyncio.create_task(report_cache(message.version))
                    case protocol.Proceed():
                        calls[message.call].proceed.put_nowait(message.max_local_prefill_tokens)
                    case protocol.Cancel():
                        tasks[message.call].cancel()
                    case protocol.Pause():
                        calls[message.call].unpaused.clear()
                    case protocol.Unpause():
                        calls[message.call].unpaused.set()
                    case protocol.Reissue():
                        self.reissue(message.sequence)

        self.links[link] = front, request.transport
        try:
            await link.run(protocol.FROM_ROUTER, on_batch)
        finally:
            del self.links[link]
            self.watches.discard(link)
            for task in tasks.values():
                task.cancel()
        return socket

    async def _handle(self, call):
        body = self.body_of(call.message)
        self.requests.append(call.message)
        self.bodies.append(body)
        behaviour = self.script.pop(0) if self.script else None
        if isinstance(behaviour, ApiError):
            return call.fail(behaviour)
        size, cached = self.size_of(body), getattr(call.message, "cached_tokens", 0)
        self.load += size
        self.cached_load += cached
        self.peak = max(self.peak, self.load)
        try:
            await self.awake.wait()
            if getattr(call.message, "is_retry", False):
                call.send(protocol.Received)
                await call.link.flushed()
            if getattr(call.message, "cache_version", None) is not None:
                prompt = json.loads(body)["prompt"]
                call.send(protocol.Prepared, len(prompt), prefixes_of(prompt))
                self.local_limits.append(await call.proceed.get())
            self.served += 1
            call.send(protocol.Accepted)
            await self.work(call, body, behaviour)
        except asyncio.CancelledError:
            self.cancelled += 1
        finally:
            self.load -= size
            self.cached_load -= cached


class Prefiller(Fake):
    """Its words: "fail" reports an error, "die" hangs up, and "deliver and die" does so after the KV."""

    ROLE, LOAD = "prefill", "queued_tokens"
    before_reporting = None
    cause = "the link failed"

    def body_of(self, message):
        return message.order

    def size_of(self, body):
        return json.loads(body)["tokens"]

    async def work(self, call, body, behaviour):
        self.cluster.accepted.append(body)
        if isinstance(behaviour, asyncio.Event):
            await behaviour.wait()
        if behaviour not in ("fail", "die") and (arrival := self.cluster.orders.pop(body, None)):
            arrival.put_nowait("filled")
        if self.before_reporting:
            await self.before_reporting.wait()
        if behaviour in ("die", "deliver and die"):
            await call.die()
        call.send(PrefillResult, f"{self.cause}{self.secret or ''}" if behaviour == "fail" else None)


@dataclass
class Breaks:
    """A decoder's behaviour: it fails a request that it had accepted."""

    error: ApiError


class Decoder(Fake):
    """Echoes the prompt's first `max_tokens` tokens, after ordering the KV of `n` sequences. Its journal has
    a byte for each token.

    Its behaviours happen after the first token that it makes: also Breaks, "die" and "preempt". It can
    also "die in the body". A number is
    the MiB of events to send before a preemption. A request with the field "poison" kills it.
    """

    ROLE, LOAD = "decode", "sequences"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reorders = self.filler_sent = 0
        self.paused = False
        self.has_pages = asyncio.Event()
        self.has_pages.set()
        self._arrivals = {}

    def body_of(self, message):
        return message.body

    def size_of(self, body):
        return json.loads(body).get("n", 1)

    def reissue(self, sequence):
        self.reorders += 1
        if sequence in self._arrivals:
            self._arrivals[sequence].put_nowait("reorder")

    async def work(self, call, body, behaviour):
        fields = json.loads(body)
        prompt, streamed = fields["prompt"], fields.get("stream", False)
        answer = prompt[: fields.get("max_tokens", 3)]
        if "poison" in fields:
            self.cluster.poisoned.append(asyncio.create_task(self.kill()))
            await asyncio.Event().wait()

        async def send(*message):
            await self.awake.wait()
            if not call.unpaused.is_set():
                self.paused = True
                await call.unpaused.wait()
                self.paused = False
            call.send(*message)
            await call.link.flushed()

        await self.has_pages.wait()
        sequences = [next(_numbers) for _ in range(fields.get("n", 1))]
        await asyncio.gather(*(self._fetch_kv(send, sequence, prompt) for sequence in sequences))
        for index, token in enumerate(answer[len(call.message.journal) :]):
            await send(Events, event(b"%d" % token) if streamed else b"", b".")
            if index == 0:
                if isinstance(behaviour, asyncio.Event):
                    await behaviour.wait()
                elif isinstance(behaviour, Breaks):
                    return call.fail(behaviour.error)
                elif behaviour == "die":
                    await call.die()
                elif isinstance(behaviour, int):
                    for _ in range(behaviour * 2**20 // len(FILLER)):
                        await send(Events, event(b'"%b"' % FILLER.encode()), b"")
                        self.filler_sent += len(FILLER)
                    await self._fetch_kv(send, sequences[0], prompt)
                elif behaviour == "preempt" and sequences:
                    await self._fetch_kv(send, sequences[0], prompt)
        if streamed:
            return await send(End, event(b"[DONE]"), True)
        await send(protocol.BodyPart, b"[" + b" " * fields.get("padding", 0))
        if behaviour == "die in the body":
            await call.die()
        return await send(End, json.dumps(answer).encode()[1:], False)

    async def _fetch_kv(self, send, sequence, prompt):
        prefixes = prefixes_of(prompt)
        self._arrivals[sequence] = arrival = asyncio.Queue()
        try:
            while True:
                order = json.dumps({"number": next(_numbers), "tokens": len(prompt)}).encode()
                self.cluster.orders[order] = arrival
                await send(PrefillRequest, sequence, len(prompt), prefixes, order)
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
        self.poisoned = []  # These tasks each kill a decoder.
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
        task = asyncio.create_task(run(options, listener, lifecycle))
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
