"""What DP ranks gain by working while their tokens travel, over a link that is made slow on purpose."""

import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from shunter import _core
from shunter.bench import driver
from shunter.bench.engine.check import PAIR_TOLERANCE
from shunter.bench.engine.decode_timing import WARM_TOKENS, DecodeTiming, time_decode
from shunter.bench.report import CheckFailed, Machine
from shunter.model_info.facts import Config, ModelInfo
from shunter.model_info.presets import PRESETS, scaled_down

NO_OVERLAP = "no overlap"
MODES: dict[str, dict[str, object]] = {
    NO_OVERLAP: {"overlap_shared_experts": False, "enable_dbo": False},
    "shared experts": {"overlap_shared_experts": True, "enable_dbo": False},
    "micro-batches": {"overlap_shared_experts": True, "enable_dbo": True, "dbo_decode_token_threshold": 2},
}
VOCABULARY = 1024  # The real head would outweigh a few layers, and nothing travels while it runs.
SPARE_TOKENS = 512  # The engine runs on while this thread is late.

Answers = Sequence[Sequence[_core.Output]]


@dataclass(frozen=True)
class StepTimes:
    """A step's seconds without and with the delay."""

    fast_link: float
    slow_link: float

    @property
    def cost(self) -> float:
        return self.slow_link - self.fast_link


@dataclass(frozen=True)
class OverlapResult:
    device: str
    delay_us: int
    times: dict[int, dict[str, StepTimes]]  # The keys are the batch and the mode.
    check_error: float

    def rows(self) -> Iterator[tuple[int, str, StepTimes, float | None, float]]:
        """Yields each time with the share of the delay's cost that is hidden, and the speed-up."""
        for batch, modes in self.times.items():
            plain = modes[NO_OVERLAP]
            for mode, times in modes.items():
                hidden = 1 - times.cost / plain.cost if plain.cost > 0 else None
                yield batch, mode, times, hidden, plain.slow_link / times.slow_link

    def as_json(self, case: str) -> str:
        rows = [
            {
                "batch": batch,
                "mode": mode,
                "us": round(times.fast_link * 1e6, 1),
                "delayed_us": round(times.slow_link * 1e6, 1),
                "share_hidden": None if hidden is None else round(hidden, 3),
                "speed_up": round(speed_up, 3),
            }
            for batch, mode, times, hidden, speed_up in self.rows()
        ]
        summary = {"case": case, "device": self.device, "delay_us": self.delay_us}
        return json.dumps(summary | {"check_error": round(self.check_error, 4), "steps": rows})

    def as_text(self, case: str) -> str:
        lines = [
            f"{case} on {self.device}, which the ranks share; each write is delayed by {self.delay_us:,} us",
            f"  {'batch':>5}  {'':14}{'step, us':>12}{'delayed, us':>14}{'hidden':>9}{'speed-up':>10}",
        ]
        for batch, mode, times, hidden, speed_up in self.rows():
            share = "-" if hidden is None else f"{hidden:.0%}"
            lines.append(
                f"  {batch:5}  {mode:14}{times.fast_link * 1e6:12,.0f}{times.slow_link * 1e6:14,.0f}"
                f"{share:>9}{speed_up:9.2f}x"
            )
        return "\n".join([*lines, f"  check  error {self.check_error:.2%}"])


def _has_shared_expert(preset: str) -> bool:
    moe = ModelInfo.of(PRESETS[preset]).moe
    return moe is not None and bool(moe.projections)


@dataclass(frozen=True)
class Overlap:
    """A few layers of a preset, with random weights. The defaults are for a GPU."""

    preset: str
    batches: tuple[int, ...] = (8, 32, 128, 256)  # The requests of each DP rank.
    delay_us: int = 100
    dp_ranks: int = 2
    layers: int = 4
    experts: int = 16
    shrink: int = 1
    context: int = 32
    steps: int = 32
    rounds: int = 1
    dtype: str = "bfloat16"

    @classmethod
    def usual(cls, preset: str, device: str) -> Self:
        if device == "cuda":
            return cls(preset)
        narrow = cls(preset, (2, 8, 32), layers=2, shrink=4, context=4, dtype="float32")
        # The threads that move tokens share the ranks' cores, so the delay must dwarf a time slice.
        return replace(narrow, delay_us=10_000, steps=8, rounds=5)

    def config(self) -> Config:
        if self.preset not in PRESETS or not _has_shared_expert(self.preset):
            suitable = ", ".join(filter(_has_shared_expert, PRESETS))
            raise _core.InvalidInput(f"the model is {self.preset!r}, but must be one of {suitable}")
        return scaled_down(
            self.preset, layers=self.layers, experts=self.experts, shrink=self.shrink, vocabulary=VOCABULARY
        )

    def measure(self, machine: Machine) -> OverlapResult:
        """The modes take turns, and each keeps its best round: a busy machine only ever adds time."""
        best: dict[tuple[int, str, int], float] = defaultdict(lambda: math.inf)
        expected: dict[int, Answers] = {}
        config, error = self.config(), 0.0
        for _, mode, delay in product(range(self.rounds), MODES, (0, self.delay_us)):
            for batch, timing in self._run(config, machine.device, mode, delay).items():
                best[batch, mode, delay] = min(best[batch, mode, delay], timing.seconds)
                expected.setdefault(batch, timing.answers)
                what = f"{mode}, at a batch of {batch},"
                error = max(error, self._compare(timing.answers, expected[batch], what))
        times = {
            batch: {mode: StepTimes(best[batch, mode, 0], best[batch, mode, self.delay_us]) for mode in MODES}
            for batch in self.batches
        }
        return OverlapResult(machine.name, self.delay_us, times, error)

    def _run(self, config: Config, device: str, mode: str, delay_us: int) -> dict[int, DecodeTiming]:
        most = max(self.batches)
        length = self.context + WARM_TOKENS + self.steps + SPARE_TOKENS
        float32_kv_bytes = 2 * ModelInfo.of(config).kv_bytes_per_token
        engine = driver.load(
            config,
            device=device,
            dtype=self.dtype,
            data_parallel_size=self.dp_ranks,
            ranks_per_node=1,
            transport="local",
            link_delay_seconds=delay_us / 1e6,
            max_num_seqs=most,
            max_num_batched_tokens=4 * most,  # Buffers for long prompts would only slow each load.
            max_model_len=length,
            kv_cache_memory_bytes=most * length * float32_kv_bytes,
            enable_prefix_caching=False,
            **MODES[mode],
        )
        try:
            return {batch: time_decode(engine, self._requests(batch), self.steps) for batch in self.batches}
        finally:
            engine.close()

    def _requests(self, batch: int) -> list[_core.Request]:
        source = random.Random(batch)
        requests = []
        for seed in range(batch * self.dp_ranks):
            *prompt, token = source.choices(range(VOCABULARY), k=self.context + 1)
            # Rounding would send two runs down different paths, so below float32 the tokens are dictated.
            bias = {} if self.dtype == "float32" else {token: 100}
            requests.append(driver.request(prompt, seed=seed, logit_bias=bias))
        return requests

    def _compare(self, answers: Answers, expected: Answers, what: str) -> float:
        """Takes the upper quartile of the requests' median errors, so that one wrong micro-batch shows."""
        pairs = [list(zip(one, other, strict=False)) for one, other in zip(answers, expected, strict=True)]
        if any(own.token != other.token for request in pairs for own, other in request):
            raise CheckFailed(f"{what} changed the tokens")
        if not all(math.isfinite(own.logprob) for request in pairs for own, _ in request):
            raise CheckFailed(f"{what} gave log-probabilities that are not finite")
        errors = [statistics.median(abs(a.logprob - b.logprob) for a, b in request) for request in pairs]
        spread = statistics.stdev(output.logprob for answer in expected for output in answer)
        error = statistics.quantiles(errors, method="inclusive")[-1] / spread
        if error > PAIR_TOLERANCE:
            raise CheckFailed(
                f"{what} moved log-probabilities by {error:.1%} of their spread,"
                f" and {PAIR_TOLERANCE:.0%} is allowed"
            )
        return error
