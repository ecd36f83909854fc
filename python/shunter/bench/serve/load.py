"""Sends each request of a workload at its time."""

import asyncio

from shunter._core import Error
from shunter.bench.serve.client import Client, open_session
from shunter.bench.serve.endpoint import Endpoint
from shunter.bench.serve.outcome import Outcome, Run
from shunter.bench.serve.workload import Request, Workload

LAG_PROBE_SECONDS = 0.01


async def apply_load(endpoint: Endpoint, model: str, workload: Workload) -> Run:
    async with open_session(endpoint) as session:
        for request in workload.warmups():
            client = Client(session, endpoint, model, workload)
            outcome = await client.send(request, client.begin_conversation())
            if outcome.failure:
                raise Error(f"a warm-up request failed: {outcome.failure}")
        return await _Load(Client(session, endpoint, model, workload), workload).run()


class _Load:
    def __init__(self, client: Client, workload: Workload) -> None:
        self._client = client
        self._workload = workload
        self._outcomes: list[Outcome] = []
        self._lag = 0.0

    async def run(self) -> Run:
        async with asyncio.TaskGroup() as tasks:
            endless = [tasks.create_task(self._send_long(tasks)), tasks.create_task(self._watch_lag())]
            await self._send_ordinary()
            for task in endless:
                task.cancel()
        return Run(sorted(self._outcomes, key=lambda outcome: outcome.sent), self._lag)

    async def _send_ordinary(self) -> None:
        slots = asyncio.Semaphore(self._workload.max_concurrency or self._workload.num_prompts)
        async with asyncio.TaskGroup() as tasks:
            for request in self._workload.ordinary():
                await self._wait_for(request)
                if self._workload.num_turns > 1:
                    tasks.create_task(self._converse(request, slots))
                    continue
                await slots.acquire()
                tasks.create_task(self._send(request)).add_done_callback(lambda _: slots.release())

    async def _converse(self, first: Request, slots: asyncio.Semaphore) -> None:
        """A conversation holds no slot while it pauses, and ends if a turn fails."""
        conversation, turns = self._client.begin_conversation(), self._workload.turns(first)
        for request in turns:
            await asyncio.sleep(request.pause)
            async with slots:
                outcome = await self._client.send(request, conversation, is_last=request is turns[-1])
            self._outcomes.append(outcome)
            if outcome.failure:
                return

    async def _send_long(self, tasks: asyncio.TaskGroup) -> None:
        """Long prompts take no slot, since each would replace a stream that it is meant to disturb."""
        for request in self._workload.long():
            await self._wait_for(request)
            tasks.create_task(self._send(request))

    async def _wait_for(self, request: Request) -> None:
        await asyncio.sleep(max(0, request.arrival - self._client.now()))

    async def _send(self, request: Request) -> None:
        self._outcomes.append(await self._client.send(request, self._client.begin_conversation()))

    async def _watch_lag(self) -> None:
        while True:
            due = self._client.now() + LAG_PROBE_SECONDS
            await asyncio.sleep(LAG_PROBE_SECONDS)
            self._lag = max(self._lag, self._client.now() - due)
