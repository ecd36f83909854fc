"""Random checkpoints in the publishers' on-disk formats.

folder = write_checkpoint(tmp_path, "qwen3_moe", storage="fp8", shards=3, num_hidden_layers=1)
"""

import json
import re

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from int4 import EXPERTS_IN_INT4, as_kimi_k25, to_int4
from tensor_shapes import is_qwen3_5, tensor_shapes

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # They follow the 256 bytes.
END_TOKEN = 258
TOKENIZER_SIZE = 259
VOCAB_SIZE = 277  # Publishers pad the vocabulary, so a model can sample an id that has no text.
CHAT_TEMPLATE = (
    "{%- for message in messages %}"
    "{{- '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"
)
STORAGE = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "fp8": torch.bfloat16}
STORAGE["int4"] = torch.bfloat16  # Only routed experts are quantised, as in Kimi-K2.5.
BLOCK = 128
BLOCK_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [BLOCK, BLOCK],
    }
}
QUANTISED = (
    "_proj.weight",
    "_mqa.weight",
    "in_proj_qkv.weight",
    "in_proj_z.weight",
    "wq_b.weight",
    "wk.weight",
)
NEVER_QUANTISED = ("eh_proj.weight", "weights_proj.weight")
ALWAYS_FLOAT32 = ("correction_bias", "A_log", "linear_attn.norm.weight")

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 20000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}
QWEN3_5 = {
    "hidden_size": 384,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    # CUDA takes no others. A test on the CPU makes these two differ.
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "attn_output_gate": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 30000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# No two sizes of a family are equal, so that reading one for another fails.
FAMILIES = {
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "intermediate_size": 640,
        "moe_intermediate_size": 384,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 384,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 640,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "num_experts_per_tok": 5,
        "n_group": 3,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rope_scaling": {
            "type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 256,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "qwen3_5_moe": QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 12,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 640,
        "num_experts": 10,
        "num_experts_per_tok": 5,
    },
    "qwen3_5": QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 5,
        "intermediate_size": 896,
        "tie_word_embeddings": True,
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 128,
        "intermediate_size": 640,
    },
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 192,  # Leaves partial FP8 blocks on both edges.
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "intermediate_size": 448,
        "rms_norm_eps": 1e-5,
        "mlp_bias": False,
    },
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 384,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
}

# Rounding moves their choice of tokens, so they have tests and yardsticks of their own.
SPARSE_FAMILIES = {
    "deepseek_v32": FAMILIES["deepseek_v3"]
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 40,
    },
    "glm_moe_dsa": FAMILIES["deepseek_v3"]
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "num_hidden_layers": 3,
        "head_dim": 192,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_scaling": None,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 40,
        # The last layer takes its choice across a layer of experts, where micro-batches take turns.
        "index_topk_freq": 2,
        "index_skip_topk_offset": 2,
        "index_share_for_mtp_iteration": True,
        "moe_router_dtype": "float32",
    },
}


def family_config(family, **sizes):
    """Flat, and in the publisher's spelling but for Qwen3.5, whose flat form is transformers'."""
    config = COMMON | {"model_type": family} | (FAMILIES | SPARSE_FAMILIES)[family] | sizes
    if is_qwen3_5(config):
        del config["rope_theta"], config["rope_scaling"]
    return config


def write_checkpoint(
    folder,
    family="qwen3_moe",
    *,
    storage="bf16",
    shards=1,
    spelling="publisher",
    fused_experts=None,
    seed=0,
    device="cpu",
    **sizes,
):
    """Writes a config, weights and a tokenizer into `folder`, and returns it.

    `storage` is a key of STORAGE. `spelling` is "publisher", "transformers5" or "kimi_k25". `sizes` are
    config.json entries, in the publisher's spelling. `device` is where torch draws the weights. Qwen3.5's
    experts are fused, as in its releases, unless they are FP8.
    """
    config = family_config(family, **sizes)
    if fused_experts is None:
        fused_experts = is_qwen3_5(config) and storage != "fp8"
    generator = torch.Generator(device).manual_seed(seed)
    shapes = tensor_shapes(config, fused_experts)
    weights = ((name, draw(name, shape, config, generator)) for name, shape in shapes.items())
    return save_checkpoint(folder, config, stored(weights, storage, generator), storage, shards, spelling)


def stored(weights, storage, generator):
    """The tensors that stand on disk for pairs of a name and a weight."""
    tensors = {}
    for name, weight in weights:
        if storage == "fp8" and name.endswith(QUANTISED) and not name.endswith(NEVER_QUANTISED):
            tensors[name], tensors[name + "_scale_inv"] = to_fp8(weight, generator)
        elif storage == "int4" and ".experts." in name:
            tensors |= to_int4(name, weight, generator)
        else:
            tensors[name] = weight.to(torch.float32 if name.endswith(ALWAYS_FLOAT32) else STORAGE[storage])
    return tensors


def save_checkpoint(folder, config, tensors, storage="bf16", shards=1, spelling="publisher"):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    write_tokenizer(folder)
    dtype = str(STORAGE[storage]).removeprefix("torch.")
    if storage == "int4":
        config = config | {"quantization_config": EXPERTS_IN_INT4}
    if spelling == "kimi_k25":
        config, tensors = as_kimi_k25(config | {"dtype": dtype}, tensors)
    elif not is_qwen3_5(config):
        config = {"publisher": dict, "transformers5": respell}[spelling](config | {"torch_dtype": dtype})
    elif spelling == "publisher":
        config, tensors = with_vision(config | {"dtype": dtype}, tensors)
    else:
        config = config | {"dtype": dtype}
    write_json(folder / "config.json", config | (BLOCK_FP8 if storage == "fp8" else {}))
    save_shards(folder, tensors, shards)
    return folder


def with_vision(config, tensors):
    """Qwen3.5 as it is published: the language model is one part, beside another that must be skipped."""
    outer = {
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": config,
        "vision_config": {"depth": 1, "hidden_size": 8},
    }
    tensors = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in tensors.items()}
    return outer, tensors | {"model.visual.patch_embed.proj.weight": torch.ones(8, 3, 2, 4, 4).bfloat16()}


def norm_offset(config):
    """What a norm adds to its stored weights."""
    return 1 if is_qwen3_5(config) else 0


def draw(name, shape, config, generator):
    """Sizes each weight so that every block moves the logits, and attention and routing have favourites."""
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if name.endswith("A_log"):
        return noise - 3  # Heads remember from a few tokens to a few hundred.
    implied = norm_offset(config) if "linear_attn" not in name else 0
    if name == "model.norm.weight":
        # Mixed signs, or a model with tied embeddings would only repeat its last token.
        return noise - implied
    if name.endswith("bias"):
        return noise / 8
    if len(shape) == 1:
        return noise / 4 + (1.5 if "q_norm" in name else 1) - implied
    if "embed_tokens" in name and not config["tie_word_embeddings"]:
        return noise
    decides = any(part in name for part in ("lm_head", "embed_tokens", "mlp.gate.", "router"))
    return noise * ((2 if decides else 1) * shape[-1] ** -0.5)


def to_fp8(weight, generator):
    """E4M3 codes and their scales. Scales span a factor of 8, so a block under the wrong one is far off."""
    grid = [-(-size // BLOCK) for size in weight.shape]
    headroom = 8 ** torch.rand(grid, generator=generator, device=weight.device)
    scales = weight.abs().max() / 448 * headroom
    return (weight / spread(scales, weight.shape)).to(torch.float8_e4m3fn), scales


def spread(scales, shape):
    rows, columns = shape
    whole_blocks = scales.float()[:, None, :, None].expand(-1, BLOCK, -1, BLOCK)
    return whole_blocks.reshape(len(scales) * BLOCK, -1)[:rows, :columns]


def save_shards(folder, tensors, count):
    if count == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    # Dealing them out puts a weight and its scales in different files, as happens at a real shard's end.
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    homes = {name: files[index % count] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if homes[name] == file}, folder / file, {"format": "pt"}
        )
    total = sum(tensor.nbytes for tensor in tensors.values())
    write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": homes}
    )


def respell(config):
    """The same settings, as transformers 5 saves them."""
    new_names = {"torch_dtype": "dtype", "num_experts": "num_local_experts"}
    config = {new_names.get(key, key): value for key, value in config.items()}
    scaling = config.pop("rope_scaling") or {"rope_type": "default"}
    config["rope_parameters"] = scaling | {"rope_theta": config.pop("rope_theta")}
    return config


def write_tokenizer(folder):
    """One token a byte, so that every character outside ASCII spans tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2))
