"""What one server of a layout can do in each role."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shunter._core import Role
from shunter.model_info.presets import Layout
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.memory import PAGE_TOKENS, Limits, Memory, divide
from shunter.plan.cost.step import Step, StepTimer
from shunter.plan.search.layouts import ranks_of
from shunter.plan.search.scenario import Question

MOST_SEQUENCES = 4096
STEP_TOKENS = (512, 1024, 2048, 4096, 8192)
PREFILLER_SEQUENCES = range(8, 257)
AS_GOOD = 0.98  # Larger buffers must gain more than this leaves.


@dataclass(frozen=True)
class Point:
    """A server at full load."""

    layout: Layout
    limits: Limits
    memory: Memory
    requests_per_second: float
    decode_speed: float | None = None  # Tokens a second for each user.
    prefill_seconds: float | None = None  # Of the average prompt, with no queue.
    meets_goals: bool = True

    @property
    def gpus(self) -> int:
        return ranks_of(self.layout)


class Server:
    def __init__(self, question: Question, layout: Layout) -> None:
        self._question, self._traffic, self.layout = question, question.traffic, layout
        self.share = question.share(layout)
        kernels = Kernels(question.cluster.gpu, weight_only=self.share.weight_only)
        self._timer = StepTimer(self.share, question.cluster, kernels)
        self._width = question.settings.drafts + 1
        self._replicas = layout.data_parallel_size
        self.uses_network = question.cluster.node_size(self.share.ranks) < self.share.ranks

    def best(self, role: Role) -> Point | None:
        """The most requests within the goals, or else the nearest to them. None if it does not fit."""
        if role == Role.prefill:
            return _choose(self._prefilling(tokens) for tokens in STEP_TOKENS)
        budgets = STEP_TOKENS if role == Role.both else (0,)
        return _choose(self._fullest(tokens, halved) for tokens in budgets for halved in self._halvings)

    def curve(self, point: Point) -> list[Point]:
        """The same server at every batch that fits, whatever the goals."""
        tokens = point.limits.step_tokens if point.limits.role == Role.both else 0
        batches = sorted({round(1.2**power) for power in range(46)} | {point.limits.sequences - bool(tokens)})
        each = (
            [found for halved in self._halvings if (found := self._decoding(batch, tokens, halved))]
            for batch in batches
        )
        return [max(points, key=lambda one: one.requests_per_second) for points in each if points]

    def halving_tokens(self, sequences: int) -> int:
        """The least tokens in a replica's step from which two micro-batches are the faster."""

        def pays(batch: int) -> bool:
            step = Step(batch, self._traffic.decode_context, self._width)
            return self._timer.seconds(replace(step, halved=True)) < self._timer.seconds(step)

        return bisect_left(range(sequences), True, lo=2, key=pays) * self._width

    def least_bytes(self) -> float:
        """That a rank needs to decode the longest request alone."""
        memory = self._divide(Limits(Role.decode, 1, self._width))
        return memory.weights + memory.working + memory.state + self._longest * self.share.kv_bytes_per_token

    @property
    def _halvings(self) -> tuple[bool, ...]:
        return (False, True) if self.uses_network else (False,)

    @property
    def _longest(self) -> int:
        """With the drafts that the device may write past its end, in whole pages."""
        return math.ceil((self._traffic.longest + 3 * (self._width - 1)) / PAGE_TOKENS) * PAGE_TOKENS

    def _divide(self, limits: Limits) -> Memory:
        return divide(self._question.allowed_bytes, self.share, self._question.cluster, limits)

    def _fullest(self, step_tokens: int, halved: bool) -> Point | None:
        def fails(batch: int) -> bool:
            point = self._decoding(batch, step_tokens, halved)
            return point is None or not point.meets_goals

        least = 2 if halved else 1
        if fails(least):
            return self._decoding(least, step_tokens, halved)
        too_many = bisect_left(range(MOST_SEQUENCES + 1), True, lo=least, key=fails)
        return self._decoding(too_many - 1, step_tokens, halved)

    def _decoding(self, batch: int, step_tokens: int, halved: bool) -> Point | None:
        """A decoder with `batch` sequences a replica. With `step_tokens`, it runs their prompts too."""
        traffic, tokens_a_step = self._traffic, self._question.settings.tokens_a_step
        held = batch * (traffic.decode_context + PAGE_TOKENS / 2)
        running: float = batch
        limits = Limits(Role.decode, batch, batch * self._width, halved)
        # For each sequence that decodes, a step must take in this many tokens of new prompts.
        intake = tokens_a_step * traffic.input_tokens / traffic.output_tokens
        if step_tokens:
            limits = Limits(Role.both, batch + 1, step_tokens, halved)  # One more is for the next prompt.
            running, held = min(batch, step_tokens / (self._width + intake)), held + traffic.input_tokens
        is_valid = limits.sequences <= min(MOST_SEQUENCES, limits.step_tokens // self._width)
        if not is_valid or batch - running >= 1 or (halved and batch < 2):
            return None
        memory = self._divide(limits)
        if memory.kv_tokens < max(self._longest, held if batch > 1 else 0):
            return None

        step = Step(running, traffic.decode_context, self._width, halved=halved)
        seconds, prefill_seconds = self._timer.seconds(step), None
        if step_tokens:
            seconds, prefill_seconds = self._with_prompts(step, seconds, running * intake, step_tokens)
        rate = running * tokens_a_step / traffic.output_tokens / seconds
        if not step_tokens:
            rate = min(rate, self._handoffs_per_second())
        return self._point(limits, memory, rate, tokens_a_step / seconds, prefill_seconds)

    def _with_prompts(
        self, step: Step, seconds: float, intake: float, step_tokens: int
    ) -> tuple[float, float]:
        """The average step's time, and a prompt's. A prompt on one replica holds up all the others."""
        prompt = self._traffic.input_tokens
        chunk = max(min(prompt, step_tokens - step.tokens), intake)
        chance = intake / chunk
        any_chance = 1 - (1 - chance) ** self._replicas
        load = (step.tokens + chunk * chance / any_chance) / (step.tokens + chunk)
        mixed = self._timer.seconds(
            replace(
                step,
                prompt_tokens=chunk,
                prompt_context=self._traffic.prompt_context,
                load=load,
                halved=False,
            )
        )
        return seconds + any_chance * (mixed - seconds), mixed * max(prompt / chunk, 1)

    def _prefilling(self, step_tokens: int) -> Point | None:
        prompt = self._traffic.input_tokens
        sequences = min(
            max(math.ceil(2 * step_tokens / prompt), PREFILLER_SEQUENCES[0]), PREFILLER_SEQUENCES[-1]
        )
        limits = Limits(Role.prefill, min(sequences, step_tokens // self._width), step_tokens)
        memory = self._divide(limits)
        if memory.kv_tokens < self._longest + step_tokens:
            return None

        def seconds(tokens: float) -> float:
            return self._timer.seconds(
                Step(prompt_tokens=tokens, prompt_context=self._traffic.prompt_context)
            )

        full, chunks = min(step_tokens, limits.sequences * prompt), math.ceil(prompt / step_tokens)
        rate = min(full / prompt / seconds(full), self._handoffs_per_second())
        return self._point(limits, memory, rate, None, chunks * seconds(prompt / chunks))

    def _handoffs_per_second(self) -> float:
        """Of a replica. Each rank's part of a prompt's cache passes its own NICs."""
        nbytes = self._traffic.input_tokens * self.share.kv_bytes_per_token + self.share.state_bytes
        return self._question.cluster.network.bytes_per_second / nbytes

    def _point(
        self, limits: Limits, memory: Memory, rate: float, speed: float | None, prefill_seconds: float | None
    ) -> Point:
        """`rate` is a replica's."""
        goals = self._question.goals
        is_fast = speed is None or speed >= goals.min_decode_speed
        is_prompt = (prefill_seconds or 0) <= (goals.max_prefill_seconds or math.inf)
        return Point(
            self.layout, limits, memory, rate * self._replicas, speed, prefill_seconds, is_fast and is_prompt
        )


def _choose(candidates: Iterable[Point | None]) -> Point | None:
    """They come in the order of their buffers' sizes."""
    points = [point for point in candidates if point]
    if good := [point for point in points if point.meets_goals]:
        most = max(point.requests_per_second for point in good)
        return next(point for point in good if point.requests_per_second >= AS_GOOD * most)
    return max(points, key=lambda point: point.decode_speed or -(point.prefill_seconds or 0), default=None)
