"""The host tier of the KV cache: how soon a prompt comes back from it, and what its copies cost decoding."""

import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, repeat

from shunter import _core
from shunter.bench import driver
from shunter.bench.report import CheckFailed, Machine
from shunter.model_info.facts import Config, ModelInfo

GIB = 2**30
PINNING_SECONDS = 120
TIMED_RESTORES = 7


@dataclass(frozen=True)
class OffloadResult:
    device: str
    seconds: float
    details: dict[str, float]

    def as_json(self, case: str) -> str:
        details = {name: round(value, 4) for name, value in self.details.items()}
        return json.dumps({"case": case, "us": round(self.seconds * 1e6, 1), "device": self.device} | details)

    def as_text(self, case: str) -> str:
        notes = ", ".join(f"{name.replace('_', ' ')} {value:,.4g}" for name, value in self.details.items())
        return f"{case} on {self.device}\n  time   {self.seconds * 1e6:12,.1f} us\n  beside {notes}"


def _wait_until_pinned(engine: _core.Engine) -> None:
    deadline = time.monotonic() + PINNING_SECONDS
    while (pinned := engine.stats().offload.pinned_bytes) < engine.info().kv_offloading_bytes:
        if time.monotonic() > deadline:
            raise CheckFailed(f"only {pinned:,} bytes of the host tier were pinned in {PINNING_SECONDS} s")
        time.sleep(0.01)


def _first_token(engine: _core.Engine, prompt: Sequence[int]) -> tuple[_core.Output, float]:
    request = driver.request(prompt, max_tokens=1, temperature=0)
    begin = time.perf_counter()
    [[output]] = driver.complete(engine, [request])
    return output, time.perf_counter() - begin


@dataclass(frozen=True)
class Restore:
    """The time to the first token of a prompt whose pages are all in host memory, and none on the device."""

    tokens: int

    def measure(self, machine: Machine, config: Config) -> OffloadResult:
        nbytes = self.tokens * ModelInfo.of(config).kv_bytes_per_token
        engine = driver.load(
            config, device=machine.device, max_num_seqs=1, kv_offloading_size=1.25 * nbytes / GIB + 0.25
        )
        prompt = driver.random_prompt(engine, self.tokens, random.Random(1))
        _, computing = _first_token(engine, prompt)
        expected, from_device = _first_token(engine, prompt)
        _wait_until_pinned(engine)

        times = []
        for _ in range(TIMED_RESTORES):
            engine.reset_prefix_cache(keeps_host_tier=True)
            before = engine.stats().offload
            output, seconds = _first_token(engine, prompt)
            restored = engine.stats().offload.restored_tokens - before.restored_tokens
            if restored != expected.cached_tokens or restored < 0.9 * self.tokens:
                raise CheckFailed(f"only {restored:,} of {self.tokens:,} tokens came from the host tier")
            if (output.token, output.logprob) != (expected.token, expected.logprob):
                raise CheckFailed("the prompt gave another answer than it did from the device's cache")
            times.append(seconds)
        median = statistics.median(times)
        details = {"computed_us": computing * 1e6, "on_device_us": from_device * 1e6}
        return OffloadResult(machine.name, median, details | {"gb_s": nbytes / median / 1e9})


@dataclass(frozen=True)
class DecodeWhileOffloading:
    """The mean step of a batch that decodes while other conversations take turns, one every few steps.

    Each turn comes back from the host tier and evicts another conversation to it. The baseline has the same
    turns, but all of one conversation, which stays on the device. The two alternate within one run.
    """

    batch: int
    context: int
    turn_tokens: int
    steps_between_turns: int
    conversations: int = 12
    turns_in_round: int = 6
    rounds: int = 2

    def measure(self, machine: Machine, config: Config) -> OffloadResult:
        token_bytes = ModelInfo.of(config).kv_bytes_per_token
        steps = self.turns_in_round * self.steps_between_turns
        longest = self.context + (4 * self.rounds + 2) * (steps + 2 * self.steps_between_turns)
        engine = driver.load(
            config,
            device=machine.device,
            max_num_seqs=self.batch + self.turns_in_round,
            kv_cache_memory_bytes=(self.batch * (longest + 64) + 3 * self.turn_tokens) * token_bytes,
            # It cannot hold all conversations, so that those on the device have to be stored again.
            kv_offloading_size=(self.conversations - 0.5) * self.turn_tokens * token_bytes / GIB,
        )
        source = random.Random(1)
        turns = [
            driver.random_prompt(engine, self.turn_tokens + 1, source) for _ in range(self.conversations)
        ]
        prompts = [driver.random_prompt(engine, self.context, source) for _ in range(self.batch)]
        for turn in turns:
            _first_token(engine, turn)
        _wait_until_pinned(engine)
        decoding = engine.submit([driver.request(prompt, seed=seed) for seed, prompt in enumerate(prompts)])
        try:
            waiting = set(decoding)
            while waiting:
                waiting -= {output.request for output in driver.next_outputs(engine)}
            requests = [driver.request(turn, max_tokens=1) for turn in turns]
            return self._compare(machine, engine, cycle(requests))
        finally:
            for number in decoding:
                engine.cancel(number)

    def _compare(
        self, machine: Machine, engine: _core.Engine, turns: Iterator[_core.Request]
    ) -> OffloadResult:
        latest = next(turns)

        def next_turn() -> _core.Request:
            nonlocal latest
            return (latest := next(turns))

        def same_turn() -> _core.Request:
            return latest

        self._round(engine, next_turn)
        start = engine.stats()
        spent = {next_turn: [0.0, 0], same_turn: [0.0, 0]}
        # This order cancels the growth of the context.
        for order in repeat((same_turn, next_turn, next_turn, same_turn), self.rounds):
            for turn in order:
                seconds, steps = self._round(engine, turn)
                spent[turn] = [spent[turn][0] + seconds, spent[turn][1] + steps]
        end = engine.stats()

        wanted = 2 * self.rounds * self.turns_in_round * self.turn_tokens
        restored = end.offload.restored_tokens - start.offload.restored_tokens
        missed = (end.prompt_tokens - end.cached_prompt_tokens) - (
            start.prompt_tokens - start.cached_prompt_tokens
        )
        if end.preemptions or restored < 0.9 * wanted or missed > 0.01 * wanted:
            raise CheckFailed(
                f"{restored:,} of {wanted:,} tokens came from the host tier and {missed:,} were computed,"
                f" with {end.preemptions} preemptions"
            )
        offloading, baseline = (seconds / steps for seconds, steps in (spent[next_turn], spent[same_turn]))
        busy = spent[next_turn][0] * 1e9
        details = {
            "baseline_us": baseline * 1e6,
            "slowdown": offloading / baseline - 1,
            "store_gb_s": (end.offload.stored_bytes - start.offload.stored_bytes) / busy,
            "load_gb_s": (end.offload.loaded_bytes - start.offload.loaded_bytes) / busy,
        }
        return OffloadResult(machine.name, offloading, details)

    def _round(self, engine: _core.Engine, turn: Callable[[], _core.Request]) -> tuple[float, int]:
        """Returns the seconds and the steps that it took."""
        driver.next_outputs(engine)
        first, begin = engine.stats().steps, time.perf_counter()
        open_turns: set[int] = set()
        sent = steps = 0
        while open_turns or steps < self.turns_in_round * self.steps_between_turns:
            if sent < min(math.ceil((steps + 1) / self.steps_between_turns), self.turns_in_round):
                open_turns.update(engine.submit([turn()]))
                sent += 1
            open_turns -= {output.request for output in driver.next_outputs(engine)}
            steps = engine.stats().steps - first
        return time.perf_counter() - begin, steps
