"""Takes a request from its body's bytes to choices that are ready for the engine."""

import asyncio
from typing import Any

import msgspec

from shunter.api.neutral.adapter import GenerationBody, GenerationRoute, QueryRoute, Reply
from shunter.api.neutral.events import Generation
from shunter.api.neutral.request import GenerationRequest, check_model_name
from shunter.generation.model import Model
from shunter.server.input_processor import grows_only_with_its_text, process_input

# Preparing a body of this size takes about as long as the two wake-ups that a worker thread would cost.
SHORT_BODY_BYTES = 4096


class Preparer:
    """Long work runs on other threads, so that streams keep flowing."""

    def __init__(self, model: Model, name: str) -> None:
        self._model = model
        self._name = name

    async def prepare(
        self, route: GenerationRoute, data: bytes, tenant: str, **identity: Any
    ) -> tuple[Generation, Reply]:
        """`identity` may give the generation's `id` and `created`."""
        if len(data) > SHORT_BODY_BYTES:
            return await asyncio.to_thread(lambda: self._process(*self._parse(route, data), tenant, identity))
        body, request = self._parse(route, data)
        if grows_only_with_its_text(request):
            return self._process(body, request, tenant, identity)
        return await asyncio.to_thread(self._process, body, request, tenant, identity)

    async def answer(self, route: QueryRoute, data: bytes) -> bytes:
        """Returns the JSON body that answers a request which generates nothing."""
        return await asyncio.to_thread(self._answer, route, data)

    def _parse(self, route: GenerationRoute, data: bytes) -> tuple[GenerationBody, GenerationRequest]:
        body = route.parse(data)
        check_model_name(body.model or self._name, [self._name])
        return body, body.to_request()

    def _process(
        self, body: GenerationBody, request: GenerationRequest, tenant: str, identity: dict[str, Any]
    ) -> tuple[Generation, Reply]:
        generation = Generation(
            request=request,
            choices=process_input(request, self._model, tenant),
            model_name=self._name,
            tokenizer=self._model.tokenizer,
            **identity,
        )
        return generation, body.reply(generation)

    def _answer(self, route: QueryRoute, data: bytes) -> bytes:
        body = route.parse(data)
        check_model_name(body.model or self._name, [self._name])
        return msgspec.json.encode(body.answer(self._model))
