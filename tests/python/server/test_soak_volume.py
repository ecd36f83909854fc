"""Many streams at once, and many requests of every kind."""

import asyncio
import json
import re
import resource
from pathlib import Path

import aiohttp
import pytest

from checkpoints import write_checkpoint
from serving import CHAT, COMPLETIONS, serve
from tool_call_texts import WEATHER

STREAMS = 1000
REQUESTS = 20_000
TINY = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "num_hidden_layers": 1}

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    model = write_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", **TINY)
    flags = ["--max-num-seqs", STREAMS, "--kv-cache-memory-bytes", 64 << 20, "--tool-call-parser", "hermes"]
    with serve(model, *flags) as running:
        yield running


def session_for(server):
    return aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0))


def test_a_thousand_streams_are_open_at_once_and_all_complete(server):
    async def stream(session, all_begun, number):
        body = {"prompt": [number % 256], "max_tokens": 200, "ignore_eos": True, "stream": True}
        async with session.post(COMPLETIONS, json=body) as reply:
            first = await reply.content.readline()
            await all_begun.wait()
            return first + await reply.read()

    async def run():
        all_begun = asyncio.Barrier(STREAMS)
        async with session_for(server) as session:
            return await asyncio.gather(*(stream(session, all_begun, number) for number in range(STREAMS)))

    for events in asyncio.run(run()):
        assert (events.count(b"data: {"), events.endswith(b"data: [DONE]\n\n")) == (200, True)
    server.wait_until_idle()


def request_number(number):
    """No two have the same prompt or schema, so a cache without a bound would show."""
    # Of few distinct words: the tokenizer's cache of them would take the whole run to reach its bound.
    name = " ".join(str(number))
    chat = {"messages": [{"role": "user", "content": f"Train {name}?"}], "max_tokens": 4}
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [None, name]}}}
    return [
        (CHAT, chat | {"stream": True}, 200),
        (CHAT, chat | {"response_format": schema}, 200),
        (CHAT, chat | {"tools": [WEATHER], "tool_choice": "required", "stream": True}, 200),
        (COMPLETIONS, {"prompt": name, "echo": True, "logprobs": 5, "max_tokens": 2, "n": 2}, 200),
        ("/tokenize", chat, 200),
        (CHAT, chat | {"temperature": -number}, 400),
    ][number % 6]


def test_memory_stays_flat_over_twenty_thousand_requests(server):
    async def client(session, numbers):
        for number in numbers:
            path, body, status = request_number(number)
            async with session.post(path, data=json.dumps(body)) as reply:
                answer = await reply.read()
                assert (reply.status, b'{"error"' in answer) == (status, status != 200), answer

    async def clients(numbers):
        async with session_for(server) as session:
            await asyncio.gather(*(client(session, numbers) for _ in range(32)))

    def resident_after(numbers):
        asyncio.run(clients(numbers))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024

    step = REQUESTS // 5
    starts = range(0, REQUESTS + step, step)  # The first batch warms it up.
    sizes = [resident_after(iter(range(start, start + step))) for start in starts]
    print("Resident MiB:", [round(size, 1) for size in sizes])
    assert sizes[-1] < sizes[0] + 8
    server.wait_until_idle()
