"""The ways in which a call to a replica fails, and the client's error once every attempt has failed."""

from collections.abc import Sequence

from shunter.http.errors import ApiError
from shunter.router.addresses import Role

MAX_ATTEMPTS = 3


class ReplicaError(Exception):
    """The replica may have acted on the call."""

    def __init__(self, replica: object, cause: str) -> None:
        super().__init__(f"{replica}: {cause}")
        self.cause = cause


class Unreachable(ReplicaError):
    """No connection was made."""


class Refused(ReplicaError):
    """The replica itself answered with `error`."""

    def __init__(
        self, replica: object, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(replica, message)
        self.error = ApiError(status, message, param=param, code=code)


def out_of_attempts(failures: Sequence[ReplicaError]) -> bool:
    """An unreachable replica costs no attempt: it is down from then on, and many can vanish together."""
    return sum(not isinstance(failure, Unreachable) for failure in failures) >= MAX_ATTEMPTS


def final_error(role: Role, failures: Sequence[ReplicaError]) -> ApiError:
    statuses = {failure.error.status if isinstance(failure, Refused) else 503 for failure in failures}
    status = statuses.pop() if statuses in ({400}, {429}) else 503
    causes = "; ".join(dict.fromkeys(map(str, failures)))
    return ApiError(
        status, f"{role} failed: {causes}", code="queue_full" if status == 429 else f"{role}_failed"
    )
