"""Forwards a request to a decoder, and to another if that one fails before the client has got any data."""

import asyncio

from shunter.http.errors import REQUEST_FAILED
from shunter.http.protocol import PREFIX, TENANT_HEADER, End, Events, PrefillRequest, read_frame
from shunter.router.admission import Admission, Slot
from shunter.router.client_response import ClientResponse
from shunter.router.failures import Refused, ReplicaError, final_error, out_of_attempts
from shunter.router.metrics import Metrics
from shunter.router.prefill_dispatcher import PrefillDispatcher
from shunter.router.replica_client import ReplicaClient
from shunter.router.replica_pool import ReplicaPool

# Any other status is about the request, or follows the decoder's long wait for a prefill.
WORTH_RETRYING = (429, 500, 503)


def _worth_retrying(failure: ReplicaError) -> ReplicaError:
    """Returns `failure`, or raises the decoder's own error if another decoder would give the same."""
    if isinstance(failure, Refused) and (
        failure.error.status not in WORTH_RETRYING or failure.error.code == REQUEST_FAILED
    ):
        raise failure.error from None
    return failure


class Proxy:
    def __init__(
        self, pool: ReplicaPool, admission: Admission, client: ReplicaClient, metrics: Metrics
    ) -> None:
        # These are calls to prefillers that have outlived their client's request.
        self.lingering_prefills: set[asyncio.Task[None]] = set()
        self._pool = pool
        self._admission = admission
        self._client = client
        self._metrics = metrics

    async def generate(self, path: str, body: bytes, tenant: str, response: ClientResponse) -> End:
        """Writes the stream to `response` and returns its End. Raises ApiError or ClientDisconnected."""
        failures: list[ReplicaError] = []
        tried: set[str] = set()
        while True:
            async with self._admission.slot(tried) as slot:
                tried.add(slot.decoder.status.instance)
                try:
                    return await self._attempt(slot, path, body, tenant, response)
                except ReplicaError as failure:
                    failures.append(_worth_retrying(failure))
            if response.started or out_of_attempts(failures) or not self._has_another(tried):
                raise final_error("decode", failures)
            self._metrics.retries["decode"].inc()

    async def query(self, path: str, body: bytes) -> bytes:
        """Forwards a request that generates nothing, and so needs no slot in a batch. Raises ApiError."""
        self._pool.check_usable()
        failures: list[ReplicaError] = []
        for decoder in sorted(self._pool.decoders, key=lambda decoder: decoder.load.total):
            try:
                async with self._client.post(decoder, PREFIX + path, body) as answer:
                    return await answer.read()
            except ReplicaError as failure:
                failures.append(_worth_retrying(failure))
            if out_of_attempts(failures):
                break
        raise final_error("decode", failures)

    def _has_another(self, tried: set[str]) -> bool:
        return any(decoder.status.instance not in tried for decoder in self._pool.decoders)

    async def _attempt(
        self, slot: Slot, path: str, body: bytes, tenant: str, response: ClientResponse
    ) -> End:
        prefills = PrefillDispatcher(slot.decoder, self._pool, self._client, self._metrics)
        call = self._client.post(slot.decoder, PREFIX + path, body, {TENANT_HEADER: tenant})
        try:
            async with prefills.waiting.block(), call as frames:
                while not isinstance(frame := await read_frame(frames), End):
                    if isinstance(frame, Events):
                        if frame.data:
                            response.write(frame.data)
                    elif isinstance(frame, PrefillRequest):
                        slot.add_sequence(frame.sequence)
                        prefills.start(frame)
                    else:
                        raise self._client.refusal(slot.decoder, frame.status, frame.body)
        except BaseException:
            prefills.end()
            raise
        # A short output can end before the prefiller has reported, and disconnecting would cancel its work.
        prefills.end(grace=self._client.timeout)
        for task in prefills.tasks:
            self.lingering_prefills.add(task)
            task.add_done_callback(self.lingering_prefills.discard)
        return frame
