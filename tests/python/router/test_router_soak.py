"""Real replicas behind a router, while clients leave and replicas are killed, frozen and restarted."""

import asyncio
import collections
import json
import os
import random
import re
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pytest

from checkpoints import VOCAB_SIZE, write_checkpoint
from serving import COMPLETIONS, WAIT_SECONDS, Server, launch_server, route, serve, wait_for

SEED = int(os.environ.get("SHUNTER_SOAK_SEED", 0))
REQUESTS = int(os.environ.get("SHUNTER_SOAK_REQUESTS", 100_000))
HEALTH_TIMEOUT = 4
OVER_TCP = "--no-enable-peer-memory-handoff"
ONE_PROCESS = ("--api-server-count", 1)  # Its memory is then that of one pid.
ROLES = ("prefill", "decode")
MEMORY_SAMPLES = 10
# libfabric's completion queue is a ring, whose pages become resident over a replica's first 50,000 requests.
COMPLETION_QUEUE_MIB = 12
TINY = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "num_hidden_layers": 1}


@dataclass(frozen=True, kw_only=True)
class Load:
    clients: int
    longest_stem: int
    longest_output: int
    long_share: float  # The other outputs are a twentieth as long.
    longest_stay: float  # A client that leaves does so within this many seconds.
    cache_bytes: dict[str, int]


HEAVY = Load(
    clients=16,
    longest_stem=400,
    longest_output=100,
    long_share=1,
    longest_stay=3,
    cache_bytes={"prefill": 24 * 64 * 2048, "decode": 12 * 64 * 2048},  # Decoders preempt.
)
LIGHT = Load(
    clients=48,
    longest_stem=130,
    longest_output=300,
    long_share=0.1,
    longest_stay=0.3,
    cache_bytes={"prefill": 2**21, "decode": 2**20},
)


@dataclass
class Member:
    role: str
    layout: str
    server: Server | None = None


class Cluster:
    """A restarted replica keeps its port, so the router meets a new process at a known address."""

    def __init__(self, stack, model, layouts, load, health_timeout):
        self.load = load
        self.memory = collections.defaultdict(list)
        self._stack = stack
        self._model = model
        self.preemptions = 0
        self.members = [Member(role, layout) for role in layouts for layout in layouts[role]]
        for member in self.members:
            self._launch(member, port=0)
        flags = [
            flag for one in self.members for flag in (f"--{one.role}", one.server.wait_until_listening().url)
        ]
        self.router = stack.enter_context(route(*flags, "--health-timeout", health_timeout, *ONE_PROCESS))

    def _launch(self, member, port):
        flags = ["--role", member.role, "--port", port, "--transport", "tcp", "--dtype", "float32"]
        flags += ["--kv-cache-memory-bytes", self.load.cache_bytes[member.role], "--shutdown-timeout", 0]
        flags += ["--max-num-batched-tokens", 100, "--cpu-threads", 1]
        member.server = self._stack.enter_context(launch_server(self._model, *flags, *member.layout.split()))

    async def upset(self, member, fault):
        process = member.server.process
        assert process.poll() is None, member.server.log()
        if fault in ("killed", "cut off"):
            self.preemptions += await asyncio.to_thread(member.server.metric, "num_preemptions_total")
            process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGTERM)
            await asyncio.to_thread(process.wait)
            self._launch(member, member.server.port)
            await asyncio.to_thread(member.server.wait_until_listening)
        else:
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(HEALTH_TIMEOUT + 2 if fault == "frozen" else 1)
            process.send_signal(signal.SIGCONT)
        await self.whole(member.role)

    def sample_memory(self):
        for role, server in [("router", self.router), *((one.role, one.server) for one in self.members)]:
            with suppress(OSError, TypeError):  # It is being restarted.
                status = Path(f"/proc/{server.process.pid}/status").read_text()
                resident = int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024
                self.memory[f"{role} {server.process.pid}"].append(round(resident, 1))

    async def whole(self, *roles):
        def is_whole():
            metrics = self.router.fetch("/metrics")[1].decode()
            sizes = collections.Counter(member.role for member in self.members)
            return all(f'{{role="{role}",state="healthy"}} {sizes[role]}.0' in metrics for role in roles)

        await asyncio.to_thread(wait_for, is_whole, "every replica to be healthy")


def draw_requests(source, count, load):
    """Prompts share prefixes, and each has its own seed, so every answer can be known in advance."""
    stems = [source.choices(range(VOCAB_SIZE), k=load.longest_stem) for _ in range(4)]
    return [
        {
            "prompt": source.choice(stems)[: source.randrange(load.longest_stem // source.choice([1, 4]))]
            + source.choices(range(VOCAB_SIZE), k=source.randrange(1, load.longest_stem // 4)),
            "max_tokens": load.longest_output,
            "n": source.choice([1, 1, 1, 2]),
            "temperature": source.choice([0, 1]),
            "frequency_penalty": source.choice([0, 0.5]),
            "seed": seed,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        for seed in range(count)
    ]


async def ask(session, request):
    """Returns each choice's tokens."""
    async with session.post(COMPLETIONS, json=request) as reply:
        answer = await reply.read()
    assert (reply.status, b'{"error"' in answer) == (200, False), answer[-1000:]
    if request.get("stream"):
        assert answer.endswith(b"data: [DONE]\n\n")
        parts = [json.loads(event.removeprefix(b"data: ")) for event in answer.split(b"\n\n")[:-2]]
    else:
        parts = [json.loads(answer)]
    assert len({(part["id"], part["created"]) for part in parts}) == 1
    tokens = [[] for _ in range(request["n"])]
    for part in parts:
        for choice in part["choices"]:
            tokens[choice["index"]] += choice["token_ids"] or []
    return tokens


async def check(session, request, expected, cancel_after):
    """Names how the request ended."""
    try:
        tokens = await asyncio.wait_for(ask(session, request), cancel_after or WAIT_SECONDS)
    except TimeoutError:
        assert cancel_after is not None, f"a request hung: {request}"
        return "abandoned"
    assert tokens == [choice[: request["max_tokens"]] for choice in expected], request
    return "right"


async def soak(cluster, known, source, count, faults):
    """The faults come at even steps through the requests, one at a time for each role."""
    tally, load = collections.Counter(), cluster.load
    upsets = {count * (index + 1) // (len(faults) + 1): fault for index, fault in enumerate(faults)}
    places, mending = asyncio.Semaphore(load.clients), {}

    async def client(*arguments):
        tally[await check(*arguments)] += 1
        places.release()

    async with aiohttp.ClientSession(cluster.router.url) as session:
        await cluster.whole(*ROLES)
        async with asyncio.TaskGroup() as tasks:
            for number in range(count):
                # Waiting ahead of a fault lets the load build up again before it strikes.
                if (coming := upsets.get(number + load.clients)) and coming[0].role in mending:
                    await mending[coming[0].role]
                await places.acquire()
                if number in upsets:
                    member, fault = upsets[number]
                    mending[member.role] = tasks.create_task(cluster.upset(member, fault))
                    tally[f"{member.role} {fault}"] += 1
                if (number + 1) % (count // MEMORY_SAMPLES) == 0:
                    cluster.sample_memory()
                request, expected = source.choice(known)
                longest = load.longest_output // (1 if source.random() < load.long_share else 20)
                varied = {
                    "max_tokens": source.randint(1, longest),
                    "stream": source.random() < 0.5,
                }
                cancel_after = (
                    load.longest_stay * 10 ** source.uniform(-3, 0) if source.random() < 0.2 else None
                )
                tasks.create_task(client(session, request | varied, expected, cancel_after))
        await cluster.whole(*ROLES)
        for request, expected in known[: load.clients]:
            assert await check(session, request, expected, None) == "right"
    return tally


def run_soak(model, combined, layouts, load, *, prompts, count, faults):
    """`faults` has pairs of a replica's number and what happens to it. Returns the tally, and the samples of
    resident MiB of each process that was never killed."""
    source = random.Random(SEED)
    known = [
        (request, [choice["token_ids"] for choice in combined.post(COMPLETIONS, request)["choices"]])
        for request in draw_requests(source, prompts, load)
    ]
    with ExitStack() as stack:
        # On a busy machine, a short timeout would take a replica that is only slow for frozen.
        health_timeout = HEALTH_TIMEOUT if "frozen" in (fault for _, fault in faults) else 30
        cluster = Cluster(stack, model, layouts, load, health_timeout)
        faults = [(cluster.members[number], fault) for number, fault in faults]
        tally = asyncio.run(soak(cluster, known, source, count, faults))
        cluster.router.wait_until(router_requests_running=0, router_requests_waiting=0)
        for member in cluster.members:
            member.server.wait_until_idle()  # This waits until no page is held.
            cluster.preemptions += member.server.metric("num_preemptions_total")
        tally["preemptions"] = int(cluster.preemptions)
        tally["retries"] = int(cluster.router.metric("router_retries_total"))
        tally["resumed"] = int(cluster.router.metric("router_resumed_total"))
    print(dict(sorted(tally.items())))
    assert tally["right"] + tally["abandoned"] == count
    assert tally["abandoned"]
    return tally, {name: sizes for name, sizes in cluster.memory.items() if len(sizes) == MEMORY_SAMPLES}


def test_requests_survive_the_death_of_a_prefiller_and_of_a_decoder(random_model, random_server):
    layouts = {"prefill": ["-tp 2", ""], "decode": ["", f"-tp 2 {OVER_TCP}"]}
    faults = [(0, "killed"), (2, "killed")]
    run_soak(random_model, random_server, layouts, HEAVY, prompts=12, count=90, faults=faults)


@pytest.mark.soak
@pytest.mark.timeout(3000)
def test_two_thousand_requests_get_the_right_tokens_from_replicas_of_many_layouts(
    random_model, random_server
):
    layouts = {"prefill": ["-tp 4", "-dp 2", ""], "decode": ["", f"-tp 2 {OVER_TCP}", "-tp 2 -dp 2"]}
    faults = [
        (number, fault)
        for number in range(6)
        for fault in ("killed", "killed", "cut off", "frozen", "paused")
    ]
    random.Random(SEED).shuffle(faults)
    tally, _ = run_soak(random_model, random_server, layouts, HEAVY, prompts=150, count=2000, faults=faults)
    assert tally["resumed"]
    assert tally["preemptions"]


@pytest.mark.soak
@pytest.mark.timeout(3000)
def test_a_hundred_thousand_requests_get_the_right_tokens_in_flat_memory(tmp_path):
    """The first replica of each role is never killed, so that a leak in it would add up."""
    model = write_checkpoint(tmp_path, "llama", **TINY)
    layouts = {"prefill": ["", ""], "decode": ["", OVER_TCP]}
    source = random.Random(SEED)
    faults = [
        (number, source.choice(["killed", "killed", "cut off"]))
        for _ in range(max(REQUESTS // 3000, 2))
        for number in (1, 3)
    ]
    with serve(model, "--dtype", "float32") as combined:
        tally, memory = run_soak(model, combined, layouts, LIGHT, prompts=200, count=REQUESTS, faults=faults)
    print("Resident MiB:", memory)
    assert tally["resumed"]
    assert len(memory) == 3
    for name, sizes in memory.items():
        allowed = 6 if name.startswith("router") else 6 + COMPLETION_QUEUE_MIB
        assert sizes[-1] < max(sizes[:3]) + allowed, name  # The first samples span the warm-up.
