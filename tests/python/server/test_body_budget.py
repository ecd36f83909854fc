"""Limits on bodies: on each, on all together, and on what one may hold."""

import asyncio
import json
import os
import random
import re
import sys
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

import pytest
import tokenizers
from aiohttp import web

from checkpoints import write_checkpoint
from serving import COMPLETIONS, WAIT_SECONDS, serve
from shunter.http import body_budget, json_limits
from shunter.http.body_budget import BodyBudget
from shunter.http.errors import ApiError
from shunter.http.json_limits import check_value_counts
from shunter.http.middleware import render_errors
from shunter.http.shared import SharedNumbers

MIB = 1 << 20


class Uploads:
    """Clients of a server whose budget is 32 MiB, and whose handlers hold their bodies until `finish`."""

    def __init__(self):
        shared = SharedNumbers.create()
        self.budget, self.held = BodyBudget(shared, 0), shared.gauge("body_bytes")
        self.slow = shared.gauge("slow_upload_bytes")
        self.budget.total_bytes = 32 * MIB
        self.finish = asyncio.Event()
        self.port, self.writers = 0, []

    async def handle(self, request):
        async with self.budget.read(request) as body:
            if len(body) > 100:
                await self.finish.wait()
            return web.Response()

    async def send(self, size, missing=0):
        """Returns a task that gives the status."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(writer)
        writer.write(
            b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % size + bytes(size - missing)
        )

        async def status():
            return int((await reader.readline()).split()[1])

        return asyncio.create_task(status())

    async def until(self, condition):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@asynccontextmanager
async def uploads():
    clients = Uploads()
    app = web.Application(middlewares=[render_errors({})])
    app.add_routes([web.post("/", clients.handle)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    clients.port = runner.addresses[0][1]
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            yield clients
            for writer in clients.writers:
                writer.transport.abort()
            await clients.until(lambda: clients.held.total() == clients.slow.total() == 0)
    finally:
        await runner.cleanup()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    for name in ("SLOW_SECONDS", "STALL_SECONDS", "BODY_SECONDS"):
        monkeypatch.setattr(body_budget, name, WAIT_SECONDS)


def test_large_bodies_past_their_share_get_a_429_before_they_are_sent():
    async def main():
        async with uploads() as clients:
            waiting = [await clients.send(8 * MIB) for _ in range(3)]
            await clients.until(lambda: clients.held.total() == 24 * MIB)
            assert await (await clients.send(2 * MIB, missing=2 * MIB)) == 429
            assert await (await clients.send(10)) == 200
            clients.finish.set()
            assert await asyncio.gather(*waiting) == [200] * 3
            assert await (await clients.send(8 * MIB)) == 200

    asyncio.run(main())


def test_stalled_uploads_shut_nobody_out(monkeypatch):
    async def main():
        async with uploads() as clients:
            clients.finish.set()
            only_announced = [await clients.send(8 * MIB, missing=8 * MIB) for _ in range(20)]
            assert await (await clients.send(10)) == 200
            monkeypatch.setattr(body_budget, "SLOW_SECONDS", 0.01)
            stalled = [await clients.send(4 * MIB, missing=1) for _ in range(6)]
            await clients.until(
                lambda: clients.slow.total() == sum(not it.done() for it in stalled) * (4 * MIB - 1)
            )
            assert [task.result() for task in stalled if task.done()] == [429] * 3
            monkeypatch.setattr(body_budget, "SLOW_SECONDS", WAIT_SECONDS)
            assert await (await clients.send(8 * MIB)) == 200
            for task in only_announced + stalled:
                task.cancel()

    asyncio.run(main())


def test_an_upload_that_stops_gets_a_408(monkeypatch):
    async def main():
        async with uploads() as clients:
            assert await (await clients.send(1000, missing=1)) == 408

    monkeypatch.setattr(body_budget, "STALL_SECONDS", 0.05)
    asyncio.run(main())


def test_front_processes_share_the_budget_and_a_dead_ones_part_returns():
    shared = SharedNumbers.create(2)
    first, second = BodyBudget(shared, 0), BodyBudget(SharedNumbers(os.dup(shared.descriptor), 2, 1), 0)
    with ExitStack() as stack:
        for budget in [first, second] * 24:
            stack.enter_context(budget.reserve(8 * MIB))
        with pytest.raises(ApiError, match="fill their budget"):
            stack.enter_context(first.reserve(8 * MIB))
        shared.release(1)
        stack.enter_context(first.reserve(8 * MIB))


def test_values_are_counted_outside_strings_wherever_a_slice_ends(monkeypatch):
    source = random.Random(0)
    for _ in range(200):
        texts = [
            "".join(source.choices('\\"[{,a', k=source.randrange(9))) for _ in range(source.randrange(1, 9))
        ]
        body, count = json.dumps([[text] for text in texts]).encode(), 1 + 2 * len(texts)
        monkeypatch.setattr(json_limits, "SLICE_BYTES", source.randrange(1, 9))
        monkeypatch.setattr(json_limits, "MAX_OBJECTS", count)
        check_value_counts(body, 0)
        monkeypatch.setattr(json_limits, "MAX_OBJECTS", count - 1)
        with pytest.raises(ApiError, match="objects, arrays and strings"):
            check_value_counts(body, 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has a context of a million tokens, the least budget for bodies, and room for one running request."""
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "num_hidden_layers": 1}
    folder = write_checkpoint(
        tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=2**20, **sizes
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["专家"])
    tokenizer.save(str(folder / "tokenizer.json"))
    program = (
        "from shunter import cli; import shunter.http.body_budget as it; it.LEAST_BUDGET = 0; cli.main()"
    )
    flags = [
        "--max-model-len",
        2**20,
        "--max-num-seqs",
        1,
        "--max-num-batched-tokens",
        64,
        "--max-waiting-tokens",
        1000,
        "--api-server-count",
        1,
    ]
    with serve(folder, *flags, command=[sys.executable, "-c", program]) as started:
        yield started


def test_the_limits_follow_the_context(server):
    assert server.post("/tokenize", {"prompt": "专家" * 725_000})["count"] == 725_000
    status, error = server.refusal(COMPLETIONS, b"", {"Content-Length": str(32 * MIB + 1)})
    assert (status, str(32 * MIB) in error["message"]) == (413, True)
    for values, cause in ((b"[]," * 600_000, "objects, arrays"), (b"1," * 2_200_000, "2097152 values")):
        status, error = server.refusal(COMPLETIONS, b'{"prompt": [%b1]}' % values)
        assert (status, cause in error["message"]) == (400, True)
    status, error = server.refusal(COMPLETIONS, {"prompt": "a", "max_tokens": 2**20})
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith("This model's maximum context length is 1048576 tokens.")


def test_waiting_requests_have_a_budget_in_tokens_and_one_for_what_else_they_keep(server):
    with ExitStack() as stack:

        def queue(path, body):
            waiting = server.metric("num_requests_waiting")
            stack.enter_context(closing(server.begin(path, body)))
            server.wait_until(num_requests_waiting=waiting + 1)

        # A long prompt keeps its place. A long answer would lose it whenever the front end paused it.
        stack.enter_context(closing(server.begin(COMPLETIONS, {"prompt": [1] * 1_000_000})))
        server.wait_until(num_requests_running=1)
        queue(COMPLETIONS, {"prompt": [1] * 600})
        status, error = server.refusal(COMPLETIONS, {"prompt": [1] * 600})
        assert (status, "max_waiting_tokens is 1000" in error["message"]) == (429, True)
        padded = {"input": "a", "metadata": {"a": "a" * 31 * MIB}}
        for _ in range(3):
            queue("/v1/responses", padded)
        status, error = server.refusal("/v1/responses", b"", {"Content-Length": str(31 * MIB)})
        assert (status, error["code"]) == (429, "body_budget_full")
        queue(COMPLETIONS, {"prompt": [1]})
    server.wait_until_idle()
    assert server.post(COMPLETIONS, {"prompt": [1], "max_tokens": 1, "user": "a" * 31 * MIB})["choices"]


def test_a_refused_body_is_freed_at_once(server):
    def resident():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10

    body = json.dumps({"prompt": "a", "max_tokens": 2**20, "user": "a" * 8 * MIB}).encode()
    before = resident()
    assert {server.refusal(COMPLETIONS, body)[0] for _ in range(24)} == {400}
    assert resident() - before < 128 * MIB
