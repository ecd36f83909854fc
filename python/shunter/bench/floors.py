"""The least work that a step of a model needs."""

from dataclasses import dataclass, replace
from typing import Self

from shunter.model_info.presets import (
    LINEAR,
    ONE_RANK,
    PLAIN,
    Config,
    Features,
    Format,
    Layout,
    expert_count,
    format_of,
    layer_types,
    sparse_layers,
)

BF16_BYTES = 2
STATE_BYTES = 4  # The recurrent state is float32.
# With the scales, but for block FP8's, which are too few to count.
BYTES_A_WEIGHT = {
    Format.BF16: BF16_BYTES,
    Format.FP8: 1,
    Format.MXFP8: 1 + 1 / 32,
    Format.MXFP4: 1 / 2 + 1 / 32,
    Format.NVFP4: 1 / 2 + 1 / 16,
}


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

    def __truediv__(self, parts: float) -> "Work":
        return Work(self.bytes / parts, self.bf16_flops / parts, self.fp8_flops / parts)


@dataclass(frozen=True)
class AttentionSizes:
    """Of one layer."""

    weights: int
    cached: int  # Channels for each token.
    products: int  # For each pair of a query's token and a key's.
    prefill_products: int  # Fewer with latents, from which a long prompt could expand its keys and values.
    rotated: int = 0  # Of the cached channels, those beside a latent. An FP8 cache leaves them in BF16.

    @classmethod
    def of(cls, config: Config) -> Self:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        if not (rank := config.get("kv_lora_rank")):
            kv_heads = config.get("num_key_value_heads") or heads
            head_dim = config.get("head_dim") or hidden // heads
            pair = 2 * head_dim
            gates = heads * head_dim if config["model_type"].startswith("qwen3_5") else 0
            weights = hidden * (pair * (heads + kv_heads) + gates)
            return cls(weights, kv_heads * pair, heads * pair, heads * pair)
        plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        queries, query_rank = heads * (plain + rotated), config.get("q_lora_rank")
        weights = query_rank * (hidden + queries) if query_rank else hidden * queries
        weights += hidden * (rank + rotated) + heads * (rank * (plain + value) + value * hidden)
        return cls(weights, rank + rotated, heads * (2 * rank + rotated), queries + heads * value, rotated)


@dataclass(frozen=True)
class LinearAttentionSizes:
    """Of one layer. All 0 in a model without any."""

    weights: int = 0
    bf16_weights: int = 0  # The convolution, and the projections to each head's decay and strength.
    state: int = 0  # Elements for each sequence.

    @classmethod
    def of(cls, config: Config) -> Self:
        if not (heads := config.get("linear_num_value_heads")):
            return cls()
        hidden, key_dim = config["hidden_size"], config["linear_key_head_dim"]
        values = heads * config["linear_value_head_dim"]
        convolved = 2 * config["linear_num_key_heads"] * key_dim + values
        return cls(
            weights=hidden * (convolved + 2 * values),
            bf16_weights=convolved * config["linear_conv_kernel_dim"] + 2 * heads * hidden,
            state=key_dim * values,
        )


@dataclass(frozen=True)
class Sizes:
    """A decoder's sizes, from a flat config that the engine has accepted. A dense model has 0 experts."""

    full_layers: int
    linear_layers: int
    sparse_layers: int
    hidden: int
    attention: AttentionSizes
    linear_attention: LinearAttentionSizes
    dense_inner: int
    expert_inner: int
    shared_inner: int
    experts: int
    top_k: int
    vocabulary: int
    format: Format
    fp8_cache: bool
    drafts: int
    input_weights: int = 0  # A drafting layer projects an embedding and a hidden state to its input.

    @classmethod
    def of(cls, config: Config, features: Features = PLAIN) -> Self:
        layers, linear_layers = config["num_hidden_layers"], layer_types(config).count(LINEAR)
        expert_inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        shared_experts = config.get("n_shared_experts", 0)
        return cls(
            full_layers=layers - linear_layers,
            linear_layers=linear_layers,
            sparse_layers=len(sparse_layers(config)),
            hidden=config["hidden_size"],
            attention=AttentionSizes.of(config),
            linear_attention=LinearAttentionSizes.of(config),
            dense_inner=config.get("intermediate_size", 0),
            expert_inner=expert_inner,
            shared_inner=config.get("shared_expert_intermediate_size", shared_experts * expert_inner),
            experts=expert_count(config),
            top_k=config.get("num_experts_per_tok", 0),
            vocabulary=config["vocab_size"],
            format=format_of(config),
            fp8_cache=features.fp8_cache,
            drafts=features.num_speculative_tokens,
        )

    @property
    def kv_bytes_per_token(self) -> int:
        narrow = self.attention.cached - self.attention.rotated if self.fp8_cache else 0
        return self.full_layers * (narrow + (self.attention.cached - narrow) * BF16_BYTES)

    @property
    def common_weights(self) -> int:
        """Of the layers' projections that every token passes."""
        dense_layers = self.full_layers + self.linear_layers - self.sparse_layers
        inner = dense_layers * self.dense_inner + self.sparse_layers * self.shared_inner
        mixing = (
            self.full_layers * self.attention.weights + self.linear_layers * self.linear_attention.weights
        )
        return mixing + 3 * self.hidden * inner

    @property
    def bf16_weights(self) -> int:
        """Of the layers, those that are never quantised."""
        routers = self.sparse_layers * self.experts * self.hidden
        return routers + self.input_weights + self.linear_layers * self.linear_attention.bf16_weights

    def uniformly_touched(self, sequences: int, new_tokens: float = 1) -> float:
        """How many experts a step would reach over all layers and drafts, if routing had no favourites."""
        rows, drafter = self._rows(new_tokens), self.drafter()
        drafting = sum(drafter._reached(sequences * (1 if index else rows)) for index in range(self.drafts))
        return self._reached(sequences * rows) + drafting

    def work(
        self,
        sequences: int,
        new_tokens: int,
        context: float,
        experts_touched: float,
        layout: Layout = ONE_RANK,
    ) -> Work:
        """For one step in which each sequence brings `new_tokens`, ending with `context` in its cache.

        The ranks share one device, and each busy replica reads its own copy of all but the experts.
        """
        copies = min(layout.data_parallel_size, sequences)
        decodes = new_tokens == 1
        rows = self._rows(new_tokens)
        work = self._projecting(read=experts_touched * 3 * self.hidden * self.expert_inner, products=0)
        work += self._pass(sequences, rows, context, copies, decodes)
        work += self._head(sequences * (rows if decodes else 1), copies)
        drafter = self.drafter()
        for index in range(self.drafts):
            work += drafter._pass(sequences, 1 if index else rows, context, copies, decodes or index > 0)
            work += self._head(sequences, copies)
        return work

    def _rows(self, new_tokens: float) -> float:
        """A sequence that decodes brings its drafts too."""
        return 1 + self.drafts if new_tokens == 1 else new_tokens

    def drafter(self) -> Self:
        sparse = min(self.sparse_layers, 1)
        return replace(
            self, full_layers=1, linear_layers=0, sparse_layers=sparse, input_weights=2 * self.hidden**2
        )

    def _reached(self, tokens: float) -> float:
        if not self.experts:
            return 0
        missed: float = (1 - self.top_k / self.experts) ** tokens
        return self.sparse_layers * self.experts * (1 - missed)

    def _projecting(self, read: float, products: float) -> Work:
        return Work.of(self.format, read * BYTES_A_WEIGHT[self.format], 2 * products)

    def _head(self, rows: float, copies: int) -> Work:
        weights = self.vocabulary * self.hidden
        return Work(copies * weights * BF16_BYTES, bf16_flops=2 * rows * weights)

    def _pass(self, sequences: int, rows: float, context: float, copies: int, decodes: bool) -> Work:
        """Through the layers, with `rows` of each sequence, but for reading the routed experts."""
        tokens, linear = sequences * rows, self.linear_attention
        common, never_fp8 = self.common_weights, self.bf16_weights
        routed = 3 * self.hidden * self.sparse_layers * self.top_k * self.expert_inner
        work = self._projecting(read=copies * common, products=tokens * (common + routed))
        work += Work(copies * never_fp8 * BF16_BYTES, bf16_flops=2 * tokens * never_fp8)

        products = self.attention.products if decodes else self.attention.prefill_products
        pairs = tokens * (context - (rows - 1) / 2) * self.full_layers
        work += Work(sequences * context * self.kv_bytes_per_token, bf16_flops=2 * pairs * products)

        # The state is read and written once. Each token multiplies it by a key and a query, and adds to it.
        state = self.linear_layers * linear.state
        return work + Work(2 * sequences * state * STATE_BYTES, bf16_flops=3 * 2 * tokens * state)
