"""Answers a batch's requests through the registered APIs, with a bounded number in memory."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import msgspec

from shunter._core import InvalidInput
from shunter.api.neutral.adapter import Api, GenerationRoute, Reply
from shunter.api.neutral.events import Choice, Delta, Generation
from shunter.api.neutral.request import check_model_name
from shunter.api.registry import APIS
from shunter.batch.input_file import BatchRequest, Line
from shunter.batch.output_file import OutputFile
from shunter.generation.blocking import POLL_SECONDS, ChoiceRunner, Failure
from shunter.generation.model import Model
from shunter.http.errors import OPENAI_ERRORS, ApiError, request_failure, to_api_error
from shunter.http.json_limits import check_value_counts
from shunter.http.shared import SharedNumbers
from shunter.server.answer_budget import AnswerBudget, Reservation
from shunter.server.buffered_answer import BufferedAnswer
from shunter.server.preparation.input_processor import process_input

READ_SECONDS = 0.01  # Reading stops for the engine's tokens this often, since grammars wait for their masks.
PACKED_AT_ONCE = 64  # A request's tokens are packed in blocks of this many.


@dataclass(eq=False)
class _Running:
    line: Line
    reply: Reply
    reservation: Reservation
    answer: BufferedAnswer
    unfinished: set[Choice]
    unpacked: list[Delta] = field(default_factory=list)


class BatchRun:
    def __init__(self, model: Model, names: Collection[str], output: OutputFile, max_inflight: int) -> None:
        self._model = model
        self._names = names
        self._output = output
        self._max_inflight = max_inflight
        self._routes = {route.path: (api, route) for api in APIS for route in api.routes}
        self._runner = ChoiceRunner(model)
        self._running: dict[Choice, _Running] = {}
        self._inflight = 0
        self._budget = AnswerBudget(SharedNumbers.create().gauge("answers"), model.info)

    def run(self, lines: Iterator[Line], on_progress: Callable[[], None]) -> None:
        """Raises only if the engine or a file fails. Anything else fails its own line."""
        more = True
        with closing(self._runner) as runner:
            while more or not runner.idle:
                # A backlog means that the engine's queue is full, so further prompts would only take memory.
                reads = more and not runner.backlog and self._has_room()
                if reads:
                    more = self._read_some(lines)
                for event in runner.step(0 if reads else POLL_SECONDS):
                    self._take(event)
                on_progress()

    def _has_room(self) -> bool:
        """Most of the answers' budget is left for those under way to grow into."""
        return self._inflight < self._max_inflight and self._budget.held.total() < self._budget.limit / 4

    def _read_some(self, lines: Iterator[Line]) -> bool:
        """Returns False at the end of the input."""
        until = time.monotonic() + READ_SECONDS
        for line in lines:
            if isinstance(line.request, ApiError):
                self._fail(line, line.request)
            elif not self._output.keep_earlier(line):
                try:
                    answer = self._start(line, line.request)
                except Exception as error:
                    self._fail(line, error)
                else:
                    if answer is not None:
                        self._output.write(line, answer)
            if not self._has_room() or time.monotonic() >= until:
                return True
        return False

    def _start(self, line: Line, given: BatchRequest) -> bytes | None:
        """Returns the answer of a request that generates nothing."""
        if given.url not in self._routes:
            raise ApiError(404, f"url is {given.url[:100]!r}, but must be one of {', '.join(self._routes)}")
        route = self._routes[given.url][1]
        name = next(iter(self._names))
        data = bytes(given.body)
        check_value_counts(data, self._model.info.max_model_len)
        if not isinstance(route, GenerationRoute):
            query = route.parse(data)
            check_model_name(query.model or name, self._names)
            return msgspec.json.encode(query.answer(self._model))
        body = route.parse(data)
        check_model_name(body.model or name, self._names)
        request = body.to_request()
        if request.stream:
            raise ApiError(400, "stream cannot be used in a batch", param="stream")
        choices = process_input(request, self._model, tenant="")
        generation = Generation(
            request=request,
            choices=choices,
            model_name=name,
            tokenizer=self._model.tokenizer,
            max_model_len=self._model.info.max_model_len,
        )
        reply, reservation = body.reply(generation), Reservation(self._budget, generation)
        running = _Running(line, reply, reservation, BufferedAnswer(generation, reservation), set(choices))
        self._running |= dict.fromkeys(choices, running)
        self._runner.backlog += choices
        self._inflight += 1
        return None

    def _take(self, event: Delta | Failure) -> None:
        running = self._running[event.choice]
        try:
            answer = self._add(running, event)
        except Exception as error:
            self._end(running)
            self._fail(running.line, error)
        else:
            if answer is not None:
                self._end(running)
                self._output.write(running.line, answer)

    def _add(self, running: _Running, event: Delta | Failure) -> bytes | None:
        """Returns the request's answer once it is whole."""
        if isinstance(event, Failure):
            raise event.cause if isinstance(event.cause, InvalidInput) else request_failure(str(event.cause))
        running.unpacked.append(event)
        if event.finish_reason is not None:
            running.unfinished.remove(event.choice)
            del self._running[event.choice]
        if len(running.unpacked) == PACKED_AT_ONCE or not running.unfinished:
            running.answer.extend(running.unpacked)
            running.unpacked.clear()
        return None if running.unfinished else running.reply.whole(running.answer)

    def _end(self, running: _Running) -> None:
        if running.unfinished:
            self._runner.cancel(running.unfinished)
        for choice in running.unfinished:
            del self._running[choice]
        running.reservation.close()
        self._inflight -= 1

    def _fail(self, line: Line, cause: Exception) -> None:
        api: Api | None = None
        if isinstance(line.request, BatchRequest) and line.request.url in self._routes:
            api = self._routes[line.request.url][0]
        error = to_api_error(cause)
        self._output.write(line, (api.errors if api else OPENAI_ERRORS).body(error), error)
