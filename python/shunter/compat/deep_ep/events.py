"""Every call works on the current stream, so an event matters only to a caller that changes streams."""

from typing import Self

import torch


class EventHandle:
    """The work queued on the current stream so far. Work on the CPU is done when its call returns."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """As a context manager, it waits on leaving the block."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[torch.Tensor, ...] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


def wait_for(previous_event: EventOverlap | None) -> None:
    if previous_event is not None:
        previous_event.current_stream_wait()


def finish(async_finish: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if async_finish else None)
