"""Takes the engine's outputs on the event loop, whenever its descriptor says that there are some."""

import asyncio
import logging
from collections.abc import Callable

from shunter import _core
from shunter.server.output_processor import OutputProcessor

log = logging.getLogger(__name__)


class EnginePoller:
    """`on_handoffs` is for an engine that has a role. After `on_failure`, nothing more is called."""

    def __init__(
        self,
        engine: _core.Engine,
        processor: OutputProcessor,
        on_handoffs: Callable[[list[_core.HandoffEvent]], None] | None,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._engine = engine
        self._processor = processor
        self._on_handoffs = on_handoffs
        self._on_failure = on_failure
        self._descriptor = engine.ready_descriptor()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._poll)

    def stop(self) -> None:
        self._loop.remove_reader(self._descriptor)

    def _poll(self) -> None:
        try:
            # The descriptor stays readable, so outputs that are left now are offered in the loop's next turn.
            if not self._processor.is_behind and (outputs := self._engine.poll(0)):
                self._processor.process_outputs(outputs)
            if self._on_handoffs is not None and (events := self._engine.poll_handoffs(0)):
                self._on_handoffs(events)
        except _core.Error as error:
            self.stop()
            self._on_failure(error)
        except Exception as error:  # The rest of the batch is lost, and its requests would wait for ever.
            log.exception("Delivering tokens failed")
            self.stop()
            self._on_failure(_core.Error(f"the engine's tokens could not be delivered: {error!r}"))
