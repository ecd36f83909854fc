"""A model's layers, weights and memory needs. The engine builds the model without memory and describes it.

Nothing here is computed from config.json, so a new family needs no change in Python.
"""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from shunter import _core
from shunter.model_info.formats import Format
from shunter.model_info.settings import NO_FEATURES, ONE_RANK, Features, Layout

Config = dict[str, Any]  # The contents of config.json.


class WeightRole(StrEnum):
    PROJECTION = "projection"  # Every token is multiplied by it.
    EXPERTS = "experts"  # One matrix for each routed expert of this rank.
    GATING = "gating"  # A router, or another small GEMM that checkpoints leave unquantised.
    ELEMENTWISE = "elementwise"  # A convolution or a scalar gate, which is no GEMM.


class BlockKind(StrEnum):
    GQA = "gqa"
    MLA = "mla"
    GDN = "gdn"  # Gated DeltaNet, the linear attention.
    DENSE = "dense"
    MOE = "moe"


@dataclass(frozen=True)
class Weight:
    """A stack of `groups` matrices of [outputs, inputs]. Fused projections, such as QKV, are one weight."""

    role: WeightRole
    groups: int
    outputs: int
    inputs: int
    format: Format  # A weight that is not quantised is called BF16, even if it is held in float32.
    nbytes: int  # This includes the scales.
    weight_only: bool  # Whether the weight is microscaled, but its input must stay in BF16.

    @property
    def elements(self) -> int:
        return self.groups * self.outputs * self.inputs


@dataclass(frozen=True)
class Gemms:
    """The totals of several weights that have one role and one format."""

    format: Format
    count: int
    elements: int
    channels: int  # The inputs plus the outputs of one token.

    @classmethod
    def of(cls, weights: Iterable[Weight]) -> list[Self]:
        """Leaves out the routed experts, whose work depends on the routing."""
        groups = defaultdict(list)
        for weight in weights:
            if weight.role in (WeightRole.PROJECTION, WeightRole.GATING):
                groups[weight.role, weight.format].append(weight)
        return [
            cls(
                format=form,
                count=len(group),
                elements=sum(one.elements for one in group),
                channels=sum(one.groups * (one.inputs + one.outputs) for one in group),
            )
            for (_, form), group in groups.items()
        ]


@dataclass(frozen=True)
class ContextRead:
    """One way in which attention reads its context: all of it, a window, chosen entries, or as an indexer."""

    entry_bytes: int
    macs_per_pair: int  # Multiply-adds, over all heads, for one query token and one entry.
    expanded_macs_per_pair: int  # The same where MLA expands all its keys and values, as a prefill may.
    tokens_per_entry: int
    most_entries: int  # A token reads no more: a window's size, or a top k. 0 means all.
    skipped_up_to: int  # With no more entries than this, a token reads none, as an indexer does.
    multiplies_in_fp8: bool

    def entries(self, context: float, tokens: float = 1) -> float:
        """The fewest entries that the last `tokens` tokens of a context read between them."""
        held = context / self.tokens_per_entry
        if held <= self.skipped_up_to:
            return 0
        return (
            min(held, self.most_entries + (tokens - 1) / self.tokens_per_entry) if self.most_entries else held
        )

    def macs(self, context: float, tokens: float = 1, may_expand: bool = False) -> float:
        """The fewest multiply-adds for those tokens. Each takes the form that is cheaper at its position."""
        each = min(self.macs_per_pair, self.expanded_macs_per_pair) if may_expand else self.macs_per_pair
        first = max(context - tokens, min(context, self.skipped_up_to * self.tokens_per_entry))
        if not self.most_entries:
            return each * _sum_between(first, context) / self.tokens_per_entry
        most = self.most_entries * self.macs_per_pair
        capped_from = min(max(most / each * self.tokens_per_entry, first), context)
        return each * _sum_between(first, capped_from) / self.tokens_per_entry + most * (
            context - capped_from
        )


def _sum_between(low: float, high: float) -> float:
    """The sum of the whole numbers above `low`, up to `high`."""
    return (high - low) * (high + low + 1) / 2


@dataclass(frozen=True)
class Block:
    """A layer's attention or its MLP. The MLP's projections are the shared expert if it has routed ones."""

    kind: BlockKind
    weights: tuple[Weight, ...]
    kv_channels: int = 0  # The values that each token adds to the KV cache.
    kv_bytes_per_token: int = 0
    state_elements: int = 0  # The recurrent matrices of one sequence.
    reads: tuple[ContextRead, ...] = ()  # An indexer's comes last.

    @property
    def macs_per_pair(self) -> int:
        """That of the first of `reads`, which is the only one in dense attention."""
        return self.reads[0].macs_per_pair if self.reads else 0

    @property
    def expanded_macs_per_pair(self) -> int:
        return self.reads[0].expanded_macs_per_pair if self.reads else 0

    def with_role(self, role: WeightRole) -> list[Weight]:
        return [weight for weight in self.weights if weight.role is role]

    @cached_property
    def projections(self) -> list[Weight]:
        return self.with_role(WeightRole.PROJECTION)

    @cached_property
    def per_head(self) -> list[Weight]:
        """MLA's key and value projections, which have one matrix for each head."""
        return [weight for weight in self.projections if weight.groups > 1]

    @cached_property
    def experts(self) -> list[Weight]:
        """The routed experts' gate, up and down projections, in that order."""
        return self.with_role(WeightRole.EXPERTS)

    @cached_property
    def gemms(self) -> list[Gemms]:
        return Gemms.of(self.weights)

    @cached_property
    def gating_gemms(self) -> list[Gemms]:
        return Gemms.of(self.with_role(WeightRole.GATING))


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block


@dataclass(frozen=True)
class Stack:
    """Consecutive layers, as each distinct block with the number of layers that have it."""

    layers: int
    attention: list[tuple[Block, int]]
    mlps: list[tuple[Block, int]]
    input_weights: Sequence[Weight]  # An MTP layer projects an embedding and a hidden state to its input.

    @classmethod
    def of(cls, layers: Sequence[Layer], input_weights: Sequence[Weight] = ()) -> Self:
        attention, mlps = Counter(one.attention for one in layers), Counter(one.mlp for one in layers)
        return cls(len(layers), list(attention.items()), list(mlps.items()), input_weights)

    @cached_property
    def moe_layers(self) -> int:
        return sum(count for block, count in self.mlps if block.kind is BlockKind.MOE)

    @cached_property
    def input_gemms(self) -> list[Gemms]:
        return Gemms.of(self.input_weights)


@dataclass(frozen=True)
class Shape:
    """The sizes that all layers share. A dense model has 0 experts."""

    hidden: int
    vocabulary: int
    experts: int  # The routed experts of all ranks together.
    top_k: int
    streams: int  # The residual streams, of which hyper-connections have several.


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """One rank's part of a model. `of` gives the whole model, and `shard` a rank of a layout."""

    plan: "_core.ModelPlan"
    layout: Layout
    drafts: int
    shape: Shape
    layers: tuple[Layer, ...]
    draft_layers: tuple[Layer, ...]  # This is empty unless an MTP layer drafts.
    draft_input: tuple[Weight, ...]
    head: Weight
    format: Format  # The format that the config declares for projections, or that they are converted to.
    max_positions: int
    has_own_draft_layer: bool  # Whether the config says that the checkpoint includes an MTP layer.
    can_dispatch_microscaled: bool  # Whether the exchange can send rows of this width in such a format.
    weight_bytes: int
    page_tokens: int
    page_bytes: int  # One page of the KV cache, over all layers.
    state_bytes: int  # One sequence's recurrent state, over all layers.

    @classmethod
    def of(
        cls, model: Path | Config, features: Features = NO_FEATURES, quantization: str | None = None
    ) -> Self:
        """Reads no weights. A broken config raises the InvalidInput that `shunter serve` would."""
        drafts = features.num_speculative_tokens
        with as_folder(model) as folder:
            plan = _core.ModelPlan(
                folder, quantization, features.fp8_cache, drafts, features.prompt_lookup_max > 0
            )
        return cls._describing(plan, ONE_RANK, drafts)

    def fits(self, layout: Layout) -> bool:
        """Whether the heads, channels and experts can be split so. This says nothing about memory."""
        return self.plan.fits(**asdict(layout))

    def shard(self, layout: Layout) -> Self:
        """The largest rank's part. Raises InvalidInput unless the layout `fits`."""
        if layout == self.layout:
            return self
        return self._describing(self.plan.shard(**asdict(layout)), layout, self.drafts)

    def scratch_bytes(self, tokens: int, sequences: int) -> int:
        """The activation memory for steps in which each DP rank has up to so many tokens and sequences."""
        return self.plan.scratch_bytes(tokens, sequences)

    @cached_property
    def stack(self) -> Stack:
        return Stack.of(self.layers)

    @cached_property
    def draft_stack(self) -> Stack:
        return Stack.of(self.draft_layers, self.draft_input)

    @cached_property
    def blocks(self) -> list[Block]:
        """Each distinct block of the model's own layers."""
        return [block for block, _ in (*self.stack.attention, *self.stack.mlps)]

    @cached_property
    def moe(self) -> Block | None:
        """The first block with routed experts, or None in a dense model."""
        return next((block for block in self.blocks if block.kind is BlockKind.MOE), None)

    @cached_property
    def local_experts(self) -> int:
        return self.moe.experts[0].groups if self.moe else 0

    @cached_property
    def weight_only(self) -> bool:
        return any(weight.weight_only for block in self.blocks for weight in block.weights)

    @cached_property
    def kv_bytes_per_token(self) -> int:
        return sum(layer.attention.kv_bytes_per_token for layer in (*self.layers, *self.draft_layers))

    @classmethod
    def _describing(cls, plan: "_core.ModelPlan", layout: Layout, drafts: int) -> Self:
        return msgspec.convert(
            plan.describe() | {"plan": plan, "layout": asdict(layout), "drafts": drafts}, cls
        )


@contextmanager
def as_folder(model: Path | Config) -> Iterator[Path]:
    """Yields a folder as it is, and a config as a temporary folder that holds only config.json."""
    if isinstance(model, Path):
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        yield Path(folder)
