"""The shapes of real models, and the ways to run one."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from shunter.checkpoint.files import read_json

Config = dict[str, Any]


class Format(StrEnum):
    """Of the projections' weights."""

    BF16 = "bf16"
    FP8 = "fp8"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


LINEAR, FULL = "linear_attention", "full_attention"
BLOCK_FP8: Config = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
COMPRESSED_TENSORS = {
    Format.MXFP8: "mxfp8-quantized",
    Format.MXFP4: "mxfp4-pack-quantized",
    Format.NVFP4: "nvfp4-pack-quantized",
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
QWEN3_5_MOE: Config = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "tie_word_embeddings": False,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "full_attention_interval": 4,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "mtp_num_hidden_layers": 1,
}
QWEN3_5_35B: Config = QWEN3_5_MOE | {
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3_5_122B: Config = QWEN3_5_MOE | {
    "num_hidden_layers": 48,
    "hidden_size": 3072,
    "num_attention_heads": 32,
    "linear_num_value_heads": 64,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
QWEN3_5_397B: Config = QWEN3_5_122B | {
    "num_hidden_layers": 60,
    "hidden_size": 4096,
    "num_experts": 512,
    "num_experts_per_tok": 10,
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


def microscaled_scheme(form: Format) -> Config:
    """How compressed-tensors describes weights or activations in that format."""
    return {
        "type": "float",
        "num_bits": 8 if form == Format.MXFP8 else 4,
        "group_size": 16 if form == Format.NVFP4 else 32,
    }


def microscaled(form: Format) -> Config:
    """It declares activations too, so that Blackwell uses its narrow tensor cores."""
    group = {"weights": microscaled_scheme(form), "input_activations": microscaled_scheme(form)}
    declared = {"quant_method": "compressed-tensors", "format": COMPRESSED_TENSORS[form]}
    return {"quantization_config": declared | {"config_groups": {"group_0": group}}}


PRESETS = {
    "qwen3-30b-fp8": QWEN3_30B | BLOCK_FP8,
    "qwen3-30b-bf16": QWEN3_30B,
    "qwen3-235b-fp8": QWEN3_235B | BLOCK_FP8,
    **{
        f"{name}-{short}": config | microscaled(short)
        for name, config in (("qwen3-30b", QWEN3_30B), ("qwen3-235b", QWEN3_235B))
        for short in COMPRESSED_TENSORS
    },
    "qwen3.5-35b-fp8": QWEN3_5_35B | BLOCK_FP8,
    "qwen3.5-35b-bf16": QWEN3_5_35B,
    "qwen3.5-122b-fp8": QWEN3_5_122B | BLOCK_FP8,
    "qwen3.5-397b-fp8": QWEN3_5_397B | BLOCK_FP8,
    "deepseek-v3-fp8": DEEPSEEK_V3 | BLOCK_FP8,
    "kimi-k2-fp8": KIMI_K2 | BLOCK_FP8,
    "granite-1b-bf16": GRANITE_1B,
}


def language_model(config: Config) -> Config:
    """A flat config, also of a model that keeps its language model's values under `text_config`."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    outer = {name: config[name] for name in ("quantization_config", "tie_word_embeddings") if name in config}
    return text | outer | {"model_type": f"{config.get('model_type')}_text"}


def config_in(folder: Path) -> Config:
    """Flat, and with the format that ModelOpt declares in a file of its own."""
    config = language_model(read_json(folder / "config.json", Config))
    declared = config.get("quantization_config") or {"quant_method": "modelopt"}
    if (beside := folder / "hf_quant_config.json").exists() and isinstance(declared, dict):
        config["quantization_config"] = read_json(beside, Config) | declared
    return config


def format_of(config: Config) -> Format:
    """Of a config that the engine has accepted. Of several formats, the one that random weights take."""
    if not (quantization := config.get("quantization_config")):
        return Format.BF16
    if (method := quantization.get("quant_method")) != "compressed-tensors":
        return Format.FP8 if method == "fp8" else Format.NVFP4
    overall = quantization.get("format")
    groups = [group or {} for group in (quantization.get("config_groups") or {}).values()]
    named = {group.get("format") or overall for group in groups if group.get("weights")} or {overall}
    return next((short for short, long in COMPRESSED_TENSORS.items() if long in named), Format.NVFP4)


def layer_types(config: Config) -> list[str]:
    interval = config.get("full_attention_interval", 4 if "linear_num_value_heads" in config else 1)
    regular = [LINEAR if (index + 1) % interval else FULL for index in range(config["num_hidden_layers"])]
    return config.get("layer_types") or regular


def expert_count(config: Config) -> int:
    count: int = (
        config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts", 0)
    )
    return count


def sparse_layers(config: Config) -> set[int]:
    """The layers that have experts."""
    step = config.get("decoder_sparse_step", 1)
    layers = range(step - 1, config["num_hidden_layers"] if expert_count(config) else 0, step)
    dense = {*range(config.get("first_k_dense_replace", 0)), *(config.get("mlp_only_layers") or [])}
    return set(layers) - dense


def first_layers(config: Config, count: int) -> Config:
    """The same model, cut short if it has more than `count` layers. Full attention is never cut out."""
    layers = config.get("num_hidden_layers")
    if not isinstance(layers, int) or layers <= count:
        return config
    cut = config | {"num_hidden_layers": count}
    kinds = layer_types(config)[:count]
    if LINEAR in kinds or config.get("layer_types"):
        cut["layer_types"] = kinds if FULL in kinds else [*kinds[:-1], FULL]
    return cut


def each_kind_of_layer(config: Config) -> Config:
    """Two layers that have all of the model's kinds: dense and sparse, linear and full attention."""
    if (cut := first_layers(config, 2)) is config:
        return config
    if LINEAR in layer_types(config):
        cut["layer_types"] = [LINEAR, FULL]
    if 0 < len(sparse_layers(config)) < config["num_hidden_layers"]:
        is_deepseek = "first_k_dense_replace" in config
        cut |= (
            {"first_k_dense_replace": 1}
            if is_deepseek
            else {"decoder_sparse_step": 1, "mlp_only_layers": [0]}
        )
    return cut


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1


@dataclass(frozen=True)
class Features:
    """The engine's options that change what a step must do."""

    kv_cache_dtype: str = "auto"
    num_speculative_tokens: int = 0
    synthetic_acceptance_rate: float | None = None

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")


ONE_RANK = Layout()
PLAIN = Features()
