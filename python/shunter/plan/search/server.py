"""What one server of a layout can do in each role."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shunter._core import Role
from shunter.model_info.settings import Layout
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.memory import Limits, Memory, divide
from shunter.plan.cost.step import Step, StepTimer
from shunter.plan.search.scenario import Scenario

MAX_SEQUENCES = 4096
STEP_TOKENS = (512, 1024, 2048, 4096, 8192)
PREFILLER_SEQUENCES = range(8, 257)
NEARLY_BEST = 0.98  # Smaller buffers are preferred if they reach this share of the best throughput.


@dataclass(frozen=True)
class OperatingPoint:
    """A server at full load."""

    layout: Layout
    limits: Limits
    memory: Memory
    requests_per_second: float
    decode_speed: float | None = None  # Tokens a second for each user.
    prefill_seconds: float | None = None  # The average prompt's time, without queueing.
    meets_goals: bool = True

    @property
    def gpus(self) -> int:
        return self.layout.ranks


class Server:
    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        self._scenario, self._traffic, self.layout = scenario, scenario.traffic, layout
        self.shard = scenario.model.info.shard(layout)
        self._shortened = scenario.model.shortened.shard(layout)
        kernels = Kernels(scenario.cluster.gpu, weight_only=self.shard.weight_only)
        self._timer = StepTimer(self.shard, scenario.cluster, kernels)
        self._width = scenario.settings.drafts + 1
        self._dp_ranks = layout.data_parallel_size
        self.uses_network = scenario.cluster.node_size(layout.ranks) < layout.ranks

    def best(self, role: Role) -> OperatingPoint | None:
        """Finds the most requests within the goals, or else the nearest miss, or None if nothing fits."""
        if role == Role.prefill:
            return _choose(self._prefilling(tokens) for tokens in STEP_TOKENS)
        budgets = STEP_TOKENS if role == Role.both else (0,)
        return _choose(
            self._largest_batch(tokens, micro_batched)
            for tokens in budgets
            for micro_batched in self._micro_batch_choices
        )

    def curve(self, point: OperatingPoint) -> list[OperatingPoint]:
        """The same server at every batch that fits, whatever the goals."""
        tokens = point.limits.step_tokens if point.limits.role == Role.both else 0
        batches = sorted({round(1.2**power) for power in range(46)} | {point.limits.sequences - bool(tokens)})
        each = (
            [
                found
                for micro_batched in self._micro_batch_choices
                if (found := self._decoding(batch, tokens, micro_batched))
            ]
            for batch in batches
        )
        return [max(points, key=lambda one: one.requests_per_second) for points in each if points]

    def dbo_threshold(self, sequences: int) -> int:
        """The fewest tokens in a DP rank's step at which two micro-batches are faster than one batch."""

        def pays(batch: int) -> bool:
            step = Step(batch, self._traffic.decode_context, self._width)
            return self._timer.seconds(replace(step, micro_batched=True)) < self._timer.seconds(step)

        return bisect_left(range(sequences), True, lo=2, key=pays) * self._width

    def can_serve_alone(self) -> bool:
        """Whether it has the memory to prefill and decode the longest request, at any speed."""
        return any(self._decoding(1, tokens, micro_batched=False) for tokens in STEP_TOKENS)

    def least_bytes(self) -> float:
        """The memory that a rank needs to decode the longest request alone."""
        memory = self._divide(Limits(Role.decode, 1, self._width))
        return memory.weights + memory.working + memory.state + self._longest * self.shard.kv_bytes_per_token

    @property
    def _micro_batch_choices(self) -> tuple[bool, ...]:
        return (False, True) if self.uses_network else (False,)

    @property
    def _longest(self) -> int:
        """The longest request's tokens in whole pages, with the drafts that may be written past its end."""
        page = self.shard.page_tokens
        return math.ceil((self._traffic.longest + 3 * (self._width - 1)) / page) * page

    def _divide(self, limits: Limits) -> Memory:
        scratch = self._shortened.scratch_bytes(limits.step_tokens, limits.sequences)
        return divide(self._scenario.allowed_bytes, self.shard, self._scenario.cluster, limits, scratch)

    def _largest_batch(self, step_tokens: int, micro_batched: bool) -> OperatingPoint | None:
        def fails(batch: int) -> bool:
            point = self._decoding(batch, step_tokens, micro_batched)
            return point is None or not point.meets_goals

        least = 2 if micro_batched else 1
        if fails(least):
            return self._decoding(least, step_tokens, micro_batched)
        too_many = bisect_left(range(MAX_SEQUENCES + 1), True, lo=least, key=fails)
        return self._decoding(too_many - 1, step_tokens, micro_batched)

    def _decoding(self, batch: int, step_tokens: int, micro_batched: bool) -> OperatingPoint | None:
        """A decoder with `batch` sequences on each DP rank. With `step_tokens`, it runs their prompts too."""
        traffic, tokens_per_step = self._traffic, self._scenario.settings.tokens_per_step
        held = batch * (traffic.decode_context + self.shard.page_tokens / 2)
        running: float = batch
        limits = Limits(Role.decode, batch, batch * self._width, micro_batched)
        # For each sequence that decodes, a step must take in this many tokens of new prompts.
        prompt_inflow = tokens_per_step * traffic.computed_tokens / traffic.output_tokens
        if step_tokens:
            # One more sequence holds the next prompt.
            limits = Limits(Role.both, batch + 1, step_tokens, micro_batched)
            running, held = (
                min(batch, step_tokens / (self._width + prompt_inflow)),
                held + traffic.input_tokens,
            )
        is_valid = limits.sequences <= min(MAX_SEQUENCES, limits.step_tokens // self._width)
        if not is_valid or batch - running >= 1 or (micro_batched and batch < 2):
            return None
        memory = self._divide(limits)
        if memory.kv_tokens < max(self._longest, held if batch > 1 else 0):
            return None

        step = Step(running, traffic.decode_context, self._width, micro_batched=micro_batched)
        seconds, prefill_seconds = self._timer.seconds(step), None
        if step_tokens:
            seconds, prefill_seconds = self._with_prompts(step, seconds, running * prompt_inflow, step_tokens)
        rate = running * tokens_per_step / traffic.output_tokens / seconds
        if not step_tokens:
            rate = min(rate, self._handoffs_per_second())
        return self._point(limits, memory, rate, tokens_per_step / seconds, prefill_seconds)

    def _with_prompts(
        self, step: Step, seconds: float, prompt_inflow: float, step_tokens: int
    ) -> tuple[float, float]:
        """The average step's time, and a prompt's. A prompt on one DP rank holds up all the others."""
        prompt = self._traffic.computed_tokens
        chunk = max(min(prompt, step_tokens - step.tokens), prompt_inflow)
        chance = prompt_inflow / chunk
        any_chance = 1 - (1 - chance) ** self._dp_ranks
        load = (step.tokens + chunk * chance / any_chance) / (step.tokens + chunk)
        mixed = self._timer.seconds(
            replace(
                step,
                prompt_tokens=chunk,
                prompt_context=self._traffic.prompt_context,
                cached_tokens=self._traffic.cached_behind(chunk),
                load=load,
                micro_batched=False,
            )
        )
        return seconds + any_chance * (mixed - seconds), mixed * max(prompt / chunk, 1)

    def _prefilling(self, step_tokens: int) -> OperatingPoint | None:
        prompt = self._traffic.computed_tokens
        sequences = min(
            max(math.ceil(2 * step_tokens / prompt), PREFILLER_SEQUENCES[0]), PREFILLER_SEQUENCES[-1]
        )
        limits = Limits(Role.prefill, min(sequences, step_tokens // self._width), step_tokens)
        memory = self._divide(limits)
        if memory.kv_tokens < self._longest + step_tokens:
            return None

        def seconds(tokens: float) -> float:
            context, cached = self._traffic.prompt_context, self._traffic.cached_behind(tokens)
            return self._timer.seconds(
                Step(prompt_tokens=tokens, prompt_context=context, cached_tokens=cached)
            )

        # A prompt takes room for its cached part too.
        prompts = min(limits.sequences, memory.kv_tokens / self._traffic.input_tokens)
        full, chunks = min(step_tokens, prompts * prompt), math.ceil(prompt / step_tokens)
        rate = min(full / prompt / seconds(full), self._handoffs_per_second())
        return self._point(limits, memory, rate, None, chunks * seconds(prompt / chunks))

    def _handoffs_per_second(self) -> float:
        """The limit for one DP rank. Each rank sends its part of the new pages through its own NICs."""
        nbytes = self._traffic.computed_tokens * self.shard.kv_bytes_per_token + self.shard.state_bytes
        return self._scenario.cluster.network.bytes_per_second / nbytes

    def _point(
        self, limits: Limits, memory: Memory, rate: float, speed: float | None, prefill_seconds: float | None
    ) -> OperatingPoint:
        """`rate` is the requests a second of one DP rank."""
        goals = self._scenario.goals
        is_fast = speed is None or speed >= goals.min_decode_speed
        prefills_in_time = (prefill_seconds or 0) <= (goals.max_prefill_seconds or math.inf)
        return OperatingPoint(
            self.layout,
            limits,
            memory,
            rate * self._dp_ranks,
            speed,
            prefill_seconds,
            is_fast and prefills_in_time,
        )


def _choose(candidates: Iterable[OperatingPoint | None]) -> OperatingPoint | None:
    """The candidates come in the order of their buffers' sizes, smallest first."""
    points = [point for point in candidates if point]
    if good := [point for point in points if point.meets_goals]:
        most = max(point.requests_per_second for point in good)
        return next(point for point in good if point.requests_per_second >= NEARLY_BEST * most)
    return max(points, key=lambda point: point.decode_speed or -(point.prefill_seconds or 0), default=None)
