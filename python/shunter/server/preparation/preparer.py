"""Takes a request from its body's bytes to choices that are ready for the engine.

Work waits only behind work of about its own size, in lanes of a few threads each. Apart from the event loop
they share just the GIL, which none holds for long.
"""

import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from shunter.api.neutral.adapter import GenerationBody, GenerationRoute, QueryBody, QueryRoute, Reply
from shunter.api.neutral.events import Generation
from shunter.api.neutral.request import Conversation, GenerationRequest, check_model_name
from shunter.generation.model import Model
from shunter.generation.structured_output import GrammarKey, NotCompiled
from shunter.http.body_budget import BYTES_PER_TOKEN, BodyBudget
from shunter.http.json_limits import check_value_counts
from shunter.http.shared import SharedNumbers
from shunter.server.preparation.grammar_loader import GrammarLoader
from shunter.server.preparation.input_processor import choice_count, grows_only_with_its_text, process_input
from shunter.server.preparation.lanes import Lane

# Preparing a body of this size takes about as long as the two wake-ups that a worker thread would cost.
SHORT_BODY_BYTES = 4096
PARSED_ON_LOOP_BYTES = 16 << 10  # Parsing this much takes tens of microseconds.
CHOICE_BYTES = 512  # Making one choice costs about as much as preparing this much of a body.
# Each lane takes requests up to a size in bytes, and has a number of threads.
LANES = ((16 << 10, 2), (128 << 10, 4), (1 << 20, 2), (sys.maxsize, 2))
MAX_WAITING = 8192  # For each lane, over all front processes.
UNCOUNTED_BYTES = 128 << 10  # A prepared request may keep this much of its body without counting.
# The budget for compiled grammars, over all front processes.
GRAMMAR_BYTES_PER_SEQUENCE = 2 << 20
LEAST_GRAMMAR_BYTES = 2 << 30
# The event loop waits this long for the GIL when a thread has it. Python's default is 5 ms.
GIL_SWITCH_SECONDS = 0.001

Body = TypeVar("Body", bound=GenerationBody | QueryBody)
Prepared = tuple[Generation, Reply]


class Preparer:
    """Its coroutines run on the event loop. Cancelling one drops its work."""

    def __init__(self, model: Model, name: str, shared: SharedNumbers, aliases: Sequence[str] = ()) -> None:
        self.bodies = BodyBudget(shared, model.info.max_model_len)
        self._model = model
        self._name = name
        self._names = [name, *aliases]
        waiting = -(-MAX_WAITING // shared.process_count)
        self._lanes = {size: Lane("preparing requests of this size", count, waiting) for size, count in LANES}
        if model.tokenizer is not None:
            model.tokenizer.cache.share(shared.process_count)
        self._grammars = None
        if model.grammars is not None:
            sequences = model.info.max_num_seqs * model.info.data_parallel_size
            budget = max(LEAST_GRAMMAR_BYTES, GRAMMAR_BYTES_PER_SEQUENCE * sequences)
            model.grammars.limit_memory(budget // shared.process_count)
            model.grammars.index_vocabulary()  # Later, this would stop every stream for a moment.
            self._grammars = GrammarLoader(model.grammars, shared.process_count)
        sys.setswitchinterval(GIL_SWITCH_SECONDS)

    @asynccontextmanager
    async def prepared(
        self, route: GenerationRoute, request: web.Request, tenant: str
    ) -> AsyncIterator[Prepared]:
        """Reads and prepares a request, which must be over when the block ends."""
        async with self.bodies.read(request) as data:
            size, (generation, reply) = len(data), await self.prepare(route, data, tenant)
        del data
        with self.reserve_surplus(size, generation):
            yield generation, reply

    def reserve_surplus(self, body_bytes: int, generation: Generation) -> AbstractContextManager[None]:
        """From here on, the engine's budgets count a request's tokens. But a reply may keep what it repeats,
        such as `metadata`, so a body that is far larger than its prompts stays in the budget."""
        surplus = body_bytes - UNCOUNTED_BYTES
        if surplus > 0:
            surplus -= BYTES_PER_TOKEN * generation.usage().prompt_tokens
        return self.bodies.reserve(surplus) if surplus > 0 else nullcontext()

    async def read_and_answer(self, route: QueryRoute, request: web.Request) -> bytes:
        async with self.bodies.read(request) as data:
            return await self.answer(route, data)

    async def prepare(self, route: GenerationRoute, data: bytes, tenant: str, **identity: Any) -> Prepared:
        """The caller counts `data` in `bodies`. `identity` may give the generation's `id` and `created`."""
        parse = partial(self._parse_generation, route, data)
        process = partial(self._process, tenant=tenant, identity=identity)
        held = []
        while isinstance(result := await self._attempt(len(data), parse, process), GrammarKey):
            # Only the body's bytes wait for a grammar, since those are what the budget counts.
            assert self._grammars is not None
            held.append(await self._grammars.load(result))
        return result

    async def answer(self, route: QueryRoute, data: bytes) -> bytes:
        """Returns the JSON body that answers a request which generates nothing."""
        lane = self._lane(len(data))
        return await lane.run(lambda: msgspec.json.encode(self._parse(route.parse, data).answer(self._model)))

    async def _attempt(
        self,
        size: int,
        parse: Callable[[], tuple[GenerationBody, GenerationRequest]],
        process: Callable[[GenerationBody, GenerationRequest], Prepared | GrammarKey],
    ) -> Prepared | GrammarKey:
        if size > PARSED_ON_LOOP_BYTES:
            return await self._lane(size).run(lambda: process(*parse()))
        body, request = parse()
        if size <= SHORT_BODY_BYTES and grows_only_with_its_text(request):
            return process(body, request)
        lane = self._lane(size + CHOICE_BYTES * (choice_count(request) - 1))
        return await lane.run(partial(process, body, request))

    def _lane(self, size: int) -> Lane:
        return next(lane for most, lane in self._lanes.items() if size <= most)

    def _parse(self, parse: Callable[[bytes], Body], data: bytes) -> Body:
        check_value_counts(data, self._model.info.max_model_len)
        body = parse(data)
        check_model_name(body.model or self._name, self._names)
        return body

    def _parse_generation(
        self, route: GenerationRoute, data: bytes
    ) -> tuple[GenerationBody, GenerationRequest]:
        body = self._parse(route.parse, data)
        return body, body.to_request()

    def _process(
        self, body: GenerationBody, request: GenerationRequest, *, tenant: str, identity: dict[str, Any]
    ) -> Prepared | GrammarKey:
        """Returns the key of a grammar that must be compiled first."""
        try:
            choices = process_input(request, self._model, tenant, cached_grammars_only=True)
        except NotCompiled as missing:
            return missing.key
        generation = Generation(
            request=_without_input(request),
            choices=choices,
            model_name=self._name,
            tokenizer=self._model.tokenizer,
            max_model_len=self._model.info.max_model_len,
            **identity,
        )
        return generation, body.reply(generation)


def _without_input(request: GenerationRequest) -> GenerationRequest:
    """The choices hold all that is needed of the input, in a tenth of the memory."""
    emptied = Conversation(messages=()) if isinstance(request.input, Conversation) else ()
    return replace(request, input=emptied, schema=None, structured_outputs=None)
