"""Forwards a request to a decoder, and to another if that one fails, from the tokens that it had made."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from shunter.http.errors import ApiError
from shunter.http.protocol import (
    PREFIX,
    Accepted,
    BodyPart,
    End,
    Generate,
    Pause,
    PrefillRequest,
    Prepared,
    Proceed,
    Received,
    Unpause,
)
from shunter.http.request_log import current_record
from shunter.router.admission import Admission, Slot
from shunter.router.affinity import local_prefill_limit
from shunter.router.body_hints import NO_HINT, BodyHints, Hint
from shunter.router.client_response import ClientResponse
from shunter.router.journal_budget import JournalBudget
from shunter.router.metrics import Metrics
from shunter.router.options import RouterOptions
from shunter.router.prefill_dispatcher import PrefillDispatcher
from shunter.router.recovery import STRIKES_FOR_QUARANTINE, Recovery, worth_retrying
from shunter.router.replicas.failures import (
    ReplicaError,
    backoff_seconds,
    describe,
    final_error,
    is_full,
    out_of_attempts,
)
from shunter.router.replicas.replica_client import ReplicaClient
from shunter.router.replicas.replica_link import Call
from shunter.router.replicas.replica_pool import ReplicaPool
from shunter.router.suspects import Suspects


@dataclass(frozen=True)
class ClientRequest:
    path: str
    body: bytes
    tenant: str
    response: ClientResponse


class Proxy:
    def __init__(
        self,
        pool: ReplicaPool,
        admission: Admission,
        client: ReplicaClient,
        metrics: Metrics,
        suspects: Suspects,
        hints: BodyHints,
        journals: JournalBudget,
        options: RouterOptions,
    ) -> None:
        # These are calls to prefillers that have outlived their client's request.
        self.lingering_prefills: set[asyncio.Task[None]] = set()
        self._pool = pool
        self._admission = admission
        self._client = client
        self._metrics = metrics
        self._resume_timeout = options.resume_timeout
        self._max_local_prefill_tokens = options.max_local_prefill_tokens
        self._suspects = suspects
        self._hints = hints
        self._journals = journals

    async def generate(self, request: ClientRequest) -> End:
        """Writes the stream to the request's response, and returns its End. Raises ApiError."""
        recovery = Recovery(self._resume_timeout, self._suspects.check(request.tenant, request.body))
        try:
            with self._journals.keeping(recovery):
                while (end := await self._try_once(request, recovery)) is None:
                    if not recovery.is_resuming and not self._has_another(recovery.tried):
                        raise final_error("decode", recovery.failures)
                    if recovery.is_resuming and is_full(recovery.failures[-1]):
                        await asyncio.sleep(backoff_seconds(len(recovery.failures)))
                    self._metrics.retries["decode"].add()
        except ApiError as error:
            if recovery.strikes >= STRIKES_FOR_QUARANTINE and error.status >= 500:
                self._suspects.add(request.tenant, request.body, recovery.strikes)
            if error.code == "queue_timeout" and recovery.failures:
                message = f"decode failed: {describe(recovery.failures)}; then {error}"
                raise ApiError(503, message, code="decode_failed") from None
            raise
        return end

    async def query(self, path: str, body: bytes) -> bytes:
        """Forwards a request that generates nothing, and so needs no slot in a batch. Raises ApiError."""
        self._pool.check_usable()
        failures: list[ReplicaError] = []
        for decoder in sorted(self._pool.decoders, key=lambda decoder: decoder.load.total):
            try:
                return await self._client.query(decoder, PREFIX + path, body)
            except ReplicaError as failure:
                failures.append(worth_retrying(failure))
            if out_of_attempts(failures):
                break
        raise final_error("decode", failures)

    def _has_another(self, tried: set[str]) -> bool:
        return any(decoder.status.instance not in tried for decoder in self._pool.decoders)

    async def _try_once(self, request: ClientRequest, recovery: Recovery) -> End | None:
        """Returns None if the attempt failed, and another may follow."""
        record, began = current_record(), time.monotonic()
        needs = recovery.needs(has_begun=request.response.started)
        hint = self._look_up(request)
        async with self._admission.slot(needs, recovery.tried, hint) as slot:
            record.attempts = (record.attempts or 0) + 1
            record.queue_seconds = (record.queue_seconds or 0) + time.monotonic() - began
            if needs.answer_settings not in (None, slot.decoder.answer_settings):
                return None  # It was replaced in the moment since it was chosen.
            try:
                may_move = not (needs.is_retry or needs.quarantined)
                while (end := await self._call(slot, request, recovery, hint, may_move=may_move)) is None:
                    may_move = False
                    recovery.tried.clear()  # The first decoder has not failed.
                    self._metrics.moves.add()
            except ReplicaError as failure:
                request.response.drop_parts()
                recovery.record(slot.decoder, failure, was_paused=request.response.is_full)
                return None
            finally:
                request.response.on_pressure = None
            self._metrics.count_prompt(end, is_local=not slot.had_prefill_request)
            return end

    def _look_up(self, request: ClientRequest) -> Hint:
        decoders = self._pool.decoders
        has_choice = sum(decoder.status.fronts for decoder in decoders if decoder.status.reports_cache) > 1
        return self._hints.look_up(request.tenant, request.body) if has_choice else NO_HINT

    async def _call(
        self, slot: Slot, request: ClientRequest, recovery: Recovery, hint: Hint, *, may_move: bool
    ) -> End | None:
        """Returns None if the slot has moved to a decoder that suits the prompt better."""
        decoder = slot.decoder
        current_record().decoder = decoder.url
        recovery.begin_attempt(decoder)
        with self._client.call(decoder, hint.front if hint.decoder == decoder.number else None) as call:

            def stays(prompt: Prepared) -> bool:
                if may_move and self._admission.move(slot, prompt, hint):
                    return False
                prefillers = self._pool.prefillers_for(decoder)
                limit = local_prefill_limit(self._max_local_prefill_tokens, prefillers, prompt)
                call.send(Proceed(call.number, limit))
                self._hints.record(hint, decoder, call.front)
                return True

            self._start(call, slot, request, recovery)
            return await self._follow(call, slot, request, recovery, stays)

    def _start(self, call: Call, slot: Slot, request: ClientRequest, recovery: Recovery) -> None:
        record, response = current_record(), request.response

        def write_and_note(data: bytes) -> None:
            if recovery.first_token_at is None:
                record.first_token_at = record.first_token_at or time.monotonic()
                self._admission.clear(slot)
            response.write(data)
            if not recovery.note_tokens() and response.stream is not None:
                call.write = response.stream.write

        call.journal, call.write = recovery.journal, write_and_note
        response.on_pressure = lambda full: call.send((Pause if full else Unpause)(call.number))
        call.send(
            Generate(
                call.number,
                path=request.path,
                body=request.body,
                tenant=request.tenant,
                id=recovery.id,
                created=recovery.created,
                journal=bytes(recovery.journal),
                headers=record.forwarded_headers(),
                is_retry=not recovery.received,
                cache_version=slot.decoder.cache.version if slot.decoder.status.reports_cache else None,
            )
        )
        if response.is_full:
            call.send(Pause(call.number))

    async def _follow(
        self,
        call: Call,
        slot: Slot,
        request: ClientRequest,
        recovery: Recovery,
        stays: Callable[[Prepared], bool],
    ) -> End | None:
        """Handles the call's messages, other than its Events. Returns None if the request does not stay."""

        def patience() -> float:
            return self._resume_timeout if recovery.is_resuming or request.response.started else 0

        prefills = PrefillDispatcher(slot.decoder, call, self._pool, self._client, self._metrics, patience)
        is_resumed = bool(recovery.journal)
        try:
            while not isinstance(message := await call.receive(), End):
                if isinstance(message, PrefillRequest):
                    slot.add_sequence(message.sequence)
                    prefills.start(message)
                elif isinstance(message, Prepared):
                    if not stays(message):
                        return None
                elif isinstance(message, Accepted):
                    recovery.accepted = True
                    if is_resumed:
                        self._metrics.resumed.add()
                elif isinstance(message, Received):
                    recovery.received = True
                elif isinstance(message, BodyPart):
                    request.response.add_part(message.data)
                else:
                    raise self._client.unexpected(slot.decoder, call, message)
        except ReplicaError:
            # A first strike costs a request nothing, so it resumes without waiting for this answer.
            if recovery.strikes:
                recovery.awaited_kv = await prefills.end_unfilled()
            else:
                prefills.end()
            raise
        except BaseException:
            prefills.end()
            raise
        call.answered = True
        # A short output can end before the prefiller has reported, and a Cancel would abort its transfer.
        prefills.end(grace=self._client.timeout)
        for task in prefills.tasks:
            self.lingering_prefills.add(task)
            task.add_done_callback(self.lingering_prefills.discard)
        return message
