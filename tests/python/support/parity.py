"""Compares an engine's log-probabilities with transformers'.

The engine generates, and transformers then scores the same tokens in float32. In float32 the two must agree
closely. At a lower precision the yardstick is how far transformers itself moves at that precision.
It bounds the median error, over all tokens and in each request, and a high percentile of the tokens' errors.
"""

import contextlib
import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import topk  # `near_ties` replaces the module's.

import quantized_rows
from checkpoints import BLOCK
from near_ties import recorded_routing, swapped_near_ties
from reference import load_reference
from shunter.bench import driver

TOP = 20
NEVER_FP8 = (
    "mlp.gate.weight",
    "router.weight",
    "_gate.weight",
    "in_proj_a.weight",
    "in_proj_b.weight",
    "weights_proj.weight",
)
FLOAT32_TOLERANCE = 1e-4
# In yardsticks.
MEDIAN_LIMIT = 2
REQUEST_LIMIT = 5
# A second rounded run of transformers has its high percentile at under twice the first one's yardstick.
PERCENTILE_LIMIT = 2 * MEDIAN_LIMIT

torch.set_num_threads(1)  # Its threads spin between small ops, which is many times slower on a busy machine.


@dataclass
class Answer:
    prompt: list[int]
    outputs: list

    @property
    def tokens(self):
        return [output.token for output in self.outputs]

    def claims(self):
        """Token ids and their log-probabilities, both [steps, 1 + TOP]: the chosen one, then the best."""
        rows = [[(output.token, output.logprob), *output.top_logprobs] for output in self.outputs]
        ids = torch.tensor([[token for token, _ in row] for row in rows])
        return ids, torch.tensor([[logprob for _, logprob in row] for row in rows])


def random_prompts(engine, lengths, seed=0):
    source = random.Random(seed)
    return [driver.random_prompt(engine, length, source) for length in lengths]


def generate(engine, prompts, new_tokens):
    """Submits all at once. Even-numbered requests are greedy, and the others sample."""
    requests = [
        driver.request(prompt, max_tokens=new_tokens, temperature=index % 2, seed=index, top_logprobs=TOP)
        for index, prompt in enumerate(prompts)
    ]
    answers = [Answer(*pair) for pair in zip(prompts, driver.complete(engine, requests), strict=True)]
    assert [len(answer.outputs) for answer in answers] == [new_tokens] * len(prompts)
    assert all(
        output.logprob == output.top_logprobs[0][1] for answer in answers[::2] for output in answer.outputs
    )
    return answers


def assert_same_tokens(answers, expected):
    """Of two runs in float32."""
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    own, other = ([output.logprob for one in run for output in one.outputs] for run in (answers, expected))
    assert own == pytest.approx(other, abs=FLOAT32_TOLERANCE)


def rounded_to_fp8(values, scale):
    """Keeps E4M3's four significant bits of `values / scale`, at any exponent."""
    fraction, exponent = torch.frexp(values.float() / scale)
    return (torch.ldexp((16 * fraction).round() / 16, exponent) * scale).to(values.dtype)


def rounding_cache(model, key_scale=1.0, value_scale=1.0):
    """An empty cache that rounds keys and values to FP8, or latents but not the rotary keys beside them."""
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys, values, *arguments, **options):
            keys = rounded_to_fp8(keys, key_scale)
            if not hasattr(model.config, "kv_lora_rank"):
                values = rounded_to_fp8(values, value_scale)
            return super().update(keys, values, *arguments, **options)

    def round_entries(update, name, entries):
        return update(name, rounded_to_fp8(entries, key_scale) if name == "compressor" else entries)

    cache = RoundingCache(config=model.config)
    for layer in cache.layers:  # DeepSeek-V4's compressed entries do not pass through `update`.
        if hasattr(layer, "update_compressor_states"):
            layer.update_compressor_states = partial(round_entries, layer.update_compressor_states)
    return cache


@torch.inference_mode()
def scores(model, answers, fp8_cache=False, cache_scales=()):
    """What `model` gives for each answer's claims, then its own best values: no better token may hide."""
    results = [None] * len(answers)
    # Answers of one shape share a pass: transformers spends its time looping over experts.
    shapes = [(len(answer.prompt), len(answer.outputs)) for answer in answers]
    for shape in set(shapes):
        alike = [index for index in range(len(answers)) if shapes[index] == shape]
        for start in range(0, len(alike), 16):
            indices = alike[start : start + 16]
            tokens = torch.tensor(
                [answers[i].prompt + answers[i].tokens[:-1] for i in indices], device=model.device
            )
            cache = rounding_cache(model, *cache_scales) if fp8_cache else None
            logits = model(tokens, logits_to_keep=shape[1], past_key_values=cache, use_cache=fp8_cache).logits
            for index, logprobs in zip(indices, logits.float().log_softmax(-1), strict=True):
                named = logprobs.gather(1, answers[index].claims()[0].to(model.device))
                results[index] = torch.cat([named, topk(logprobs, TOP).values], 1).cpu()
    return results


def errors(answers, exact):
    claimed = [answer.claims()[1] for answer in answers]
    return [
        (torch.cat([own, own[:, 1:]], 1) - truth).abs() for own, truth in zip(claimed, exact, strict=True)
    ]


def high_percentile(values):
    """The 99.5th, less two tokens: about one in a thousand gets other experts though no tie was near."""
    return values.sort().values[max(0, len(values) - 3 - len(values) // 200)]


def assert_exact(answers, model, tolerance=FLOAT32_TOLERANCE):
    worst = torch.cat(errors(answers, scores(model, answers))).max().item()
    print(f"worst error {worst:.1e}")
    assert worst <= tolerance


@contextlib.contextmanager
def rounded_activations(model, form):
    """Rounds what enters each of the layers' projections: to FP8 in runs of 128 columns, or microscaled."""
    linear = torch.nn.functional.linear
    spared = [weight for name, weight in model.named_parameters() if name.endswith(NEVER_FP8)]
    spared.append(model.lm_head.weight)

    def round_run(run):
        if form != "fp8":
            return quantized_rows.decode(*quantized_rows.encode(run, form), form)
        scale = run.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (run / scale).to(torch.float8_e4m3fn).float() * scale

    def rounding_linear(values, weight, bias=None):
        if not any(weight is other for other in spared):
            width = values.shape[-1]
            runs = torch.nn.functional.pad(values.float(), (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
            values = round_run(runs).flatten(-2)[..., :width].to(values.dtype)
        return linear(values, weight, bias)

    torch.nn.functional.linear = rounding_linear
    try:
        yield
    finally:
        torch.nn.functional.linear = linear


class Oracle:
    """transformers on one checkpoint, in float32 and in BF16."""

    def __init__(self, folder, device="cpu"):
        self.exact = load_reference(folder, torch.float32, device)
        self.rounded = load_reference(folder, torch.bfloat16, device)

    def assert_close(self, answers, label, rounds_inputs=False, fp8_cache=False, form="fp8"):
        """With `rounds_inputs` the engine may have rounded activations to `form`, as CUDA prefill does."""
        exact = scores(self.exact, answers)
        rounding = rounded_activations(self.rounded, form) if rounds_inputs else contextlib.nullcontext()
        with rounding, recorded_routing() as routing:
            rounded = scores(self.rounded, answers, fp8_cache)
        with swapped_near_ties(routing):
            rerouted = scores(self.exact, answers) if routing else exact
        by_rounding, by_routing = ((torch.cat(run) - torch.cat(exact)).abs() for run in (rounded, rerouted))
        own = errors(answers, exact)
        assert torch.cat(own).isfinite().all()

        yardstick = by_rounding.median()
        median = torch.cat(own).median() / yardstick
        worst_request = max(error.median() for error in own) / yardstick
        # A token's yardstick is what rounding does to nine tokens in ten, or more if this one is sensitive.
        by_token = torch.maximum(by_rounding.mean(1), by_routing.mean(1))
        tokens = torch.cat(own).mean(1) / by_token.clamp(min=by_rounding.mean(1).quantile(0.9))
        percentile = high_percentile(tokens)
        print(
            f"{label}: median {median:.2f}x transformers' {yardstick:.4f} (limit {MEDIAN_LIMIT}),"
            f" worst request {worst_request:.2f}x ({REQUEST_LIMIT}),"
            f" high percentile {percentile:.2f}x ({PERCENTILE_LIMIT}),"
            f" worst of {len(tokens)} tokens {tokens.max():.2f}x"
        )
        assert percentile <= PERCENTILE_LIMIT, "the high percentile is too large"
        assert median <= MEDIAN_LIMIT
        assert worst_request <= REQUEST_LIMIT
