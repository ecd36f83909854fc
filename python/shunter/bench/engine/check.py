"""Checks each kind of layer of a model, at full width and with random weights, against the CPU in float32.

The CPU keeps the weights in their own format, so two layers of Kimi-K2 with all their experts take 22 GB.
"""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace

from shunter import _core
from shunter.bench import driver
from shunter.bench.report import CheckFailed
from shunter.model_info.configs import choosing_at_most, each_kind_of_layer, undamped
from shunter.model_info.facts import Config, ModelInfo
from shunter.model_info.formats import Format
from shunter.model_info.settings import NO_FEATURES, ONE_RANK, Features, Layout

SAMPLES = 32
SHORT_PROMPT = 8
LONG_PROMPT = 1024  # This is enough rows for the prefill kernels, and few enough for the reference.
CHOSEN_TOKENS = 768  # Sparse attention then drops tokens of that prompt.
# A tolerance is a share of the log-probabilities' standard deviation. Unrelated weights give about 1, and
# unrelated experts 0.17 or more.
BF16_TOLERANCE = 0.05
FP8_TOLERANCE = 0.1
PAIR_TOLERANCE = 0.15  # This applies between two runs that both round to FP8.


class EngineCheck:
    def __init__(
        self,
        config: Config,
        device: str,
        max_num_seqs: int,
        layout: Layout = ONE_RANK,
        features: Features = NO_FEATURES,
    ) -> None:
        config = choosing_at_most(undamped(each_kind_of_layer(config)), CHOSEN_TOKENS)
        model = ModelInfo.of(config)
        self._length = min(LONG_PROMPT + 2 * SAMPLES, model.max_positions)
        limits = {"max_model_len": self._length, "kv_cache_memory_bytes": 1 << 30}
        settings = asdict(layout) | asdict(replace(features, synthetic_acceptance_rate=None))
        self._tested = driver.load(config, device=device, max_num_seqs=max_num_seqs, **limits, **settings)
        self._exact = driver.load(config, device="cpu", dtype="float32", **limits)
        formats = {weight.format for block in model.blocks for weight in block.weights}
        rounds_to_fp8 = Format.FP8 in formats or features.fp8_cache
        self._tolerance = FP8_TOLERANCE if rounds_to_fp8 else BF16_TOLERANCE
        self._source = random.Random(0)

    def decode(self, batch: int) -> float:
        return self._compare([SHORT_PROMPT] * batch)

    def prefill(self, tokens: int) -> float:
        return self._compare([min(tokens, self._length - 2 * SAMPLES)])

    def _compare(self, lengths: Sequence[int]) -> float:
        """Takes the median error and not the worst, since rounding can change a token's expert."""
        prompts = [driver.random_prompt(self._tested, length, self._source) for length in lengths]
        steps = 1 + math.ceil(SAMPLES / len(prompts))
        requests = [driver.request(p, max_tokens=steps, seed=i) for i, p in enumerate(prompts)]
        answers = driver.complete(self._tested, requests)
        positions = [(index, step) for index in range(len(prompts)) for step in range(1, steps)]
        sampled = [(0, 0), *self._source.sample(positions, SAMPLES)]

        def forced(index: int, step: int) -> _core.Request:
            *history, token = (output.token for output in answers[index][: step + 1])
            return driver.request(
                prompts[index] + history, max_tokens=1, temperature=0, logit_bias={token: 100}
            )

        # The first goes alone, so that the others find its prompt in the prefix cache.
        scored = driver.complete(self._exact, [forced(*sampled[0])])
        scored += driver.complete(self._exact, [forced(*position) for position in sampled[1:]])
        expected = [answer[0].logprob for answer in scored]
        actual = [answers[index][step].logprob for index, step in sampled]
        if not all(map(math.isfinite, actual + expected)):
            raise CheckFailed(f"log-probabilities are not finite: {actual}, and in float32 {expected}")
        error = statistics.median(abs(a - e) for a, e in zip(actual, expected, strict=True))
        error /= statistics.stdev(expected)
        if error > self._tolerance:
            raise CheckFailed(
                f"log-probabilities differ from the CPU's in float32 by {error:.1%} of their spread,"
                f" and {self._tolerance:.0%} is allowed"
            )
        return error
