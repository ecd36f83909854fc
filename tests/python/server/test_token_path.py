"""The way from the engine's outputs to a sink, with a stand-in engine and a clock that the test moves."""

import asyncio
import io
import json
import random
import tracemalloc
from contextlib import ExitStack, closing
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from scripted_tokens import TEXT, chat, output, recite
from serving import read_events
from shunter.http.errors import ApiError
from shunter.http.shared import SharedNumbers
from shunter.server import answer_budget, output_processor, write_pacer
from shunter.server.answer_budget import AnswerBudget, Reservation
from shunter.server.buffered_answer import BufferedAnswer
from shunter.server.delivery import TOKENS_PER_FLUSH
from shunter.server.output_processor import OUTPUTS_PER_SLICE, OutputProcessor
from shunter.server.write_pacer import WritePacer

LOGPROBS = {"logprobs": True, "top_logprobs": 2}
LETTER = ord("a")


class Engine:
    def __init__(self):
        self.ids = count()
        self.paused, self.cancelled = set(), set()
        self.pause, self.unpause, self.cancel = self.paused.add, self.paused.remove, self.cancelled.add

    def submit(self, requests):
        return [next(self.ids) for _ in requests]


class Client:
    """A sink, each of whose tokens takes `cost` seconds of the front's clock."""

    def __init__(self, front, delivery, cost):
        self.delivery, self.requests = delivery, sorted(delivery.unfinished)
        self.data, self.tokens, self.writes = b"", 0, 0
        self._front, self._cost = front, cost
        self.ending = asyncio.create_task(delivery.run(self))

    def send(self, data, deltas):
        self.data += data
        self.tokens += len(deltas)
        self.writes += 1
        self._front.now += self._cost * len(deltas)

    def outputs(self, token=LETTER, last=False):
        return [output(token, last=last, request=request) for request in self.requests]


class Front(ExitStack):
    def __init__(self, monkeypatch):
        super().__init__()
        self.now = 1.0
        for module in (output_processor, write_pacer):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.engine, self.budget = Engine(), new_budget()

    def run(self, scenario, max_delay=0.1, cpu_model=False):
        async def main():
            pacer = WritePacer(max_delay, cpu_model=cpu_model)
            self.processor = OutputProcessor(self.engine, Mock(), self.budget, pacer)
            with self:
                await asyncio.wait_for(scenario(), 60)

        asyncio.run(main())

    async def client(self, cost=0.0, stream=True, **fields):
        running = self.processor.running(*chat(stream=stream, **fields), self.now)
        client = Client(self, self.enter_context(running), cost)
        await asyncio.sleep(0)
        return client

    def step(self, clients, seconds=0.005, **token):
        self.now += seconds
        self.processor.process_outputs([one for client in clients for one in client.outputs(**token)])


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def new_budget(ranks=1):
    return AnswerBudget(
        SharedNumbers.create().gauge("answers"), SimpleNamespace(max_num_seqs=256, data_parallel_size=ranks)
    )


@pytest.fixture
def front(monkeypatch):
    return Front(monkeypatch)


def test_a_lone_streams_tokens_leave_in_the_engines_batch(front):
    async def scenario():
        lone = await front.client()
        buffered = [await front.client(stream=False) for _ in range(100)]
        for steps in range(1, 100):
            front.step([lone, *buffered], seconds=1e-5)
            assert lone.tokens == lone.writes == steps

    front.run(scenario)


@pytest.mark.parametrize(
    ("streams", "step", "tokens"),
    [(64, 0.003, 1), (64, 0.01, 1), (256, 0.01, 1), (256, 0.02, 1), (256, 0.02, 4)],
)
def test_no_token_waits_while_there_is_time_to_write_it(front, streams, step, tokens):
    async def scenario():
        clients = [await front.client() for _ in range(streams)]
        for steps in range(1, 101):
            front.step(clients * tokens, step)
            assert {client.tokens for client in clients} == {steps * tokens}

    front.run(scenario)


def test_streams_share_writes_only_while_the_load_lasts(front):
    def writes(clients, step):
        """Those of one client in 100 steps, once the load has settled."""
        for steps in range(150):
            if steps == 50:
                before = clients[0].writes
            front.step(clients, step)
        return clients[0].writes - before

    async def scenario():
        clients = [await front.client() for _ in range(256)]
        assert 12 <= writes(clients, 0.005) <= 13
        assert writes(clients, 0.014) == 100

    front.run(scenario)


def test_slow_writes_count_as_load(front):
    class Slow:
        def flush(self):
            front.now += 100e-6

    pacer, writers, delays = WritePacer(0.1), [Slow() for _ in range(256)], []
    for _ in range(20):
        for writer in writers:
            pacer.add(writer)
        pacer.count(len(writers))
        delays.append(pacer.write(1))
    assert delays[0] is None
    assert delays[-1] > 0


def test_a_failed_stream_gets_each_earlier_token_once(front):
    async def scenario():
        client, *others = [await front.client() for _ in range(256)]
        front.step([client, *others])
        front.step([client] * 200, seconds=0)
        assert client.tokens == 1
        front.processor.close(ApiError(503, "over"))
        assert client.tokens == 201

    front.run(scenario, cpu_model=True)


def test_a_token_that_cannot_be_read_repeats_no_earlier_one(front):
    async def scenario():
        client, *others = [await front.client() for _ in range(256)]
        front.step([client, *others])
        outputs = [*client.outputs(), *client.outputs(token=[]), *client.outputs(last=True)]
        front.processor.process_outputs(outputs)
        with pytest.raises(TypeError):
            await client.ending
        assert client.tokens == 2

    front.run(scenario, cpu_model=True)


def test_many_streams_share_writes_but_no_token_waits_long(front):
    async def scenario():
        clients = [await front.client() for _ in range(256)]
        for steps in range(1, 101):
            front.step(clients)
            assert all(steps - 8 <= client.tokens <= steps for client in clients)
        assert max(client.writes for client in clients) <= 14
        late = await front.client()
        front.step([*clients, late], seconds=0)
        assert late.tokens == 1
        front.step([late], seconds=0, last=True)
        assert late.tokens == 2
        front.now += 1  # No further step comes, so a timer must send the rest.
        await until(lambda: all(client.tokens == 101 for client in clients))

    front.run(scenario, cpu_model=True)


def test_a_stop_string_cancels_its_request_without_waiting_for_a_write(front):
    async def scenario():
        stopping, *others = [await front.client(stop=stop) for stop in ["aaa", *[None] * 255]]
        for _ in range(3):
            front.step([stopping, *others], seconds=0)
        assert (stopping.tokens, others[0].tokens) == (3, 1)
        assert front.engine.cancelled == set(stopping.requests)
        front.processor.close(ApiError(503, "over"))
        assert others[0].tokens == 3

    front.run(scenario, cpu_model=True)


def test_with_no_delay_allowed_every_token_leaves_at_once(front):
    async def scenario():
        clients = [await front.client() for _ in range(256)]
        for _ in range(5):
            front.step(clients, seconds=0)
        assert {client.writes for client in clients} == {5}

    front.run(scenario, max_delay=0, cpu_model=True)


def test_a_full_sink_pauses_only_its_own_request_and_resumes_in_slices(front):
    async def scenario():
        slow, other = await front.client(cost=1e-4, n=2), await front.client()
        slow.delivery.pause()
        assert front.engine.paused == set(slow.requests)
        for _ in range(1000):  # These were on their way.
            front.step([slow, other])
        assert (slow.tokens, other.tokens) == (0, 1000)
        slow.delivery.unpause()
        while slow.tokens < 2000:
            before = slow.tokens, other.tokens
            front.step([other])
            front.step([])
            assert slow.tokens - before[0] <= 2 * TOKENS_PER_FLUSH
            assert other.tokens == before[1] + 1
        assert not front.engine.paused

    front.run(scenario)


def test_a_request_that_outruns_the_front_waits_and_comes_whole(front):
    async def scenario():
        heavy, light = await front.client(cost=2e-4, n=128), await front.client()
        made = 0
        while made < 100:
            if not front.engine.paused:
                made += 1
                front.step([heavy, heavy] if made < 100 else [heavy], last=made == 100)
            assert len(heavy.delivery.backlog) <= 128 * 8
            front.step([light])
            assert not front.engine.paused.intersection(light.requests)
        assert (await heavy.ending).endswith(b"[DONE]\n\n")
        assert heavy.tokens == 128 * 199

    front.run(scenario)


def test_a_large_batch_is_read_in_slices_while_the_engine_keeps_the_next(front):
    async def scenario():
        client = await front.client()
        front.processor.process_outputs(client.outputs() * (3 * OUTPUTS_PER_SLICE))
        assert (client.tokens, front.processor.is_behind) == (OUTPUTS_PER_SLICE, True)
        await until(lambda: not front.processor.is_behind)
        assert client.tokens == 3 * OUTPUTS_PER_SLICE

    front.run(scenario)


def test_the_event_that_repeats_a_long_prompt_is_encoded_on_a_thread(front):
    async def scenario():
        long = await front.client(prompt=range(2**20 + 1), return_token_ids=True)
        other = await front.client()
        front.step([long, other])
        front.step([long, other], last=True, seconds=1)
        assert (long.tokens, other.tokens) == (0, 2)
        await long.ending
        opening, *tokens = read_events(io.BytesIO(long.data))
        assert len(opening["prompt_token_ids"]) == 2**20 + 1
        assert [chunk["choices"][0]["finish_reason"] for chunk in tokens] == [None, "length"]

    front.run(scenario)


def test_a_sink_that_raises_fails_only_its_own_request(front):
    async def scenario():
        broken, other = await front.client(), await front.client()
        broken.send = Mock(side_effect=ValueError("broken"))
        front.step([broken, other])
        with pytest.raises(ValueError, match="broken"):
            await broken.ending
        assert other.tokens == 1

    front.run(scenario)
    assert front.engine.cancelled == {0, 1}


@pytest.mark.parametrize("seed", range(10))
def test_answers_are_the_same_however_steps_and_pauses_fall(front, seed):
    source = random.Random(seed)

    async def scenario():
        clients = {await front.client(stream=bool(at % 2), n=1 + at // 3, **LOGPROBS): 0 for at in range(6)}
        while unfinished := [client for client, place in clients.items() if place < len(TEXT)]:
            client = source.choice(unfinished)
            source.choice([client.delivery.pause, client.delivery.unpause])()
            clients[client] += 1
            last = clients[client] == len(TEXT)
            front.step([client], source.random() / 1000, token=TEXT[clients[client] - 1], last=last)
            if source.random() < 0.1:
                await asyncio.sleep(0)
        for client in clients:
            client.delivery.unpause()
            reply, deltas = recite(stream=client.delivery.streamed, n=len(client.requests), **LOGPROBS)
            ending = await client.ending
            if client.delivery.streamed:
                assert client.data + ending == reply.events(deltas) + reply.last_events()
                assert list(read_events(io.BytesIO(ending))) == ["[DONE]"]
            else:
                assert (client.data, client.tokens, ending) == (b"", len(deltas), reply.whole(deltas))

    front.run(scenario)
    assert front.budget.held.total() == 0


def test_a_resumed_answer_submits_only_its_unfinished_choices(front):
    async def scenario():
        generation, reply = chat(n=2)
        first, second = generation.choices
        earlier = [first.advance(output(ord("x"), last=True))]
        earlier += [second.advance(output(token)) for token in b"0123456789" * 20]
        with front.processor.running(generation, reply, front.now, earlier) as delivery:
            client = Client(front, delivery, 0)
            assert len(client.requests) == 1
            front.step([client], last=True)
            choices = json.loads(await client.ending)["choices"]
        assert [choice["message"]["content"] for choice in choices] == ["x", "0123456789" * 20 + "a"]

    front.run(scenario)


def test_a_waiting_answer_takes_a_few_dozen_bytes_a_token():
    generation, _ = chat()
    answer, choice = BufferedAnswer(generation, Reservation(new_budget(), generation)), generation.choices[0]
    answer.extend([choice.advance(output(token)) for token in b"<think>"])
    tracemalloc.start()
    for _ in range(100):
        answer.extend([choice.advance(output(LETTER)) for _ in range(32)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40 * 3200


def test_the_budgets_admit_what_users_bring_and_refuse_the_rest_at_once():
    budget = new_budget(ranks=16)

    def admit(**fields):
        return Reservation(budget, chat(**fields)[0])

    large = {"n": 16, "max_tokens": 32_768, "logprobs": True, "top_logprobs": 20}
    for _ in range(100):
        admit(n=8, max_tokens=2**20)
        admit(**large)
    with pytest.raises(ApiError, match="limit of 1073741824") as refusal:
        admit(**large | {"n": 128})
    assert refusal.value.status == 400

    certain = [admit(**large, ignore_eos=True) for _ in range(4)]
    with pytest.raises(ApiError, match="in all") as refusal:
        admit(**large, ignore_eos=True)
    assert refusal.value.status == 429
    certain[0].close()
    admit(**large, ignore_eos=True)
    with pytest.raises(ApiError, match="in all"):
        admit(prompt=range(500_000), prompt_logprobs=5)
    admit(**large | {"n": 128}, ignore_eos=True, stream=True)


@pytest.mark.parametrize(("limit", "status"), [("MAX_ANSWER_BYTES", 400), ("total", 429)])
def test_an_answer_of_unknown_length_fails_when_it_grows_past_a_budget(front, monkeypatch, limit, status):
    if limit == "total":
        front.budget.limit = 10_000
    else:
        monkeypatch.setattr(answer_budget, limit, 10_000)

    async def scenario():
        with closing(front):
            client = await front.client(stream=False, **LOGPROBS)
            for _ in range(500):
                front.step([client])
            with pytest.raises(ApiError, match="limit of 10000") as refusal:
                await client.ending
        assert refusal.value.status == status

    front.run(scenario)
    assert (front.engine.cancelled, front.budget.held.total()) == ({0}, 0)
