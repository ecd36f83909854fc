"""Calls to replicas. Each failure becomes a ReplicaError whose text holds no secret and no address."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Self

import aiohttp
import msgspec

from shunter.http.link import MAX_BATCH_BYTES
from shunter.http.protocol import (
    LINK_PATH,
    STATUS_PATH,
    VERSION,
    VERSION_HEADER,
    Failure,
    Message,
    Status,
    Versioned,
    version_mismatch,
)
from shunter.http.request_log import current_record
from shunter.router.options import RouterOptions
from shunter.router.replicas.failures import TERMINAL_CODES, Refused, ReplicaError, Unreachable
from shunter.router.replicas.replica import Replica
from shunter.router.replicas.replica_link import Call
from shunter.router.replicas.replica_pool import ReplicaPool

MAX_SMALL_BODY_BYTES = 2**20
CLOSE_SECONDS = 0.5
SPARE_CALLS = 8
NOT_A_REPLICA = "its answer is not that of a Shunter replica"
WRONG_SECRET = "it refuses the router's cluster secret; give both the same --cluster-secret"


class _Error(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | None = None


class _ErrorBody(msgspec.Struct):
    error: _Error


class _Redirected(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """`ws_connect` has no argument that stops it from following a redirect."""
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise _Redirected(response.status)
    return response


class ReplicaClient:
    def __init__(self, pool: ReplicaPool, options: RouterOptions) -> None:
        self._pool = pool
        self._secret = options.cluster_secret
        self.timeout = options.health_timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=options.health_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={VERSION_HEADER: str(VERSION)}
            | ({"Authorization": f"Bearer {self._secret}"} if self._secret else {}),
            middlewares=[_refuse_redirects],
            trust_env=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def check(self, replica: Replica) -> None:
        """Raises ReplicaError unless this router can work with the replica. A refused WebSocket has no body
        that could say why, so this comes first."""
        try:
            async with self._request(replica, "GET", STATUS_PATH, None) as answer:
                body = await read_small(answer)
                if (version := msgspec.msgpack.decode(body, type=Versioned).protocol) != VERSION:
                    raise ReplicaError(replica, version_mismatch(VERSION, version))
                role = msgspec.msgpack.decode(body, type=Status).role
        except Refused as refusal:
            if refusal.error.status == 404:
                raise ReplicaError(replica, f"it was not started with --role {replica.role}") from refusal
            raise
        if role != replica.role:
            raise ReplicaError(replica, f"it has --role {role}, but is listed under {replica.role}")

    async def connect(self, replica: Replica) -> aiohttp.ClientWebSocketResponse:
        """Opens a link's socket, for the caller to `hang_up`."""
        with self._explaining(replica):
            return await self._session.ws_connect(replica.url + LINK_PATH, max_msg_size=MAX_BATCH_BYTES)

    async def greeting(self, replica: Replica, socket: aiohttp.ClientWebSocketResponse) -> Status:
        with self._explaining(replica):
            if (received := await socket.receive()).type is not aiohttp.WSMsgType.BINARY:
                raise ReplicaError(replica, "its connection broke")
            return msgspec.msgpack.decode(received.data, type=Status)

    @contextmanager
    def call(self, replica: Replica, front: int | None = None) -> Iterator[Call]:
        """Starts a call on the link to `front`, unless that has far more calls than the one with the fewest.
        Leaving the block cancels the replica's work."""
        if not replica.links:
            raise Unreachable(replica, str(replica.problem))
        link = min(replica.links.values(), key=lambda link: len(link.calls))
        if front in replica.links and len(replica.links[front].calls) <= 2 * len(link.calls) + SPARE_CALLS:
            link = replica.links[front]
        with self._watching(replica), link.call() as call:
            yield call

    async def query(self, replica: Replica, path: str, body: bytes) -> bytes:
        with self._watching(replica):
            async with replica.queries.block(), self._request(replica, "POST", path, body) as answer:
                return await answer.read()

    def unexpected(self, replica: Replica, call: Call, message: Message) -> ReplicaError:
        """The error for a message that is not part of a successful call."""
        if not isinstance(message, Failure):
            return ReplicaError(replica, NOT_A_REPLICA)
        call.answered = True
        return self.refusal(replica, message.status, message.body)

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
    async def _request(
        self, replica: Replica, method: str, path: str, body: bytes | None
    ) -> AsyncIterator[aiohttp.StreamReader]:
        with self._explaining(replica):
            headers = current_record().forwarded_headers()
            async with self._session.request(
                method, replica.url + path, data=body, headers=headers
            ) as response:
                if response.status != 200:
                    async with asyncio.timeout(self.timeout):
                        raise self.refusal(replica, response.status, await read_small(response.content))
                yield response.content

    @contextmanager
    def _watching(self, replica: Replica) -> Iterator[None]:
        """Marks the replica as down if a failure in the block shows that it is."""
        try:
            yield
        except (Unreachable, Refused) as failure:
            if isinstance(failure, Unreachable) or failure.error.code in TERMINAL_CODES:
                self._pool.mark_down(replica, failure.cause)
            raise

    @contextmanager
    def _explaining(self, replica: Replica) -> Iterator[None]:
        try:
            yield
        except _Redirected as error:
            raise self.refusal(replica, error.status, b"") from None
        except aiohttp.ConnectionTimeoutError as error:
            raise Unreachable(replica, f"cannot connect within {self.timeout:g} s") from error
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(replica, f"cannot connect: {_reason(error.os_error)}") from error
        except (msgspec.DecodeError, UnicodeError, aiohttp.ClientResponseError) as error:
            raise ReplicaError(replica, NOT_A_REPLICA) from error
        except (aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError) as error:
            raise ReplicaError(replica, "its answer broke off") from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self.failure(replica, _reason(error)) from error

    def _scrub(self, text: str) -> str:
        return text.replace(self._secret, "[secret]") if self._secret else text


async def hang_up(socket: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_SECONDS):  # A frozen replica would never acknowledge it.
            await socket.close()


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
