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
PRESETS = {
    "qwen3-30b-fp8": QWEN3_30B | BLOCK_FP8,
    "qwen3-30b-bf16": QWEN3_30B,
    "qwen3-235b-fp8": QWEN3_235B | BLOCK_FP8,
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
class Sizes:
    """A decoder's sizes, from a config that the engine has accepted. A dense model has 0 experts."""

    layers: int
    sparse_layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    dense_inner: int
    expert_inner: int
    experts: int
    top_k: int
    vocabulary: int
    fp8: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        layers = config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        experts = config.get("num_experts") or config.get("num_local_experts", 0)
        step = config.get("decoder_sparse_step", 1)
        sparse = set(range(step - 1, layers, step)) - set(config.get("mlp_only_layers") or [])
        return cls(
            layers=layers,
            sparse_layers=len(sparse) if experts else 0,
            hidden=config["hidden_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            dense_inner=config.get("intermediate_size", 0),
            expert_inner=config.get("moe_intermediate_size") or config["intermediate_size"],
            experts=experts,
            top_k=config.get("num_experts_per_tok", 0),
            vocabulary=config["vocab_size"],
            fp8=bool(config.get("quantization_config")),
        )

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * BF16_BYTES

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
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        dense_mlp = 3 * self.hidden * self.dense_inner
        shared = self.layers * attention + (self.layers - self.sparse_layers) * dense_mlp
        routers, head = self.sparse_layers * self.experts * self.hidden, self.vocabulary * self.hidden

        weight_bytes = (copies * shared + experts_touched * expert) * (1 if self.fp8 else BF16_BYTES)
        other_bytes = copies * (routers + head) * BF16_BYTES + sequences * context * self.kv_bytes_per_token
        projecting = 2 * tokens * (shared + self.sparse_layers * self.top_k * expert)
        attending = 4 * tokens * (context - (new_tokens - 1) / 2) * self.layers * self.heads * self.head_dim
        rest = attending + 2 * (tokens * routers + sequences * head)
        if self.fp8:
            return Work(weight_bytes + other_bytes, bf16_flops=rest, fp8_flops=projecting)
        return Work(weight_bytes + other_bytes, bf16_flops=rest + projecting)
