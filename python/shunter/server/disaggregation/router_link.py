"""A replica's end of a link from a router, and the calls that it carries."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from shunter._core import Engine
from shunter.http import protocol
from shunter.http.errors import OPENAI_ERRORS, ApiError, as_api_error
from shunter.http.lifecycle import Lifecycle
from shunter.http.link import MAX_BATCH_BYTES, Link
from shunter.http.protocol import Cancel, Failure, Fill, Generate, Message, Poll, Report, Status, WatchCache
from shunter.http.request_log import recording
from shunter.server.disaggregation.cache_reports import keep_sending_changes

LAST_CALLS_SECONDS = 0.5  # At shutdown, calls get this long to send their errors.

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Message)


class Call:
    def __init__(self, number: int, link: Link) -> None:
        self.number = number
        self.link = link
        self._early: list[Message] = []
        self.on_message: Callable[[Message], None] = self._early.append

    def listen(self, on_message: Callable[[Message], None]) -> None:
        """`on_message` gets the call's messages, earlier ones too, other than its first and a Cancel."""
        self.on_message = on_message
        while self._early:
            on_message(self._early.pop(0))

    async def receive(self, kind: type[Kind]) -> Kind:
        """Waits for a message of one kind, before `listen` is called. Other kinds are kept for that."""
        arrived: asyncio.Future[Kind] = asyncio.get_running_loop().create_future()

        def sort(message: Message) -> None:
            if isinstance(message, kind) and not arrived.done():
                arrived.set_result(message)
            else:
                self._early.append(message)

        self.on_message = sort
        return await arrived


Handler = Callable[[Call, Generate | Fill], Awaitable[None]]


class RouterLink:
    """Runs `handler` in a task for each call, and sends any exception from it as a Failure."""

    def __init__(
        self,
        request: web.Request,
        engine: Engine,
        lifecycle: Lifecycle,
        status: Callable[[], Status],
        handler: Handler,
    ) -> None:
        self._request = request
        self._engine = engine
        self._lifecycle = lifecycle
        self._status = status
        self._handler = handler
        self._socket = web.WebSocketResponse(max_msg_size=MAX_BATCH_BYTES, compress=False)
        self._link = Link(self._socket)
        self._calls: dict[int, tuple[Call, asyncio.Task[None]]] = {}
        self._reporting: asyncio.Task[None] | None = None

    async def serve(self) -> web.StreamResponse:
        greeting = msgspec.msgpack.encode(self._status())
        try:
            await self._socket.prepare(self._request)
        except ConnectionError:  # The router has given up on this dial.
            return web.Response()
        closing = asyncio.create_task(self._close_at_shutdown())
        try:
            with suppress(ConnectionError):
                await self._socket.send_bytes(greeting)
                await self._link.run(protocol.FROM_ROUTER, self._on_batch)
        except (msgspec.DecodeError, UnicodeError) as error:
            log.error("Closing the link from %s, which is not a router's: %s", self._request.remote, error)
        finally:
            closing.cancel()
            if self._reporting is not None:
                self._reporting.cancel()
            for _, task in self._calls.values():
                task.cancel()
        return self._socket

    def _on_batch(self, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, Poll):
                self._link.send(Report(0, self._status()))
            elif isinstance(message, WatchCache):
                self._reporting = self._reporting or asyncio.create_task(
                    keep_sending_changes(self._engine, self._link, message.version)
                )
            elif (running := self._calls.get(message.call)) is not None:
                call, task = running
                if isinstance(message, Cancel):
                    task.cancel()
                else:
                    call.on_message(message)
            elif isinstance(message, Generate | Fill):
                self._start(Call(message.call, self._link), message)

    def _start(self, call: Call, message: Generate | Fill) -> None:
        task = asyncio.create_task(self._run(call, message))
        self._calls[call.number] = call, task
        task.add_done_callback(lambda _: self._calls.pop(call.number))

    async def _run(self, call: Call, message: Generate | Fill) -> None:
        path = protocol.PREFIX + (message.path if isinstance(message, Generate) else "/fill")
        with recording("POST", path, message.headers):
            try:
                with self._lifecycle.admitted():
                    await self._handler(call, message)
                    await self._link.flushed()  # A drain waits until the answer has left.
            except Exception as error:
                failure = as_api_error(error, self._request)
                self._link.send(Failure(call.number, failure.status, OPENAI_ERRORS.body(failure)))
            finally:
                call.listen(lambda _: None)  # This breaks a cycle of references through the handler.

    async def _close_at_shutdown(self) -> None:
        await self._lifecycle.ended.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_CALLS_SECONDS):
                while self._calls:
                    await asyncio.wait([task for _, task in self._calls.values()])
                await self._link.flushed()
        await self._socket.close(drain=False)


def check_version(request: web.Request) -> None:
    if (version := request.headers.get(protocol.VERSION_HEADER, "1")) != str(protocol.VERSION):
        raise ApiError(
            409, protocol.version_mismatch(version[:20], protocol.VERSION), code="protocol_version"
        )
