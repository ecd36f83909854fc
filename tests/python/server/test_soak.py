"""Minutes of random requests and disconnects, against a KV cache that holds a few of them."""

import asyncio
import collections
import json
import os
import random
import re
import time
from pathlib import Path

import aiohttp
import pytest

from checkpoints import VOCAB_SIZE, write_checkpoint
from serving import serve

SECONDS = float(os.environ.get("SHUNTER_SOAK_SECONDS", 300))
CLIENTS = 24
LONGEST_OUTPUT = 120
KV_BYTES = 24 * 64 * 2048  # 24 pages in float32.

pytestmark = [pytest.mark.soak, pytest.mark.timeout(SECONDS + 600)]


def draw_requests(source, count):
    """Prompts share prefixes, and each has its own seed, so every answer can be known in advance."""
    stems = [source.choices(range(VOCAB_SIZE), k=400) for _ in range(4)]
    return [
        {
            "model": "m",
            "prompt": source.choice(stems)[: source.randrange(400)]
            + source.choices(range(VOCAB_SIZE), k=source.randrange(1, 100)),
            "max_tokens": LONGEST_OUTPUT,
            "temperature": source.choice([0, 1]),
            "top_k": source.choice([0, 20]),
            "frequency_penalty": source.choice([0, 0.5]),
            "seed": seed,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        for seed in range(count)
    ]


async def tokens_of(session, request):
    async with session.post("/v1/completions", json=request) as reply:
        assert reply.status == 200, await reply.text()
        if not request.get("stream"):
            return (await reply.json())["choices"][0]["token_ids"]
        events = [line[6:] async for line in reply.content if line.startswith(b"data: {")]
        return [token for event in events for token in json.loads(event)["choices"][0]["token_ids"] or []]


async def client(session, source, known, end, tally):
    while time.monotonic() < end:
        request, expected = source.choice(known)
        length = source.randint(1, LONGEST_OUTPUT)
        request = request | {"max_tokens": length, "stream": source.random() < 0.5}
        if source.random() < 0.05:
            async with session.post("/v1/completions", json=request | {"max_tokens": 5000}) as reply:
                assert reply.status == 400
            tally["refused"] += 1
            continue
        timeout = 10 ** source.uniform(-3, 0.5) if source.random() < 0.4 else None
        try:
            assert await asyncio.wait_for(tokens_of(session, request), timeout) == expected[:length]
            tally["answered"] += 1
        except TimeoutError:
            assert timeout is not None
            tally["abandoned"] += 1


async def metric(session, name):
    async with session.get("/metrics") as reply:
        return float(re.search(rf"^shunter:{name}\S* (\S+)$", await reply.text(), re.MULTILINE)[1])


def footprint(pid):
    """Allocated MiB, and open descriptors. Resident memory would also grow as a transport's rings fill."""
    allocated = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
    return allocated, len(list(Path(f"/proc/{pid}/fd").iterdir()))


async def soak(url, pid):
    source, tally = random.Random(0), collections.Counter()
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=120)) as session:
        known = [(request, await tokens_of(session, request)) for request in draw_requests(source, 60)]
        footprints = []
        for share in (0.2, 0.8):
            end = time.monotonic() + share * SECONDS
            await asyncio.gather(*(client(session, source, known, end, tally) for _ in range(CLIENTS)))
            await asyncio.sleep(1)
            for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
                assert await metric(session, gauge) == 0, gauge
            footprints.append(footprint(pid))
        for counter in ("num_preemptions_total", "prefix_cache_hits_total"):
            tally[counter] = await metric(session, counter)
    print(dict(tally), "MiB and descriptors:", footprints)
    assert len(tally) == 5
    assert all(tally.values())
    (early_memory, early_files), (memory, files) = footprints
    assert memory < early_memory + 16
    assert files <= early_files + CLIENTS


@pytest.mark.parametrize("layout", ["", "-tp 2 -dp 2 --ranks-per-node 2 --transport tcp"])
def test_random_load_gives_the_answers_of_an_idle_server_and_leaks_nothing(tmp_path, layout):
    flags = ["--dtype", "float32", "--kv-cache-memory-bytes", KV_BYTES, *layout.split()]
    with serve(write_checkpoint(tmp_path), *flags, "--max-num-batched-tokens", 100) as server:
        asyncio.run(soak(f"http://127.0.0.1:{server.port}", server.process.pid))
