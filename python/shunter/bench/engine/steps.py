"""Whole steps of a model, timed from outside the engine, so that scheduling and sampling count."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path

from shunter import _core
from shunter.bench import driver
from shunter.bench.engine.check import EngineCheck
from shunter.bench.engine.decode_timing import WARM_TOKENS, time_decode
from shunter.bench.floors import step_work, uniformly_touched
from shunter.bench.peers import model_peers
from shunter.bench.report import CheckFailed, Machine, Peer, Result
from shunter.bench.skew import zipf_counts, zipf_sample
from shunter.bench.workloads import Decode, Prefill, Workload
from shunter.model_info.facts import Config, ModelInfo
from shunter.model_info.settings import NO_FEATURES, ONE_RANK, Features, Layout

TIMED_STEPS = 48
TIMED_DRAFTS = 256  # With at least this many, chance moves the tokens a step by under 2%.
TIMED_PREFILLS = 5
TIMED_LONG_PREFILLS = 3  # A run of many steps varies less.
LONG_PREFILL_SECONDS = 0.5
MIN_ROUTING_SHARE = 0.9


def routing_details(
    touched: float, uniform: float, seconds: float, should_be_even: bool = True
) -> dict[str, float]:
    """Random weights that all pick the same few experts would flatter the time."""
    if not uniform:
        return {}
    if should_be_even and touched < MIN_ROUTING_SHARE * uniform:
        raise CheckFailed(
            f"a step touched {touched:.0f} experts, under {MIN_ROUTING_SHARE:.0%} of uniform routing's"
            f" {uniform:.0f}, so its {seconds * 1e6:.0f} us does not count"
        )
    return {"experts_touched": touched, "share_of_uniform_routing": touched / uniform}


def runs_like_peer(layout: Layout, features: Features) -> bool:
    return layout == ONE_RANK and features == NO_FEATURES


class EngineBench:
    """One load of a model, shared by `workloads`. Without a `folder` its weights are random."""

    def __init__(
        self,
        machine: Machine,
        config: Config,
        workloads: Sequence[Workload],
        folder: Path | None = None,
        layout: Layout = ONE_RANK,
        features: Features = NO_FEATURES,
        peers: bool = False,
    ) -> None:
        self._wants_peers = peers
        self._layout, self._features = layout, features
        self._machine, self._config, self._workloads, self._folder = machine, config, workloads, folder
        largest_batch = max(work.batch if isinstance(work, Decode) else 1 for work in workloads)
        self._max_num_seqs = math.ceil(largest_batch / layout.data_parallel_size)
        self._source = random.Random(1)

    def measure(self, workload: Workload) -> Result:
        error = self._check_errors[workload]
        if isinstance(error, CheckFailed):
            raise error
        peer = self._peers.get(workload)
        result = (
            self._decode(workload, error) if isinstance(workload, Decode) else self._prefill(workload, error)
        )
        return replace(result, peers=(peer,) if peer else ())

    @cached_property
    def _peers(self) -> dict[Workload, Peer]:
        """The peers run before the model loads, since that takes all of the device's memory."""
        plain = [work for work in self._workloads if work.is_plain]
        return model_peers(self._config, plain, self._machine.device) if self._wants_peers and plain else {}

    @cached_property
    def _check_errors(self) -> dict[Workload, float | CheckFailed]:
        """Checks all workloads at once, so that the check's engines are freed before the model loads."""
        check = EngineCheck(
            self._config, self._machine.device, self._max_num_seqs, self._layout, self._features
        )
        errors: dict[Workload, float | CheckFailed] = {}
        check_decode = cache(check.decode)  # The check's prompts are short at any context.
        for work in self._workloads:
            try:
                errors[work] = (
                    check_decode(work.batch) if isinstance(work, Decode) else check.prefill(work.tokens)
                )
            except CheckFailed as failure:
                errors[work] = failure.with_traceback(None)  # Its frames would keep the engines alive.
        return errors

    @cached_property
    def _model(self) -> ModelInfo:
        features = self._features
        # Random tokens have no n-grams that repeat, so the floor is that of a step without drafts.
        if features.prompt_lookup_max and features.synthetic_acceptance_rate is None:
            features = Features(features.kv_cache_dtype)
        return ModelInfo.of(self._config, features)

    @cached_property
    def _engine(self) -> _core.Engine:
        """The engine's other settings are those that `shunter serve` would choose."""
        return driver.load(
            self._folder or self._config,
            device=self._machine.device,
            max_num_seqs=self._max_num_seqs,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.98,  # Qwen3-235B in 4 bits takes 89% of an H200.
            **asdict(self._layout),
            **asdict(self._features),
        )

    def _routing(
        self, workload: Workload, touched: float, uniform: float, seconds: float
    ) -> dict[str, float]:
        return routing_details(touched, uniform, seconds, self._folder is None and not workload.skew)

    def _decode(self, workload: Decode, check_error: float) -> Result:
        """With drafts, the time and the work are those of one token for each request, not of a step."""
        drafts, batch = self._features.num_speculative_tokens, workload.batch
        steps = max(TIMED_STEPS, math.ceil(TIMED_DRAFTS / (batch * drafts)) if drafts else 0)
        rate = self._features.synthetic_acceptance_rate or 0
        expected_tokens_a_step = sum(rate**accepted for accepted in range(drafts + 1))
        if batch * workload.context > (
            room := self._engine.info().kv_cache_tokens * self._layout.data_parallel_size
        ):
            raise CheckFailed(f"{batch * workload.context:,} tokens do not fit in a KV cache of {room:,}")
        # The timed steps are centred on the context that was asked for.
        length = max(1, workload.context - WARM_TOKENS - round(steps * expected_tokens_a_step / 2))
        requests = []
        for seed, copies in enumerate(zipf_counts(batch, batch, workload.skew)):
            prompt = driver.random_prompt(self._engine, length, self._source)
            requests += [driver.request(prompt, seed=seed, **asdict(workload.sampling))] * copies
        timing = time_decode(self._engine, requests, steps)

        context = length + timing.mean_generated
        touched = timing.per_step("experts_touched")
        uniform = uniformly_touched(self._model, batch)
        details = {"mean_context": context} | self._routing(workload, touched, uniform, timing.seconds)
        tokens_a_step = 1.0
        if drafts:
            tokens_a_step = timing.per_step("generation_tokens") / batch
            details["step_us"] = timing.seconds * 1e6
            details["tokens_a_step"] = tokens_a_step
            details["acceptance_rate"] = timing.accepted_per_step() / (batch * drafts)
        work = step_work(self._model, batch, 1, context, touched, self._layout) / tokens_a_step
        seconds = timing.seconds / tokens_a_step
        return Result(self._machine, seconds, work, check_error, tokens=batch, details=details)

    def _prefill(self, workload: Prefill, check_error: float) -> Result:
        engine = self._engine

        def once() -> float:
            prompt = zipf_sample(workload.tokens, engine.info().vocab_size, workload.skew, self._source)
            request = driver.request(prompt, max_tokens=1)
            begin = time.perf_counter()
            driver.complete(engine, [request])
            return time.perf_counter() - begin

        runs = TIMED_LONG_PREFILLS if once() > LONG_PREFILL_SECONDS else TIMED_PREFILLS
        start = engine.stats()
        seconds = statistics.median(once() for _ in range(runs))
        chunks = math.ceil(workload.tokens / engine.info().max_num_batched_tokens)
        touched = (engine.stats().experts_touched - start.experts_touched) / (runs * chunks)
        uniform = uniformly_touched(self._model, 1, workload.tokens / chunks)
        details = {"steps": chunks} | self._routing(workload, touched, uniform, seconds)
        work = step_work(self._model, 1, workload.tokens, workload.tokens, touched, self._layout)
        return Result(self._machine, seconds, work, check_error, tokens=workload.tokens, details=details)
