"""The shapes of real models, and the least work that a step of one needs."""

from dataclasses import dataclass
from typing import Any, Self

Config = dict[str, Any]

BF16_BYTES = 2
BLOCK_FP8: Config = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
QWEN3_MOE: Config = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QWEN3_30B: Config = QWEN3_MOE | {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
}
QWEN3_235B: Config = QWEN3_MOE | {
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
}
GRANITE_1B: Config = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rope_theta": 1.5e6,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 1 / 64,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
DEEPSEEK_V3: Config = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "max_position_embeddings": 163840,
    "rope_theta": 1e4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
KIMI_K2: Config = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "rope_theta": 5e4,
    "rope_scaling": DEEPSEEK_V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
}
PRESETS = {
    "qwen3-30b-fp8": QWEN3_30B | BLOCK_FP8,
    "qwen3-30b-bf16": QWEN3_30B,
    "qwen3-235b-fp8": QWEN3_235B | BLOCK_FP8,
    "deepseek-v3-fp8": DEEPSEEK_V3 | BLOCK_FP8,
    "kimi-k2-fp8": KIMI_K2 | BLOCK_FP8,
    "granite-1b-bf16": GRANITE_1B,
}


def first_layers(config: Config, count: int) -> Config:
    """The same model, cut short if it has more than `count` layers."""
    layers = config.get("num_hidden_layers")
    if not isinstance(layers, int) or layers <= count:
        return config
    kinds = {"layer_types": config["layer_types"][:count]} if config.get("layer_types") else {}
    return config | {"num_hidden_layers": count} | kinds


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1


ONE_RANK = Layout()


@dataclass(frozen=True)
class Work:
    """What cannot be avoided: bytes from memory, and arithmetic at each precision."""

    bytes: float
    bf16_flops: float = 0
    fp8_flops: float = 0


@dataclass(frozen=True)
class AttentionSizes:
    """Of one layer."""

    weights: int
    cached: int  # Channels for each token.
    products: int  # For each pair of a query's token and a key's.
    prefill_products: int  # Fewer with latents, from which a long prompt could expand its keys and values.

    @classmethod
    def of(cls, config: Config) -> Self:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        if not (rank := config.get("kv_lora_rank")):
            kv_heads = config.get("num_key_value_heads") or heads
            pair = 2 * (config.get("head_dim") or hidden // heads)
            return cls(hidden * pair * (heads + kv_heads), kv_heads * pair, heads * pair, heads * pair)
        plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        queries, query_rank = heads * (plain + rotated), config.get("q_lora_rank")
        weights = query_rank * (hidden + queries) if query_rank else hidden * queries
        weights += hidden * (rank + rotated) + heads * (rank * (plain + value) + value * hidden)
        return cls(weights, rank + rotated, heads * (2 * rank + rotated), queries + heads * value)


@dataclass(frozen=True)
class Sizes:
    """A decoder's sizes, from a config that the engine has accepted. A dense model has 0 experts."""

    layers: int
    sparse_layers: int
    hidden: int
    attention: AttentionSizes
    dense_inner: int
    expert_inner: int
    experts: int
    shared_experts: int
    top_k: int
    vocabulary: int
    fp8: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        layers = config["num_hidden_layers"]
        experts = (
            config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts", 0)
        )
        step = config.get("decoder_sparse_step", 1)
        sparse = set(range(step - 1, layers, step)) - set(config.get("mlp_only_layers") or [])
        sparse -= set(range(config.get("first_k_dense_replace", 0)))
        return cls(
            layers=layers,
            sparse_layers=len(sparse) if experts else 0,
            hidden=config["hidden_size"],
            attention=AttentionSizes.of(config),
            dense_inner=config.get("intermediate_size", 0),
            expert_inner=config.get("moe_intermediate_size") or config["intermediate_size"],
            experts=experts,
            shared_experts=config.get("n_shared_experts", 0),
            top_k=config.get("num_experts_per_tok", 0),
            vocabulary=config["vocab_size"],
            fp8=bool(config.get("quantization_config")),
        )

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.attention.cached * BF16_BYTES

    def uniformly_touched(self, tokens: float) -> float:
        """How many experts a step of `tokens` would reach over all layers, if routing had no favourites."""
        if not self.experts:
            return 0
        missed: float = (1 - self.top_k / self.experts) ** tokens
        return self.sparse_layers * self.experts * (1 - missed)

    def work(
        self,
        sequences: int,
        new_tokens: int,
        context: float,
        experts_touched: float,
        layout: Layout = ONE_RANK,
    ) -> Work:
        """For one pass in which each sequence adds `new_tokens`, ending with `context` in its cache.

        The ranks share one device, and each busy replica reads its own copy of all but the experts.
        """
        copies = min(layout.data_parallel_size, sequences)
        tokens = sequences * new_tokens
        expert = 3 * self.hidden * self.expert_inner
        dense_mlp = 3 * self.hidden * self.dense_inner
        shared = self.layers * self.attention.weights + (self.layers - self.sparse_layers) * dense_mlp
        shared += self.sparse_layers * self.shared_experts * expert
        routers, head = self.sparse_layers * self.experts * self.hidden, self.vocabulary * self.hidden

        weight_bytes = (copies * shared + experts_touched * expert) * (1 if self.fp8 else BF16_BYTES)
        other_bytes = copies * (routers + head) * BF16_BYTES + sequences * context * self.kv_bytes_per_token
        projecting = 2 * tokens * (shared + self.sparse_layers * self.top_k * expert)
        products = self.attention.products if new_tokens == 1 else self.attention.prefill_products
        attending = 2 * tokens * (context - (new_tokens - 1) / 2) * self.layers * products
        rest = attending + 2 * (tokens * routers + sequences * head)
        if self.fp8:
            return Work(weight_bytes + other_bytes, bf16_flops=rest, fp8_flops=projecting)
        return Work(weight_bytes + other_bytes, bf16_flops=rest + projecting)
