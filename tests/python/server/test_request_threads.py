"""Where requests are prepared: light ones wait for no heavy one, and work goes with its client."""

import asyncio
import gc
import json
import threading
import tracemalloc

import pytest

from serving import CHAT, COMPLETIONS, WAIT_SECONDS, wait_for
from shunter.api.registry import APIS
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.http.errors import ApiError
from shunter.http.shared import SharedNumbers
from shunter.server.preparation import lanes
from shunter.server.preparation import preparer as preparer_module
from shunter.server.preparation.input_processor import process_input
from shunter.server.preparation.preparer import SHORT_BODY_BYTES, Preparer
from shunter.text.cancellation import Abandoned, stop_if_abandoned

ROUTES = {route.path: route for api in APIS for route in api.routes}


@pytest.fixture(scope="module")
def model(endless_model):
    return Model(str(endless_model), EngineOptions(device="cpu", max_model_len=1 << 18))


@pytest.fixture
def prepare(model):
    preparer = Preparer(model, "m", SharedNumbers.create())

    def call(body, path=None):
        route = ROUTES[path or (CHAT if "messages" in body else COMPLETIONS)]
        return preparer.prepare(route, json.dumps(body).encode(), "")

    return call


@pytest.fixture
def before_processing(monkeypatch):
    def install(hook):
        def process(request, *arguments, **options):
            hook(request)
            return process_input(request, *arguments, **options)

        monkeypatch.setattr(preparer_module, "process_input", process)

    return install


def chat(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("body", "is_quick"),
    [
        ({"prompt": "Hello"}, True),
        ({"prompt": [1, 2, 3]}, True),
        ({"prompt": "a" * SHORT_BODY_BYTES}, False),
        ({"prompt": ["a", "b"]}, False),
        ({"prompt": "Hello", "n": 100}, False),
        ({"prompt": "Hello", "echo": True}, False),
        ({"prompt": "Hello", "response_format": {"type": "json_object"}}, False),
        ({"prompt": "Hello", "structured_outputs": {"regex": "a+"}}, False),
        (chat("<|im_end|>" * 300), False),
        ({"messages": [{"role": "user", "content": "<"}] * 100}, False),
    ],
)
def test_only_quick_work_stays_on_the_event_loop(prepare, before_processing, body, is_quick):
    threads = []
    before_processing(lambda _: threads.append(threading.current_thread()))
    asyncio.run(prepare(body))
    assert {thread is threading.current_thread() for thread in threads} == {is_quick}


@pytest.mark.parametrize(
    "heavy",
    [{"prompt": "a", "user": "a" * 2**21}, {"prompt": "a" * 200_000}, {"prompt": ["a"] * 8, "n": 128}],
)
def test_heavy_requests_delay_no_light_one_and_stop_with_their_clients(prepare, before_processing, heavy):
    started, stopped, release = [], [], threading.Event()

    def hold(request):
        if request.sampling.seed == 1:
            started.append(request)
            assert release.wait(WAIT_SECONDS)
            with pytest.raises(Abandoned):
                stop_if_abandoned()
            stopped.append(request)

    async def main():
        waiting = [asyncio.create_task(prepare(heavy | {"seed": 1})) for _ in range(40)]
        async with asyncio.timeout(WAIT_SECONDS):
            while len(started) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.002)
            await prepare(chat("Hi"))
            await prepare(chat("An agent's turn. " * 4000))
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        release.set()
        await asyncio.gather(prepare(heavy), prepare(heavy))
        async with asyncio.timeout(WAIT_SECONDS):
            while len(stopped) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    before_processing(hold)
    asyncio.run(main())
    assert len(started) == 2


def test_front_processes_divide_the_budgets_for_grammars_and_tokens(model, monkeypatch):
    budgets = []
    monkeypatch.setattr(model.grammars, "limit_memory", budgets.append)
    monkeypatch.setattr(model.tokenizer.cache, "max_bytes", 1 << 30)
    for count in (1, 16):
        Preparer(model, "m", SharedNumbers.create(count))
    assert budgets == [2 << 30, 128 << 20]
    assert model.tokenizer.cache.max_bytes == 256 << 20


def test_a_wait_for_a_thread_has_a_deadline(monkeypatch):
    async def main():
        lane, release = lanes.Lane("sorting", threads=1, max_waiting=1), threading.Event()
        busy = asyncio.create_task(lane.run(release.wait))
        await asyncio.sleep(0)
        monkeypatch.setattr(lanes, "WAIT_SECONDS", 0.01)
        errors = await asyncio.gather(lane.run(int), lane.run(int), return_exceptions=True)
        release.set()
        await busy
        assert all(isinstance(error, ApiError) and "sorting" in error.message for error in errors)
        return [error.status for error in errors]

    assert asyncio.run(main()) == [503, 429]


TOKENS = 40_000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [270] * TOKENS, "n": 16}),
        (COMPLETIONS, {"prompt": "a", "user": "a" * 20 * TOKENS}),
        (CHAT, chat([{"type": "text", "text": "ab"}] * (TOKENS // 4))),
        ("/v1/messages", chat([{"type": "text", "text": "ab"}] * (TOKENS // 4)) | {"max_tokens": 1}),
        ("/v1/responses", {"input": [{"role": "user", "content": "a" * 10}] * (TOKENS // 25)}),
    ],
    ids=range(5),
)
def test_a_prepared_request_keeps_only_its_tokens_and_those_once(prepare, model, monkeypatch, path, body):
    monkeypatch.setattr(model.tokenizer.cache, "max_bytes", 0)
    asyncio.run(prepare({"model": "m"} | body, path))  # What the process sets up once must not count.
    tracemalloc.start()
    try:
        generation, _reply = asyncio.run(prepare({"model": "m"} | body, path))

        def keeps_little():
            gc.collect()
            return tracemalloc.get_traced_memory()[0] < 4 * len(generation.choices[0].prompt) + 200_000

        wait_for(keeps_little, "the lane's thread to drop the body")
    finally:
        tracemalloc.stop()
