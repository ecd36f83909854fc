"""Takes a request to a decoder, and to another if that one fails before the client has heard anything."""

import asyncio

from shunter.router.admission import Admission, Place
from shunter.router.answer import Answer
from shunter.router.client import Client
from shunter.router.failures import Refused, ReplicaError, final_error, out_of_attempts
from shunter.router.fills import Fills
from shunter.router.fleet import Fleet
from shunter.router.metrics import Metrics
from shunter.server.errors import REQUEST_FAILED
from shunter.server.protocol import PREFIX, TENANT_HEADER, End, Events, Order, read_frame

# Any other status is about the request, or follows the decoder's long wait for a prefill.
WORTH_RETRYING = (429, 500, 503)


def _worth_retrying(failure: ReplicaError) -> ReplicaError:
    """Raises the decoder's own error if another would give the same."""
    if isinstance(failure, Refused) and (
        failure.error.status not in WORTH_RETRYING or failure.code == REQUEST_FAILED
    ):
        raise failure.error from None
    return failure


class Relay:
    def __init__(self, fleet: Fleet, admission: Admission, client: Client, metrics: Metrics) -> None:
        self.last_fills: set[asyncio.Task[None]] = set()  # Of requests that have ended.
        self._fleet = fleet
        self._admission = admission
        self._client = client
        self._metrics = metrics

    async def run(self, path: str, body: bytes, tenant: str, answer: Answer) -> End:
        """Writes all but the end to `answer`. Raises ApiError or ClientLeft."""
        failures: list[ReplicaError] = []
        tried: set[str] = set()
        while True:
            async with self._admission.place(tried) as place:
                tried.add(place.decoder.status.instance)
                try:
                    return await self._attempt(place, path, body, tenant, answer)
                except ReplicaError as failure:
                    failures.append(_worth_retrying(failure))
            if answer.begun or out_of_attempts(failures) or not self._has_another(tried):
                raise final_error("decode", failures)
            self._metrics.retries["decode"].inc()

    async def ask(self, path: str, body: bytes) -> bytes:
        """For a route that generates nothing, and so needs no place in a batch. Raises ApiError."""
        self._fleet.check_usable()
        failures: list[ReplicaError] = []
        for decoder in sorted(self._fleet.decoders, key=lambda decoder: decoder.load.total):
            try:
                async with self._client.post(decoder, PREFIX + path, body) as answer:
                    return await answer.read()
            except ReplicaError as failure:
                failures.append(_worth_retrying(failure))
            if out_of_attempts(failures):
                break
        raise final_error("decode", failures)

    def _has_another(self, tried: set[str]) -> bool:
        return any(decoder.status.instance not in tried for decoder in self._fleet.decoders)

    async def _attempt(self, place: Place, path: str, body: bytes, tenant: str, answer: Answer) -> End:
        fills = Fills(place.decoder, self._fleet, self._client, self._metrics)
        call = self._client.post(place.decoder, PREFIX + path, body, {TENANT_HEADER: tenant})
        try:
            async with fills.waiting.block(), call as frames:
                while not isinstance(frame := await read_frame(frames), End):
                    if isinstance(frame, Events):
                        if frame.data:
                            answer.write(frame.data)
                    elif isinstance(frame, Order):
                        place.holds(frame.sequence)
                        fills.start(frame)
                    else:
                        raise self._client.refusal(place.decoder, frame.status, frame.body)
        except BaseException:
            fills.end()
            raise
        # A short answer can end before the prefiller has said that it is done. Hanging up would be a cancel.
        fills.end(grace=self._client.patience)
        for task in fills.tasks:
            self.last_fills.add(task)
            task.add_done_callback(self.last_fills.discard)
        return frame
