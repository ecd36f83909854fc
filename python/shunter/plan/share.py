"""One rank's part of a model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from shunter.bench.floors import BF16_BYTES, BYTES_A_WEIGHT, STATE_BYTES, Sizes
from shunter.model_info.presets import Config, Features, Format, Layout
from shunter.plan.search.layouts import ranks_of
from shunter.plan.search.model import quantizes_activations

_HEADS = ("num_attention_heads", "num_key_value_heads", "linear_num_value_heads", "linear_num_key_heads")


@dataclass(frozen=True)
class Share:
    layout: Layout
    sizes: Sizes  # With this rank's heads and channels, but with all the experts.
    tied: bool
    weight_only: bool  # As in Kernels.

    @classmethod
    def of(cls, config: Config, layout: Layout, features: Features, weights: Format | None = None) -> Self:
        """`config` is spelled out. `weights` overrules its format."""
        ways = layout.tensor_parallel_size
        sizes = Sizes.of(
            config | {key: max(config[key] // ways, 1) for key in _HEADS if key in config}, features
        )
        sizes = replace(
            sizes,
            format=weights or sizes.format,
            dense_inner=math.ceil(sizes.dense_inner / ways),
            shared_inner=math.ceil(sizes.shared_inner / (ways if layout.data_parallel_size == 1 else 1)),
        )
        weight_only = not quantizes_activations(config, sizes.format)
        return cls(layout, sizes, bool(config.get("tie_word_embeddings")), weight_only)

    @cached_property
    def ranks(self) -> int:
        return ranks_of(self.layout)

    @cached_property
    def local_experts(self) -> int:
        return math.ceil(self.sizes.experts / self.ranks)

    @cached_property
    def linear_channels(self) -> int:
        """That enter and leave the delta rule, for each token."""
        return self.sizes.linear_attention.weights // self.sizes.hidden

    @cached_property
    def stacks(self) -> list[Sizes]:
        """The model's layers, and the drafting layer if it is loaded."""
        return [self.sizes, self.sizes.drafter()] if self.sizes.drafts else [self.sizes]

    @cached_property
    def weight_bytes(self) -> float:
        sizes = self.sizes
        projections, plain = 0, (1 if self.tied else 2) * sizes.vocabulary * sizes.hidden
        for stack in self.stacks:
            experts = stack.sparse_layers * self.local_experts * 3 * stack.hidden * stack.expert_inner
            projections += stack.common_weights + experts
            plain += stack.bf16_weights
        # Block FP8 has a float32 scale for each block, and NVFP4 one for each row.
        rows_a_weight = (2 / sizes.hidden + 1 / sizes.expert_inner) / 3
        scales = {Format.FP8: 4 / 128**2, Format.NVFP4: 4 * rows_a_weight}.get(sizes.format, 0)
        return projections * (BYTES_A_WEIGHT[sizes.format] + scales) + plain * BF16_BYTES

    @cached_property
    def kv_bytes_per_token(self) -> int:
        return sum(stack.kv_bytes_per_token for stack in self.stacks)

    @cached_property
    def state_bytes(self) -> int:
        """For each sequence: the delta rule's matrices, and the convolution's last inputs."""
        sizes = self.sizes
        inputs = (4 + sizes.drafts) * self.linear_channels * BF16_BYTES
        return sizes.linear_layers * (sizes.linear_attention.state * STATE_BYTES + inputs)
