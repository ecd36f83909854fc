"""What the router keeps of a request so that it can run again, and whether and where it may."""

import os
import time
from collections.abc import Hashable
from typing import NamedTuple

from shunter.http.errors import REQUEST_FAILED, ApiError, request_failure
from shunter.router.failures import (
    Refused,
    ReplicaError,
    describe,
    final_error,
    is_full,
    is_gone,
    out_of_attempts,
)
from shunter.router.replica import Replica

# Any other status is about the request, or follows the decoder's long wait for a prefill.
WORTH_RETRYING = (429, 500, 503)
# A decoder that dies counts against each of its requests, since any of them may be the cause. Such a loss is
# a strike, and a new token clears the strikes.
STRIKES_FOR_QUARANTINE = 2
MAX_STRIKES = 3
LOSSES_TO_SPARE_THE_LAST = 3
MAX_LOSSES = 8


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
    # If this has URLs, the request takes the last healthy decoder only if that is one of them, restarted.
    lost_decoders: frozenset[str] = frozenset()
    quarantined: bool = False  # It runs apart from the others that are, until it makes a token.


class Recovery:
    def __init__(self, resume_timeout: float) -> None:
        self.id = os.urandom(16).hex()
        self.created = int(time.time())
        self.journal = bytearray()
        self.failures: list[ReplicaError] = []
        self.tried: set[str] = set()  # These are decoders' instance ids.
        self.is_resuming = False
        # These three say how far the present attempt has got.
        self.received = False
        self.accepted = False
        self.made_tokens = False
        self._resume_timeout = resume_timeout
        self._answer_settings: Hashable = None
        self._journal_at_start = 0
        self._losses: list[ReplicaError] = []
        self._lost_decoders: set[str] = set()
        self._strikes = 0
        self._deadline = 0.0

    @property
    def is_suspect(self) -> bool:
        return self._strikes >= STRIKES_FOR_QUARANTINE or len(self._losses) >= LOSSES_TO_SPARE_THE_LAST

    def needs(self, *, has_begun: bool) -> Needs:
        """`has_begun` says whether the client has part of the answer."""
        return Needs(
            is_retry=bool(self.tried),
            is_resuming=self.is_resuming,
            answer_settings=self._answer_settings if has_begun else None,
            lost_decoders=frozenset(self._lost_decoders if self.is_suspect else ()),
            quarantined=self._strikes >= STRIKES_FOR_QUARANTINE,
        )

    def begin_attempt(self, decoder: Replica) -> None:
        if decoder.answer_settings != self._answer_settings:  # The client has nothing yet: see `needs`.
            self.journal.clear()
        self._answer_settings = decoder.answer_settings
        self._journal_at_start = len(self.journal)
        self.received = not self.tried  # Only a retry waits for its decoder to say so.
        self.accepted = self.made_tokens = False
        self.tried.add(decoder.status.instance)

    def record(self, decoder: Replica, failure: ReplicaError, *, was_paused: bool) -> None:
        """Notes how the attempt failed. Raises ApiError if there is to be no other."""
        worth_retrying(failure)
        if self.made_tokens:
            self._strikes = 0
        if len(self.journal) > self._journal_at_start:
            self.failures = []
            self._deadline = time.monotonic() + self._resume_timeout
        self.failures.append(failure)
        died = not is_gone(failure) and (
            not isinstance(failure, Refused) or (self.accepted and failure.error.code == "engine_failed")
        )
        if died and self.received and not (was_paused and self.accepted):  # A paused request does not run.
            self._strikes += 1
            self._losses.append(failure)
            self._lost_decoders.add(decoder.url)
        if self._strikes >= MAX_STRIKES or len(self._losses) >= MAX_LOSSES:
            raise request_failure(
                f"{len(self._losses)} decoders failed while they ran this request, which may be the cause: "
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
