"""The least work that a step of a model needs, from which a benchmark's floor follows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from shunter.model_info.facts import ModelInfo, Stack, Weight, WeightRole
from shunter.model_info.formats import STATE_BYTES, Format
from shunter.model_info.settings import ONE_RANK, Layout


@dataclass(frozen=True)
class Work:
    """What cannot be avoided: bytes from memory, and arithmetic at each precision."""

    bytes: float
    bf16_flops: float = 0
    fp8_flops: float = 0

    @classmethod
    def of(cls, weights: Format, nbytes: float, flops: float) -> Self:
        """Hopper multiplies microscaled weights in BF16."""
        return cls(nbytes, fp8_flops=flops) if weights == Format.FP8 else cls(nbytes, bf16_flops=flops)

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.bytes + other.bytes, self.bf16_flops + other.bf16_flops, self.fp8_flops + other.fp8_flops
        )

    def __mul__(self, times: float) -> "Work":
        return Work(self.bytes * times, self.bf16_flops * times, self.fp8_flops * times)

    def __truediv__(self, parts: float) -> "Work":
        return self * (1 / parts)


def uniformly_touched(model: ModelInfo, sequences: int, new_tokens: float = 1) -> float:
    """How many experts a step would reach over all layers and drafts, if routing had no favourites."""
    if not model.moe:
        return 0
    missed = 1 - model.shape.top_k / model.shape.experts
    return sum(
        stack.moe_layers * model.shape.experts * (1 - missed ** (sequences * rows))
        for stack, rows in _passes(model, new_tokens)
    )


def step_work(
    model: ModelInfo,
    sequences: int,
    new_tokens: int,
    context: float,
    experts_touched: float,
    layout: Layout = ONE_RANK,
) -> Work:
    """The work of one step in which each sequence brings `new_tokens`, and ends with `context` in its cache.

    `model` is the whole model. The ranks of `layout` share one device, and each busy DP rank reads its own
    copy of all weights but the routed experts.
    """
    copies = min(layout.data_parallel_size, sequences)
    expert_bytes = sum(weight.nbytes / weight.groups for weight in model.moe.experts) if model.moe else 0
    work = Work(experts_touched * expert_bytes)
    for index, (stack, rows) in enumerate(_passes(model, new_tokens)):
        tokens, is_prefill = sequences * rows, new_tokens > 1 and index < 2
        scored = tokens if index == 0 and not is_prefill else sequences
        work += _weights(model, [model.head], scored, copies) + _weights(
            model, stack.input_weights, tokens, copies
        )
        for block, count in (*stack.attention, *stack.mlps):
            work += _weights(model, block.weights, tokens, copies) * count
            for read in block.reads:
                form = Format.FP8 if read.multiplies_in_fp8 else Format.BF16
                nbytes = read.entries(context, rows) * read.entry_bytes
                work += Work.of(form, nbytes, 2 * read.macs(context, rows, is_prefill)) * (sequences * count)
            # Decode need only read the state, and prefill writes it too. A token has three products with it.
            work += Work((2 if is_prefill else 1) * sequences * STATE_BYTES, bf16_flops=3 * 2 * tokens) * (
                block.state_elements * count
            )
    return work


def _passes(model: ModelInfo, new_tokens: float) -> list[tuple[Stack, float]]:
    """Lists a step's forward passes, with each sequence's rows in them.

    A sequence that decodes brings its drafts too. The first draft's pass covers the same rows as the model's,
    and each later one a single row.
    """
    rows = 1 + model.drafts if new_tokens == 1 else new_tokens
    return [
        (model.stack, rows),
        *((model.draft_stack, 1 if index else rows) for index in range(model.drafts) if model.draft_layers),
    ]


def _weights(model: ModelInfo, weights: Iterable[Weight], tokens: float, copies: int) -> Work:
    """Leaves out the bytes of routed experts, since those depend on how many are touched."""
    work = Work(0)
    for weight in weights:
        if weight.role is WeightRole.EXPERTS:
            work += Work.of(
                weight.format, 0, 2 * tokens * model.shape.top_k * weight.elements / weight.groups
            )
        else:
            work += Work.of(weight.format, copies * weight.nbytes, 2 * tokens * weight.elements)
    return work
