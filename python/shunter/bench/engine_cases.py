"""Whole steps of a model, timed from outside the engine, so that scheduling and sampling count."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from shunter import _core
from shunter.bench import driver
from shunter.bench.engine_check import EngineCheck
from shunter.bench.presets import ONE_RANK, Config, Layout, Sizes
from shunter.bench.report import CheckFailed, Machine, Result

WARM_STEPS = 4
TIMED_STEPS = 48
TIMED_PREFILLS = 5
LEAST_ROUTING_SHARE = 0.9


@dataclass(frozen=True)
class Decode:
    batch: int
    context: int


@dataclass(frozen=True)
class Prefill:
    tokens: int


Workload = Decode | Prefill


class EngineBench:
    """One load of a model, shared by `workloads`. Without a `folder` its weights are random."""

    def __init__(
        self,
        machine: Machine,
        config: Config,
        workloads: Sequence[Workload],
        folder: Path | None = None,
        layout: Layout = ONE_RANK,
    ) -> None:
        self._layout = layout
        self._machine, self._config, self._workloads, self._folder = machine, config, workloads, folder
        self._most_sequences = max(w.batch if isinstance(w, Decode) else 1 for w in workloads)
        self._most_sequences = math.ceil(self._most_sequences / layout.data_parallel_size)  # Of a replica.
        self._source = random.Random(1)

    def measure(self, workload: Workload) -> Result:
        error = self._check_errors[workload]
        if isinstance(error, CheckFailed):
            raise error
        return (
            self._decode(workload, error) if isinstance(workload, Decode) else self._prefill(workload, error)
        )

    @cached_property
    def _check_errors(self) -> dict[Workload, float | CheckFailed]:
        """All at once, so that the check's engines are gone before the model loads."""
        check = EngineCheck(self._config, self._machine.device, self._most_sequences, self._layout)
        errors: dict[Workload, float | CheckFailed] = {}
        for work in self._workloads:
            try:
                errors[work] = (
                    check.decode(work.batch) if isinstance(work, Decode) else check.prefill(work.tokens)
                )
            except CheckFailed as failure:
                errors[work] = failure.with_traceback(None)
        return errors

    @cached_property
    def _sizes(self) -> Sizes:
        return Sizes.of(self._config)

    @cached_property
    def _engine(self) -> _core.Engine:
        """Its other settings are those that `shunter serve` would choose."""
        return driver.load(
            self._folder or self._config,
            device=self._machine.device,
            max_num_seqs=self._most_sequences,
            enable_prefix_caching=False,
            **asdict(self._layout),
        )

    def _decode(self, workload: Decode, check_error: float) -> Result:
        engine = self._engine
        # The timed steps are centred on the context that was asked for.
        length = max(1, workload.context - WARM_STEPS - TIMED_STEPS // 2)
        prompts = [driver.random_prompt(engine, length, self._source) for _ in range(workload.batch)]
        numbers = engine.submit([driver.request(prompt, seed=seed) for seed, prompt in enumerate(prompts)])
        generated = dict.fromkeys(numbers, 0)

        def advance() -> int:
            """Waits for tokens, and counts the steps that they stand for."""
            before = min(generated.values())
            for output in driver.next_outputs(engine):
                if output.request in generated:
                    generated[output.request] += 1
                    if output.finish:
                        raise CheckFailed("a request ended before the timed steps did")
            return min(generated.values()) - before

        try:
            while min(generated.values()) < WARM_STEPS:
                advance()
            last = time.perf_counter()
            start, first_total = engine.stats(), sum(generated.values())
            times: list[float] = []
            while len(times) < TIMED_STEPS:
                if steps := advance():
                    now = time.perf_counter()
                    times += [(now - last) / steps] * steps
                    last = now
            end = engine.stats()
        finally:
            for number in numbers:
                engine.cancel(number)

        if end.running != workload.batch or end.preemptions:
            raise CheckFailed(
                f"{end.running} of {workload.batch} requests ran, with {end.preemptions} preemptions"
            )
        context = length + (first_total + sum(generated.values())) / (2 * workload.batch)
        touched = (end.experts_touched - start.experts_touched) / (end.steps - start.steps)
        seconds = statistics.median(times)
        details = {"mean_context": context} | self._routing(touched, workload.batch, seconds)
        work = self._sizes.work(workload.batch, 1, context, touched, self._layout)
        return Result(self._machine, seconds, work, check_error, tokens=workload.batch, details=details)

    def _prefill(self, workload: Prefill, check_error: float) -> Result:
        engine = self._engine

        def once() -> float:
            request = driver.request(
                driver.random_prompt(engine, workload.tokens, self._source), max_tokens=1
            )
            begin = time.perf_counter()
            driver.complete(engine, [request])
            return time.perf_counter() - begin

        once()
        start = engine.stats()
        seconds = statistics.median(once() for _ in range(TIMED_PREFILLS))
        chunks = math.ceil(workload.tokens / engine.info().max_num_batched_tokens)
        touched = (engine.stats().experts_touched - start.experts_touched) / (TIMED_PREFILLS * chunks)
        details = {"steps": chunks} | self._routing(touched, workload.tokens / chunks, seconds)
        work = self._sizes.work(1, workload.tokens, workload.tokens, touched, self._layout)
        return Result(self._machine, seconds, work, check_error, tokens=workload.tokens, details=details)

    def _routing(self, touched: float, tokens: float, seconds: float) -> dict[str, float]:
        """Random weights that all pick the same few experts would flatter the time."""
        uniform = self._sizes.uniformly_touched(tokens)
        if not uniform:
            return {}
        if self._folder is None and touched < LEAST_ROUTING_SHARE * uniform:
            raise CheckFailed(
                f"a step touched {touched:.0f} experts, under {LEAST_ROUTING_SHARE:.0%} of uniform routing's"
                f" {uniform:.0f}, so its {seconds * 1e6:.0f} us does not count"
            )
        return {"experts_touched": touched, "share_of_uniform_routing": touched / uniform}
