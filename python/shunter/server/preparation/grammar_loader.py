"""Compiles the grammars that the cache lacks, once each, while their requests wait without a thread."""

import asyncio
from dataclasses import dataclass
from functools import partial

from shunter.generation.grammar.trial import OutOfTime
from shunter.generation.structured_output import GrammarCompiler, GrammarKey
from shunter.server.preparation.lanes import Lane

# A schema's size does not tell its cost, so a small one counts as quick until it has taken this long.
QUICK_CPU_SECONDS = 0.1
QUICK_RECIPE_BYTES = 64 << 10
THREADS = 2
MAX_QUICK_WAITING = 2048
MAX_SLOW_WAITING = 64


@dataclass
class _Compilation:
    task: asyncio.Task[object]
    requests: int = 0


class GrammarLoader:
    """Every method runs on the event loop."""

    def __init__(self, compiler: GrammarCompiler, process_count: int) -> None:
        self._compiler = compiler
        self._quick = Lane("compiling schemas", THREADS, -(-MAX_QUICK_WAITING // process_count))
        self._slow = Lane("compiling slow schemas", THREADS, -(-MAX_SLOW_WAITING // process_count))
        self._under_way: dict[GrammarKey, _Compilation] = {}

    async def load(self, key: GrammarKey) -> object:
        """The grammar stays in the compiler's cache while the caller holds the result."""
        if (compilation := self._under_way.get(key)) is None:
            compilation = self._under_way[key] = _Compilation(asyncio.create_task(self._compile(key)))
        compilation.requests += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.requests -= 1
            if not compilation.requests:
                del self._under_way[key]
                compilation.task.cancel()

    async def _compile(self, key: GrammarKey) -> object:
        if len(key.recipe) <= QUICK_RECIPE_BYTES:
            try:
                return await self._quick.run(partial(self._compiler.load, key, QUICK_CPU_SECONDS))
            except OutOfTime:
                pass
        return await self._slow.run(partial(self._compiler.load, key))
