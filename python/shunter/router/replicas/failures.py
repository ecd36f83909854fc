"""The ways in which a call to a replica fails, and the client's error once every attempt has failed."""

import random
from collections.abc import Sequence

from shunter.http.errors import ApiError
from shunter.router.replicas.addresses import Role

MAX_ATTEMPTS = 3
MAX_UNANSWERED = 16
BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 3
# After these errors, the replica would refuse the next call too.
TERMINAL_CODES = ("shutting_down", "engine_failed")


class ReplicaError(Exception):
    """The replica may have acted on the call."""

    def __init__(self, replica: object, cause: str) -> None:
        super().__init__(f"{replica}: {cause}")
        self.cause = cause


class Unreachable(ReplicaError):
    """The call was not sent."""


class Unanswered(ReplicaError):
    """The link was lost before the replica answered the call at all, so it was probably dead already."""


class Refused(ReplicaError):
    """The replica itself answered with `error`."""

    def __init__(
        self, replica: object, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(replica, message)
        self.error = ApiError(status, message, param=param, code=code)


def is_gone(failure: ReplicaError) -> bool:
    """Whether the replica is down from now on, through no fault of the call's."""
    if isinstance(failure, Refused):
        return failure.error.code == "shutting_down"
    return isinstance(failure, Unreachable)


def is_full(failure: ReplicaError) -> bool:
    return isinstance(failure, Refused) and failure.error.status == 429


def out_of_attempts(failures: Sequence[ReplicaError]) -> bool:
    """A replica that is gone, or was dead already, costs no attempt, since many can go together."""
    unanswered = sum(isinstance(failure, Unanswered) for failure in failures)
    attempts = sum(not is_gone(failure) for failure in failures) - unanswered
    return attempts >= MAX_ATTEMPTS or unanswered >= MAX_UNANSWERED


def backoff_seconds(refusals: int) -> float:
    """It is random, so that the streams of a lost decoder do not all come back at once."""
    return min(BACKOFF_SECONDS * refusals, MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1.5)


def describe(failures: Sequence[ReplicaError]) -> str:
    return "; ".join(dict.fromkeys(map(str, failures)))


def final_error(role: Role, failures: Sequence[ReplicaError]) -> ApiError:
    statuses = {failure.error.status if isinstance(failure, Refused) else 503 for failure in failures}
    status = statuses.pop() if statuses in ({400}, {429}) else 503
    code = "queue_full" if status == 429 else f"{role}_failed"
    return ApiError(status, f"{role} failed: {describe(failures)}", code=code)
