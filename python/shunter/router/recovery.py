"""What the router keeps of a request so that it can run again, and whether and where it may."""

import os
import time
from collections.abc import Hashable
from typing import NamedTuple

from shunter.http.errors import REQUEST_FAILED, ApiError, request_failure
from shunter.router.replicas.failures import (
    Refused,
    ReplicaError,
    describe,
    final_error,
    is_full,
    is_gone,
    out_of_attempts,
)
from shunter.router.replicas.replica import Replica

# Any other status is about the request, or follows the decoder's long wait for a prefill.
WORTH_RETRYING = (429, 500, 503)
# A decoder that dies counts against each of its requests, since any of them may be the cause. Such a loss is
# also a strike, unless the request was waiting for its KV cache. A new token clears the strikes.
STRIKES_FOR_QUARANTINE = 2
MAX_STRIKES = 3
# A request may make a few tokens on each decoder that it kills, so only a longer run clears the losses.
MAX_LOSSES = 8
SECONDS_TO_CLEAR_LOSSES = 1


def worth_retrying(failure: ReplicaError) -> ReplicaError:
    """Returns `failure`, or raises the decoder's own error if another decoder would give the same."""
    if isinstance(failure, Refused) and (
        failure.error.status not in WORTH_RETRYING or failure.error.code == REQUEST_FAILED
    ):
        error = failure.error
        raise ApiError(error.status, str(error), param=error.param, code=error.code) from None
    return failure.with_traceback(None)  # Its frames hold the request, and would form a cycle with it.


class Needs(NamedTuple):
    """Which decoders a request may go to. Requests with equal needs wait in one queue."""

    is_retry: bool = False
    is_resuming: bool = False  # It has lost a decoder, so it waits even while none is healthy.
    answer_settings: Hashable = None  # The client has part of an answer that was made with these.
    lost_decoders: frozenset[str] = frozenset()  # It prefers these URLs, once they have restarted.
    quarantined: bool = False  # It runs apart from the others that are, until it makes a token.


class Recovery:
    def __init__(self, resume_timeout: float, strikes: int) -> None:
        self.id = os.urandom(16).hex()
        self.created = int(time.time())
        self.journal = bytearray()
        self.journal_is_whole = True
        self.strikes = strikes
        self.failures: list[ReplicaError] = []
        self.tried: set[str] = set()  # These are decoders' instance ids.
        self.is_resuming = False
        # These four say how far the present attempt has got.
        self.received = False
        self.accepted = False
        self.awaited_kv = False
        self.first_token_at: float | None = None
        self._resume_timeout = resume_timeout
        self._answer_settings: Hashable = None
        self._journal_at_start = 0
        self._losses: list[ReplicaError] = []
        self._lost_decoders: set[str] = set()
        self._deadline = 0.0

    def needs(self, *, has_begun: bool) -> Needs:
        """`has_begun` says whether the client has part of the answer."""
        is_suspect = self.strikes >= STRIKES_FOR_QUARANTINE
        return Needs(
            is_retry=bool(self.tried),
            is_resuming=self.is_resuming,
            answer_settings=self._answer_settings if has_begun else None,
            lost_decoders=frozenset(self._lost_decoders if is_suspect else ()),
            quarantined=is_suspect,
        )

    def begin_attempt(self, decoder: Replica) -> None:
        self._check_journal()
        if decoder.answer_settings != self._answer_settings:  # The client has nothing yet: see `needs`.
            self.journal.clear()
        self._answer_settings = decoder.answer_settings
        self._journal_at_start = len(self.journal)
        self.received = not self.tried  # Only a retry waits for its decoder to say so.
        self.accepted = self.awaited_kv = False
        self.first_token_at = None
        self.tried.add(decoder.status.instance)

    def note_tokens(self) -> bool:
        """Returns False once the attempt's later tokens need not be noted."""
        now = time.monotonic()
        self.strikes, self.first_token_at = 0, self.first_token_at or now
        if now - self.first_token_at >= SECONDS_TO_CLEAR_LOSSES:
            self._losses.clear()
        return bool(self._losses)

    def record(self, decoder: Replica, failure: ReplicaError, *, was_paused: bool) -> None:
        """Notes how the attempt failed. Raises ApiError if there is to be no other."""
        worth_retrying(failure)
        if len(self.journal) > self._journal_at_start:
            self.failures = []
            self._deadline = time.monotonic() + self._resume_timeout
        self.failures.append(failure)
        self._check_journal()
        died = not is_gone(failure) and (
            not isinstance(failure, Refused) or (self.accepted and failure.error.code == "engine_failed")
        )
        if died and self.received and not (was_paused and self.accepted):  # A paused request does not run.
            self.strikes += not self.awaited_kv
            self._losses.append(failure)
            self._lost_decoders.add(decoder.url)
        if len(self._losses) >= MAX_LOSSES:
            self.strikes = MAX_STRIKES
        if self.strikes >= MAX_STRIKES:
            count = max(len(self._losses), MAX_STRIKES)  # Some strikes may be an earlier sending's.
            raise request_failure(
                f"{count} decoders failed while they ran this request, which may be the cause: "
                + describe(self._losses)
            )
        if (died and (self.received or not self.is_resuming)) or (self.accepted and is_gone(failure)):
            self.is_resuming = True
            self._deadline = time.monotonic() + self._resume_timeout
            return
        # A refusal that time will mend costs a resuming request no attempt.
        counted = [
            one
            for one in self.failures
            if isinstance(one, Refused)
            and one not in self._losses
            and not (self.is_resuming and is_full(one))
        ]
        if out_of_attempts(counted) or (self.is_resuming and time.monotonic() > self._deadline):
            raise final_error("decode", self.failures)

    def _check_journal(self) -> None:
        if not self.journal_is_whole:
            cause = "the router had no room for its tokens, so it cannot resume"
            raise ApiError(503, f"decode failed: {describe(self.failures)}; {cause}", code="decode_failed")
