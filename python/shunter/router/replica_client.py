"""HTTP calls to replicas. Each failure becomes a ReplicaError whose text holds no secret and no address."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Self

import aiohttp
import msgspec

from shunter.http.protocol import STATUS_PATH, Status
from shunter.router.failures import Refused, ReplicaError, Unreachable
from shunter.router.options import RouterOptions
from shunter.router.replica import Replica
from shunter.router.replica_pool import ReplicaPool

MAX_SMALL_BODY_BYTES = 2**20
KEEPALIVE_SECONDS = 10
# After these errors, the replica would refuse the next call too.
TERMINAL_CODES = ("shutting_down", "engine_failed")
WRONG_SECRET = "it refuses the router's cluster secret; give both the same --cluster-secret"


class _Error(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | None = None


class _ErrorBody(msgspec.Struct):
    error: _Error


class ReplicaClient:
    def __init__(self, pool: ReplicaPool, options: RouterOptions) -> None:
        self._pool = pool
        self._secret = options.cluster_secret
        self.timeout = options.health_timeout
        self._session = aiohttp.ClientSession(
            # Each call opens a connection. If a reused one were stale, nothing would tell whether a prefill
            # request had been accepted, and a healthy replica would be blamed.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(connect=options.health_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {self._secret}"} if self._secret else None,
            trust_env=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def status(self, replica: Replica) -> Status:
        try:
            async with self._call(replica, "GET", STATUS_PATH, None) as answer:
                status = msgspec.msgpack.decode(await read_small(answer), type=Status)
        except Refused as refusal:
            if refusal.error.status == 404:
                raise ReplicaError(replica, f"it was not started with --role {replica.role}") from refusal
            raise
        if status.role != replica.role:
            raise ReplicaError(replica, f"it has --role {status.role}, but is listed under {replica.role}")
        return status

    @asynccontextmanager
    async def post(
        self, replica: Replica, path: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Yields the response's body. The block is interrupted if the replica falls silent, and leaving it
        disconnects."""
        try:
            async with replica.calls.block(), self._call(replica, "POST", path, body, headers) as answer:
                yield answer
        except (Unreachable, Refused) as failure:
            if isinstance(failure, Unreachable) or failure.error.code in TERMINAL_CODES:
                self._pool.mark_down(replica, failure.cause)
            raise

    def failure(self, replica: Replica, cause: str) -> ReplicaError:
        return ReplicaError(replica, self._scrub(cause))

    def refusal(self, replica: Replica, status: int, body: bytes) -> ReplicaError:
        try:
            said = msgspec.json.decode(body, type=_ErrorBody).error
        except (msgspec.DecodeError, UnicodeError):
            said = None
        if said is None or not 400 <= status < 600:
            # The response may come from a proxy that did pass the call on, so it is not a Refused.
            return ReplicaError(replica, f"it answered HTTP {status}, and not as a Shunter replica does")
        if status == 401:
            return Refused(replica, 503, WRONG_SECRET)
        return Refused(replica, status, self._scrub(said.message), param=said.param, code=said.code)

    @asynccontextmanager
    async def _call(
        self,
        replica: Replica,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.StreamReader]:
        try:
            async with self._session.request(
                method, replica.url + path, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status not in (200, 204):
                    async with asyncio.timeout(self.timeout):
                        raise self.refusal(replica, response.status, await read_small(response.content))
                _keep_alive(response)
                yield response.content
        except aiohttp.ConnectionTimeoutError as error:
            raise Unreachable(replica, f"cannot connect within {self.timeout:g} s") from error
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(replica, f"cannot connect: {_reason(error.os_error)}") from error
        except (msgspec.DecodeError, UnicodeError, aiohttp.ClientResponseError) as error:
            raise ReplicaError(replica, "its answer is not that of a Shunter replica") from error
        except (aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError) as error:
            raise ReplicaError(replica, "its answer broke off") from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self.failure(replica, _reason(error)) from error

    def _scrub(self, text: str) -> str:
        return text.replace(self._secret, "[secret]") if self._secret else text


async def read_small(stream: aiohttp.StreamReader) -> bytes:
    body = b""
    while len(body) < MAX_SMALL_BODY_BYTES and (part := await stream.readany()):
        body += part
    return body


def _reason(error: Exception) -> str:
    """Describes `error` without its own text, in which asyncio, aiohttp and OpenSSL put the address."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed with {getattr(error, 'reason', None) or type(error).__name__}"
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "it did not answer in time" if isinstance(error, TimeoutError) else "the connection failed"


def _keep_alive(response: aiohttp.ClientResponse) -> None:
    """Polls show that a replica lives, but not that the network still carries this connection."""
    if response.connection and response.connection.transport:
        link = response.connection.transport.get_extra_info("socket")
        with suppress(OSError):  # The socket may have closed already.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
