"""The time of one step of a server, as the sum of its slowest rank's kernels and waits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from shunter.model_info.facts import Block, BlockKind, ContextRead, Gemms, ModelInfo, Stack
from shunter.model_info.formats import BF16_BYTES, STATE_BYTES
from shunter.plan.cost.efficiencies import share_hidden_by_micro_batches
from shunter.plan.cost.hardware import Cluster
from shunter.plan.cost.kernels import Kernels
from shunter.plan.cost.links import (
    COMBINE,
    DISPATCH,
    ExchangeTime,
    Routing,
    all_gather,
    all_reduce,
    busiest_sigmas,
    dispatch_format,
    exchange_time,
)

# Decode reads a Gated DeltaNet state and its pending updates, and writes it back every eighth token.
STATE_PASSES = 1.2


@dataclass(frozen=True)
class Step:
    """What the busiest DP rank has to do."""

    decoding: float = 0  # The sequences that decode.
    context: float = 0  # The tokens that each of them holds.
    width: int = 1  # The rows that each of them brings: a token and its drafts.
    prompt_tokens: float = 0
    prompt_context: float = 0  # The tokens that each prompt token attends to, on average.
    load: float = 1  # The average DP rank's tokens, as a share of this one's.
    micro_batched: bool = False  # Whether the step runs as two micro-batches.
    cached_tokens: float = 0  # What the prefix cache held of the step's prompts, in all.

    @property
    def tokens(self) -> float:
        return self.decoding * self.width + self.prompt_tokens


@dataclass(frozen=True)
class StepTimer:
    shard: ModelInfo
    cluster: Cluster
    kernels: Kernels

    def seconds(self, step: Step) -> float:
        shard, prompts = self.shard, 1 if step.prompt_tokens else 0
        total = self._layers(shard.stack, step) + self._head(step.decoding * step.width + prompts)
        if not shard.draft_layers:
            return total
        # The first draft's pass covers every token, and the later ones one row of each sequence.
        later = Step(step.decoding + prompts, step.context, load=step.load)
        head = self._head(later.decoding)
        total += self._layers(shard.draft_stack, step) + head
        return total + (shard.drafts - 1) * (self._layers(shard.draft_stack, later) + head)

    def exchange(self, step: Step) -> tuple[ExchangeTime, ExchangeTime]:
        """Times one layer's dispatch and combine."""
        shape, layout = self.shard.shape, self.shard.layout
        routing = Routing(
            tokens=step.tokens / layout.tensor_parallel_size,
            hidden=shape.hidden,
            experts=shape.experts,
            top_k=shape.top_k,
            ranks=layout.ranks,
            node_size=self.cluster.node_size(layout.ranks),
            payload=dispatch_format(self.shard, self.kernels),
            prefill_mode=step.prompt_tokens > 0,
        )
        dispatch = exchange_time(routing, DISPATCH, self.cluster, self.kernels)
        return dispatch, exchange_time(routing, COMBINE, self.cluster, self.kernels)

    def experts(self, moe: Block, step: Step) -> float:
        """Times one layer's routed experts. Routing is even, but chance still gives one rank the most."""
        shape, local = self.shard.shape, self.shard.local_experts
        excess = busiest_sigmas(self.shard.layout.ranks)
        tokens, rows = self._all_tokens(step), self._expert_rows(step)
        rows = min(rows + excess * math.sqrt(rows * (1 - local / shape.experts)), tokens * shape.top_k)
        chance = 1 - (1 - shape.top_k / shape.experts) ** tokens
        touched = min(local * chance + excess * math.sqrt(local * chance * (1 - chance)), local, rows)
        return self.kernels.gated_mlp(moe.experts[0], rows, touched)

    def _layers(self, stack: Stack, whole: Step) -> float:
        step = replace(whole, decoding=whole.decoding / 2) if whole.micro_batched else whole
        tokens = step.tokens
        attention = sum(count * self._attention(block, step) for block, count in stack.attention)
        # This is the average layer's time up to its MLP.
        before = attention / stack.layers + 2 * self._norm(tokens) + self._all_reduce(tokens)
        total = 0.0
        for block, count in stack.mlps:
            if block.kind is BlockKind.MOE:
                total += count * self._moe_layer(block, step, before)
            else:
                dense = before + self._mlp(block, tokens) + self._all_reduce(tokens)
                total += count * dense * (2 if step.micro_batched else 1)
        if stack.input_gemms:
            total += self.kernels.linears(stack.input_gemms, whole.tokens) + 2 * self._norm(whole.tokens)
        return total

    def _moe_layer(self, moe: Block, step: Step, before: float) -> float:
        shape, layout, kernels, tokens = self.shard.shape, self.shard.layout, self.kernels, step.tokens
        before += kernels.linears(moe.gating_gemms, tokens) + kernels.elementwise(2 * tokens * shape.experts)
        shared, experts = self._mlp(moe, tokens), self.experts(moe, step)
        if layout.data_parallel_size == 1:
            # The experts' weighted sum is part of the next norm's kernel.
            weighted_sum = kernels.elementwise(self._expert_rows(step) * shape.hidden, count=0)
            return before + shared + experts + weighted_sum + self._all_reduce(tokens)

        dispatch, combine = self.exchange(step)
        gather = all_gather(tokens * shape.hidden * BF16_BYTES, layout.tensor_parallel_size, kernels)
        busy = before + shared + experts + dispatch.busy + combine.busy + gather
        waits = max(dispatch.waiting - shared, 0), combine.waiting
        if not step.micro_batched:
            return busy + sum(waits)
        # A micro-batch computes in two turns, its attention and its experts. The other's waits hide in them.
        expert_turn = experts + (dispatch.busy + combine.busy) / 2
        second = max(
            busy + 2 * self._exposed_share * sum(waits),
            sum(waits),
            max(waits) + max(expert_turn, busy - expert_turn),
        )
        return max(busy + second, 2 * (dispatch.on_wire + combine.on_wire))

    def _attention(self, block: Block, step: Step) -> float:
        core = self._delta_rule(block, step) if block.kind is BlockKind.GDN else self._paged(block, step)
        return self.kernels.linears(block.gemms, step.tokens) + core

    def _paged(self, block: Block, step: Step) -> float:
        kernels, token_bytes = self.kernels, block.kv_bytes_per_token
        # One kernel applies RoPE and writes the cache. MLA has a second, which splits its queries.
        channels = 2 * step.tokens * (block.expanded_macs_per_pair + block.kv_channels)
        total = kernels.elementwise(channels, count=2 if block.kind is BlockKind.MLA else 1)
        if any(read.most_entries for read in block.reads):
            return total + sum(self._sparse_read(read, step) for read in block.reads)
        if cached := step.decoding * step.context:
            total += kernels.attention(cached * token_bytes, cached * step.width * block.macs_per_pair)
        return total + (self._prompt_attention(block, step) if step.prompt_tokens else 0)

    def _sparse_read(self, read: ContextRead, step: Step) -> float:
        """Times attention to a window or to chosen entries, or the indexer that chooses them."""
        kernels = self.kernels
        entries = step.decoding * read.entries(step.context, step.width)
        macs = step.decoding * read.macs(step.context, step.width)
        if step.prompt_tokens:
            entries += read.entries(step.prompt_context, step.prompt_tokens)
            macs += step.prompt_tokens * read.macs(step.prompt_context)
        total = kernels.attention(entries * read.entry_bytes, macs / (2 if read.multiplies_in_fp8 else 1))
        if read.skipped_up_to:  # An indexer writes each score in float32, and its top-k reads it.
            total += kernels.elementwise(4 * macs / read.macs_per_pair, count=2)
        return total

    def _prompt_attention(self, block: Block, step: Step) -> float:
        kernels, pairs = self.kernels, step.prompt_tokens * step.prompt_context
        nbytes = max(2 * step.prompt_context, step.cached_tokens) * block.kv_bytes_per_token
        on_cache = kernels.attention(nbytes, pairs * block.macs_per_pair)
        if block.kind is not BlockKind.MLA or kernels.gpu.blackwell:
            return on_cache
        # Hopper can expand MLA's keys and values. The new tokens' share of that is among the block's GEMMs.
        cached = max(step.prompt_context - step.prompt_tokens / 2, step.cached_tokens)
        expansion = sum(kernels.expansion(weight, cached) for weight in block.per_head)
        return min(on_cache, expansion + kernels.attention(nbytes, pairs * block.expanded_macs_per_pair))

    def _delta_rule(self, block: Block, step: Step) -> float:
        kernels, total = self.kernels, 0.0
        if step.decoding:
            state = step.decoding * block.state_elements
            total += kernels.attention(STATE_PASSES * state * STATE_BYTES, 3 * step.width * state)
        if step.prompt_tokens:  # The convolution and the scan each read and write the rows.
            channels = block.projections[0].outputs + block.projections[-1].inputs
            total += kernels.elementwise(4 * step.prompt_tokens * channels, count=2)
            total += kernels.attention(0, 3 * step.prompt_tokens * block.state_elements)
        return total

    def _head(self, rows: float) -> float:
        sampling = self.kernels.elementwise(2 * rows * self.shard.shape.vocabulary)
        return self.kernels.linears(self._head_gemms, rows) + sampling

    def _mlp(self, block: Block, rows: float) -> float:
        """Times a dense MLP, or the shared expert of a MoE block if it has one."""
        return self.kernels.gated_mlp(block.projections[0], rows) if block.projections else 0

    def _norm(self, tokens: float) -> float:
        """A norm reads an update and the residual, and writes the residual and its output."""
        shape = self.shard.shape
        return self.kernels.elementwise((2 + 2 * shape.streams) * tokens * shape.hidden)

    def _all_reduce(self, tokens: float) -> float:
        nbytes = tokens * self.shard.shape.hidden * BF16_BYTES
        return all_reduce(nbytes, self.shard.layout.tensor_parallel_size, self.kernels)

    def _all_tokens(self, step: Step) -> float:
        return step.tokens * step.load * self.shard.layout.data_parallel_size

    def _expert_rows(self, step: Step) -> float:
        shape = self.shard.shape
        return self._all_tokens(step) * shape.top_k * self.shard.local_experts / shape.experts

    @cached_property
    def _head_gemms(self) -> list[Gemms]:
        return Gemms.of([self.shard.head])

    @cached_property
    def _exposed_share(self) -> float:
        return 1 - share_hidden_by_micro_batches()
