"""The time of one step of a server, as the sum of its slowest rank's kernels and waits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

from shunter.bench.floors import BF16_BYTES, STATE_BYTES, Sizes
from shunter.model_info.presets import Format
from shunter.plan.cost.hardware import Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import COMBINE, DISPATCH, Routes, Trip, all_gather, all_reduce, trip
from shunter.plan.share import Share

# When tokens travel quantised, as `has_many_rows` and `fills_slim_blocks` decide it.
MANY_ROWS = 5  # For each expert.
LEAST_SLIM_BLOCKS = 66
LEAST_SLIM_WEIGHTS = 512 << 10
UNHIDDEN = 0.13  # Of a link's delay. On an H200, micro-batches hid 86% and 89% of it.


@dataclass(frozen=True)
class Step:
    """What the busiest replica has to do."""

    decoding: float = 0  # Sequences.
    context: float = 0  # The tokens that each of them holds.
    width: int = 1  # The rows that each brings: a token and its drafts.
    prompt_tokens: float = 0
    prompt_context: float = 0  # The tokens that each of those attends to, on average.
    load: float = 1  # The average replica's tokens, as a share of this one's.
    halved: bool = False  # Into two micro-batches.

    @property
    def tokens(self) -> float:
        return self.decoding * self.width + self.prompt_tokens


@dataclass(frozen=True)
class StepTimer:
    share: Share
    cluster: Cluster
    kernels: Kernels

    def seconds(self, step: Step) -> float:
        sizes, prompts = self.share.sizes, 1 if step.prompt_tokens else 0
        total = self._layers(sizes, step) + self._head(step.decoding * step.width + prompts)
        if not sizes.drafts:
            return total
        # The first draft's pass covers every token, and the later ones one row of each sequence.
        later = Step(step.decoding + prompts, step.context, load=step.load)
        drafter, head = self.share.stacks[1], self._head(later.decoding)
        total += self._layers(drafter, step) + head
        return total + (sizes.drafts - 1) * (self._layers(drafter, later) + head)

    def trips(self, step: Step) -> tuple[Trip, Trip]:
        """One layer's dispatch and combine."""
        sizes, share = self.share.sizes, self.share
        routes = Routes(
            tokens=step.tokens / share.layout.tensor_parallel_size,
            hidden=sizes.hidden,
            experts=sizes.experts,
            top_k=sizes.top_k,
            ranks=share.ranks,
            node_size=self.cluster.node_size(share.ranks),
            payload=sizes.format if self._travels_quantized(step) else Format.BF16,
            bulk=step.prompt_tokens > 0,
        )
        return trip(routes, DISPATCH, self.cluster, self.kernels), trip(
            routes, COMBINE, self.cluster, self.kernels
        )

    def _travels_quantized(self, step: Step) -> bool:
        sizes, local, rows = self.share.sizes, self.share.local_experts, self._expert_rows(step)
        is_slim = (
            not self.kernels.gpu.blackwell
            and min(local, rows) * math.ceil(sizes.expert_inner / 128) >= LEAST_SLIM_BLOCKS
            and sizes.expert_inner * sizes.hidden >= LEAST_SLIM_WEIGHTS
        )
        has_tiles = step.prompt_tokens > 0 or rows > MANY_ROWS * local or is_slim
        return has_tiles and self.kernels.quantizes_input(sizes.format)

    def experts(self, step: Step) -> float:
        """One layer's routed experts. Routing is even, but chance still gives one rank the most."""
        sizes, local = self.share.sizes, self.share.local_experts
        tokens, rows = self._all_tokens(step), self._expert_rows(step)
        rows = min(rows + self._luck * math.sqrt(rows * (1 - local / sizes.experts)), tokens * sizes.top_k)
        chance = 1 - (1 - sizes.top_k / sizes.experts) ** tokens
        touched = min(local * chance + self._luck * math.sqrt(local * chance * (1 - chance)), local, rows)
        return self.kernels.gated_mlp(sizes.format, sizes.hidden, sizes.expert_inner, rows, touched)

    def _layers(self, stack: Sizes, whole: Step) -> float:
        step = replace(whole, decoding=whole.decoding / 2) if whole.halved else whole
        layers, tokens = stack.full_layers + stack.linear_layers, step.tokens
        mixing = stack.full_layers * self._attention(step)
        if stack.linear_layers:
            mixing += stack.linear_layers * self._delta_rule(step)
        before = mixing / layers + 2 * self._norm(tokens) + self._sum(tokens)  # The average layer's.
        dense = before + self._mlp(stack.dense_inner, tokens) + self._sum(tokens)
        total = (layers - stack.sparse_layers) * dense * (2 if step.halved else 1)
        if stack.input_weights:
            total += self._plain(2 * stack.hidden, stack.hidden, whole.tokens) + 2 * self._norm(whole.tokens)
        return total + (stack.sparse_layers * self._sparse_layer(step, before) if stack.sparse_layers else 0)

    def _sparse_layer(self, step: Step, before: float) -> float:
        sizes, layout, tokens = self.share.sizes, self.share.layout, step.tokens
        before += self._plain(sizes.hidden, sizes.experts, tokens) + self.kernels.rows(
            2 * tokens * sizes.experts
        )
        shared, experts = self._mlp(sizes.shared_inner, tokens), self.experts(step)
        if layout.data_parallel_size == 1:
            weighing = self.kernels.rows(self._expert_rows(step) * sizes.hidden) - self.kernels.rows(
                0
            )  # In the norm.
            return before + shared + experts + weighing + self._sum(tokens)

        dispatch, combine = self.trips(step)
        gather = all_gather(tokens * sizes.hidden * BF16_BYTES, layout.tensor_parallel_size, self.kernels)
        busy = before + shared + experts + dispatch.busy + combine.busy + gather
        waits = max(dispatch.waiting - shared, 0), combine.waiting
        if not step.halved:
            return busy + sum(waits)
        # Each half's turns are its attention and its experts. The other half's waits hide behind them.
        serving = experts + (dispatch.busy + combine.busy) / 2
        second_half = max(
            busy + 2 * UNHIDDEN * sum(waits), sum(waits), max(waits) + max(serving, busy - serving)
        )
        return max(busy + second_half, 2 * (dispatch.on_wire + combine.on_wire))

    def _attention(self, step: Step) -> float:
        sizes, kernels, tokens = self.share.sizes, self.kernels, step.tokens
        attention, token_bytes = sizes.attention, self._token_bytes
        channels = 2 * sizes.hidden + attention.products + attention.cached
        total = kernels.rows(
            2 * tokens * (attention.prefill_products + attention.cached)
        )  # RoPE, quantising.
        count = 2
        if attention.rotated:  # Latents: queries are expanded and split, and each head has two more GEMMs.
            count, channels, total = 5, channels + 2 * attention.prefill_products, total + kernels.rows(0)
        weights = attention.weights
        total += kernels.gemm(
            sizes.format, read=weights, products=tokens * weights, channels=tokens * channels, count=count
        )
        if cached := step.decoding * step.context:
            total += kernels.attend(cached * token_bytes, cached * step.width * attention.products)
        if pairs := step.prompt_tokens * step.prompt_context:
            total += kernels.attend(2 * step.prompt_context * token_bytes, pairs * attention.products)
        return total

    def _delta_rule(self, step: Step) -> float:
        sizes, kernels, tokens = self.share.sizes, self.kernels, step.tokens
        linear, channels = sizes.linear_attention, self.share.linear_channels
        total = self._plain(sizes.hidden, linear.bf16_weights // sizes.hidden, tokens) + kernels.gemm(
            sizes.format,
            read=linear.weights,
            products=tokens * linear.weights,
            channels=tokens * (2 * sizes.hidden + channels),
            count=2,
        )
        if step.decoding:
            state = step.decoding * linear.state
            total += kernels.attend(2 * state * STATE_BYTES, 3 * step.width * state)
        if step.prompt_tokens:  # The convolution and the scan each pass over the rows.
            total += 2 * kernels.rows(2 * step.prompt_tokens * channels)
            total += kernels.attend(0, 3 * step.prompt_tokens * linear.state)
        return total

    def _head(self, rows: float) -> float:
        sizes = self.share.sizes
        return self._plain(sizes.hidden, sizes.vocabulary, rows) + self.kernels.rows(
            2 * rows * sizes.vocabulary
        )

    def _plain(self, inputs: int, outputs: int, rows: float) -> float:
        weights = inputs * outputs
        return self.kernels.gemm(
            Format.BF16, read=weights, products=rows * weights, channels=rows * (inputs + outputs)
        )

    def _mlp(self, inner: int, rows: float) -> float:
        sizes = self.share.sizes
        return self.kernels.gated_mlp(sizes.format, sizes.hidden, inner, rows) if inner else 0

    def _norm(self, tokens: float) -> float:
        """It reads an update and the residual, and writes the residual and its output."""
        return self.kernels.rows(4 * tokens * self.share.sizes.hidden)

    def _sum(self, tokens: float) -> float:
        nbytes = tokens * self.share.sizes.hidden * BF16_BYTES
        return all_reduce(nbytes, self.share.layout.tensor_parallel_size, self.kernels)

    def _all_tokens(self, step: Step) -> float:
        return step.tokens * step.load * self.share.layout.data_parallel_size

    def _expert_rows(self, step: Step) -> float:
        sizes = self.share.sizes
        return self._all_tokens(step) * sizes.top_k * self.share.local_experts / sizes.experts

    @cached_property
    def _token_bytes(self) -> int:
        """In one layer's cache."""
        return replace(self.share.sizes, full_layers=1).kv_bytes_per_token

    @cached_property
    def _luck(self) -> float:
        """The standard deviations by which the busiest rank exceeds the mean, by Blom's approximation."""
        ranks = self.share.ranks
        return NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
