"""The published configs of some real models, so that benchmarks and plans need no files."""

import math

from shunter.model_info.configs import first_layers
from shunter.model_info.facts import Config
from shunter.model_info.formats import Format

FP8_BLOCK = 128
BLOCK_FP8: Config = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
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
DEEPSEEK_V3_2: Config = DEEPSEEK_V3 | {
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
GLM_5_2: Config = {key: value for key, value in DEEPSEEK_V3_2.items() if key != "rope_scaling"} | {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "rope_theta": 8e6,
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "intermediate_size": 12288,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
    "index_share_for_mtp_iteration": True,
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
DEEPSEEK_V4_FLASH: Config = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "max_position_embeddings": 1048576,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_hash_layers": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
DEEPSEEK_V4_PRO: Config = DEEPSEEK_V4_FLASH | {
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "routed_scaling_factor": 2.5,
}
# DeepSeek-V4 is published with FP4 routed experts among block FP8 weights, and with an MTP layer.
V4_RELEASE: Config = BLOCK_FP8 | {"expert_dtype": "fp4", "num_nextn_predict_layers": 1}
# The language model, which is its `text_config`.
KIMI_K2_5: Config = KIMI_K2 | {
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_scaling": DEEPSEEK_V3["rope_scaling"] | {"factor": 64.0},
}


def int4(*excluded: str) -> Config:
    group = {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}
    declared = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": list(excluded)}
    return {"quantization_config": declared | {"config_groups": {"group_0": group}}}


def microscaled(form: Format) -> Config:
    """Declares the format for activations too, so that Blackwell uses its FP8 and FP4 tensor cores."""
    scheme = {
        "type": "float",
        "num_bits": 8 if form == Format.MXFP8 else 4,
        "group_size": 16 if form == Format.NVFP4 else 32,
    }
    group = {"weights": scheme, "input_activations": scheme}
    declared = {"quant_method": "compressed-tensors", "format": COMPRESSED_TENSORS[form]}
    return {"quantization_config": declared | {"config_groups": {"group_0": group}}}


# One layer, so narrow that a benchmark of the front end does not wait for it.
NARROW_VOCABULARY = 16384
NARROW_HEAD_DIM = 64
NARROW_MODEL: Config = QWEN3_MOE | {
    "vocab_size": NARROW_VOCABULARY,
    "num_hidden_layers": 1,
    "hidden_size": 144,
    "num_attention_heads": 3,
    "head_dim": NARROW_HEAD_DIM,
    "num_key_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
}

PRESETS = {
    "qwen3-30b-fp8": QWEN3_30B | BLOCK_FP8,
    "qwen3-30b-bf16": QWEN3_30B,
    "qwen3-235b-fp8": QWEN3_235B | BLOCK_FP8,
    **{
        f"{name}-{short}": config | microscaled(short)
        for name, config in (("qwen3-30b", QWEN3_30B), ("qwen3-235b", QWEN3_235B))
        for short in COMPRESSED_TENSORS
    },
    "qwen3-30b-int4": QWEN3_30B | int4(),
    "qwen3.5-35b-fp8": QWEN3_5_35B | BLOCK_FP8,
    "qwen3.5-35b-bf16": QWEN3_5_35B,
    "qwen3.5-122b-fp8": QWEN3_5_122B | BLOCK_FP8,
    "qwen3.5-397b-fp8": QWEN3_5_397B | BLOCK_FP8,
    "deepseek-v3-fp8": DEEPSEEK_V3 | BLOCK_FP8 | {"num_nextn_predict_layers": 1},
    "deepseek-v3.2-fp8": DEEPSEEK_V3_2 | BLOCK_FP8 | {"num_nextn_predict_layers": 1},
    "glm-5.2-fp8": GLM_5_2 | BLOCK_FP8 | {"num_nextn_predict_layers": 1},
    "kimi-k2-fp8": KIMI_K2 | BLOCK_FP8,
    "deepseek-v4-flash": DEEPSEEK_V4_FLASH | V4_RELEASE,
    "deepseek-v4-pro": DEEPSEEK_V4_PRO | V4_RELEASE,
    "kimi-k2.5-int4": KIMI_K2_5 | int4("self_attn", "shared_experts", r"re:.*mlp\.(gate|up|down)_proj"),
    "granite-1b-bf16": GRANITE_1B,
}


def scaled_down(preset: str, *, layers: int, experts: int, shrink: int, vocabulary: int) -> Config:
    """A few MoE layers of a preset, with its widths and its numbers of heads divided by `shrink`."""
    config = first_layers(PRESETS[preset], layers) | {"vocab_size": vocabulary}
    widths = ("hidden_size", "q_lora_rank", "moe_intermediate_size", "shared_expert_intermediate_size")
    heads = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads")
    for keys, unit in ((widths, FP8_BLOCK), (heads, 1)):
        config |= {key: math.ceil(config[key] / shrink / unit) * unit for key in keys if key in config}
    routing = {"num_experts": experts, "n_routed_experts": experts, "first_k_dense_replace": 0}
    routing |= {"n_group": 1, "topk_group": 1}
    return config | {key: value for key, value in routing.items() if key in config}
