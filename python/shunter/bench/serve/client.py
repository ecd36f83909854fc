"""Sends requests to an OpenAI endpoint and times the answers."""

import asyncio
import time
from contextlib import suppress

import aiohttp
import msgspec

from shunter.bench.serve.conversation import Conversation
from shunter.bench.serve.endpoint import Endpoint
from shunter.bench.serve.events import EventParser
from shunter.bench.serve.outcome import Failure, Outcome
from shunter.bench.serve.stream import Stream, error_message
from shunter.bench.serve.workload import Request, Workload

KEEP_ALIVE_SECONDS = 2  # This is below uvicorn's 5, so no request races the closing of an idle connection.
CLOSING_SECONDS = 1


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if endpoint.api_key:
        headers["Authorization"] = f"Bearer {endpoint.api_key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
        headers=headers,
        timeout=aiohttp.ClientTimeout(),  # aiohttp's default would end a request at five minutes.
    )


class Client:
    """The client's clock starts when it is made."""

    def __init__(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, model: str, workload: Workload
    ) -> None:
        self._session = session
        self._endpoint = endpoint
        self._model = model
        self._workload = workload
        self._start = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._start

    def begin_conversation(self) -> Conversation:
        return Conversation(is_chat=self._endpoint.is_chat)

    async def send(self, request: Request, conversation: Conversation, *, is_last: bool = True) -> Outcome:
        prompt = conversation.ask(self._workload.prompt(request))
        body = self._endpoint.body(self._model, prompt, request.output_len)
        stream = Stream()
        sent = self.now()
        try:
            ended = await self._follow(msgspec.json.encode(body), stream)
            if not (arrivals := stream.arrivals()):
                raise Failure("malformed answer", "the stream ended with no choice in it")
            if not is_last:
                conversation.add_answer(stream)
        except Failure as failure:
            return Outcome(
                group=request.group, sent=sent, ended=self.now(), arrivals=stream.arrivals(), failure=failure
            )
        usage, seen = stream.usage, conversation.seen_tokens
        input_tokens = usage.prompt_tokens or (seen or self._workload.prefix_len) + request.input_len
        output_tokens = len(arrivals) if usage.completion_tokens is None else usage.completion_tokens
        conversation.seen_tokens = input_tokens + output_tokens
        return Outcome(
            group=request.group,
            sent=sent,
            ended=ended,
            arrivals=arrivals,
            input_tokens=input_tokens,
            cached_tokens=usage.cached_tokens,
            reusable_tokens=min(seen, input_tokens),
            output_tokens=output_tokens,
            has_usage=usage.completion_tokens is not None,
        )

    async def _follow(self, body: bytes, stream: Stream) -> float:
        """Returns the time at which the answer ended."""
        response = None
        try:
            async with (
                asyncio.timeout(self._endpoint.timeout) as deadline,
                self._session.post(self._endpoint.url, data=body, allow_redirects=False) as response,
            ):
                ended = await self._read(response, stream)
                deadline.reschedule(None)
                # Leaving before the body's end would look to the server like a client that gave up.
                with suppress(TimeoutError, aiohttp.ClientError):
                    await asyncio.wait_for(response.read(), CLOSING_SECONDS)
                return ended
        except TimeoutError as error:
            progress = f"{len(stream.arrivals())} chunks of tokens" if response else "no answer"
            raise Failure("timeout", f"{progress} in {self._endpoint.timeout:g} s") from error
        except aiohttp.ClientError as error:
            raise Failure("broken stream" if response else "connection", str(error)) from error

    async def _read(self, response: aiohttp.ClientResponse, stream: Stream) -> float:
        if response.status != 200:
            raise Failure(f"HTTP {response.status}", error_message(await response.read()))
        if response.content_type != "text/event-stream":
            raise Failure("malformed answer", f"it is {response.content_type}, and not text/event-stream")
        parser = EventParser()
        async for received in response.content.iter_any():
            now = self.now()
            for event in parser.feed(received):
                stream.take(event, now)
                if stream.done:
                    return now
        if not stream.finished:
            raise Failure("broken stream", "it ended with neither a finish_reason nor [DONE]")
        return self.now()
