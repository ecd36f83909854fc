"""Random checkpoints in the publishers' on-disk formats, and transformers' reading of them.

folder = write_checkpoint(tmp_path, "qwen3_moe", storage="fp8", shards=3, num_hidden_layers=1)
model = load_reference(folder)
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
BLOCK = 128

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


def write_checkpoint(
    folder,
    family="qwen3_moe",
    *,
    storage="bf16",
    shards=1,
    spelling="publisher",
    seed=0,
    device="cpu",
    **sizes,
):
    """Writes a config, weights and a tokenizer into `folder`, and returns it.

    `storage` is a key of STORAGE. `spelling` is "publisher" or "transformers5". `sizes` are config.json
    entries, in the publisher's spelling. `device` is where torch draws the weights.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = COMMON | {"model_type": family} | FAMILIES[family] | sizes
    config["torch_dtype"] = str(STORAGE[storage]).removeprefix("torch.")
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        weight = draw(name, shape, config, generator)
        if storage == "fp8" and name.endswith(("_proj.weight", "_mqa.weight")):
            tensors[name], tensors[name + "_scale_inv"] = to_fp8(weight, generator)
        else:
            tensors[name] = weight.to(torch.float32 if name.endswith("_bias") else STORAGE[storage])
    save_shards(folder, tensors, shards)
    if storage == "fp8":
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [BLOCK, BLOCK],
        }
    write_json(folder / "config.json", {"publisher": dict, "transformers5": respell}[spelling](config))
    write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    write_tokenizer(folder)
    return folder


def load_reference(folder, dtype=torch.float32, device="cpu"):
    """transformers' model of a checkpoint, with FP8 weights multiplied out."""
    # These take seconds, which tests that only write checkpoints need not pay.
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file, device=device)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = name.removesuffix("_scale_inv")
        tensors[weight] = tensors[weight].float() * spread(tensors.pop(name), tensors[weight].shape)
    settings = json.loads((folder / "config.json").read_text())
    settings.pop("quantization_config", None)
    if settings["model_type"] == "kimi_k2":
        settings["model_type"] = "deepseek_v3"
    config = AutoConfig.for_model(**settings)
    # Not from_pretrained, which needs accelerate to load straight onto a GPU.
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    if config.tie_word_embeddings:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model.load_state_dict(as_held_in_memory(tensors))
    model.tie_weights()
    return model.eval().requires_grad_(False)


def as_held_in_memory(tensors):
    """transformers keeps each layer's experts in two tensors, and has its own names for Granite's."""
    granite = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer.weight": "router.weight",
    }
    held, stacks = {}, {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name):
            stacks.setdefault(found[1], {}).setdefault(found[3], {})[int(found[2])] = tensor
        else:
            layer, block, rest = name.partition("block_sparse_moe.")
            held[layer + block + granite.get(rest, rest)] = tensor
    for prefix, parts in stacks.items():
        whole = {part: torch.stack([each[i] for i in sorted(each)]) for part, each in parts.items()}
        held[f"{prefix}.gate_up_proj"] = torch.cat([whole["gate_proj"], whole["up_proj"]], dim=1)
        held[f"{prefix}.down_proj"] = whole["down_proj"]
    return held


def tensor_shapes(config):
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        attention = latent_shapes(config) if "kv_lora_rank" in config else attention_shapes(config)
        layer |= {f"self_attn.{name}": shape for name, shape in attention.items()}
        layer |= feed_forward_shapes(config, index)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {name if name.endswith("_bias") else name + ".weight": shape for name, shape in shapes.items()}


def attention_shapes(config):
    hidden = config["hidden_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }
    if config["model_type"].startswith("qwen3"):
        shapes |= {"q_norm": (head_dim,), "k_norm": (head_dim,)}
    return shapes


def latent_shapes(config):
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    queries, query_rank = heads * (plain + rotated), config["q_lora_rank"]
    shapes = {
        "kv_a_proj_with_mqa": (rank + rotated, hidden),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * (plain + value), rank),
        "o_proj": (hidden, heads * value),
    }
    if query_rank is None:
        return shapes | {"q_proj": (queries, hidden)}
    return shapes | {
        "q_a_proj": (query_rank, hidden),
        "q_a_layernorm": (query_rank,),
        "q_b_proj": (queries, query_rank),
    }


def feed_forward_shapes(config, layer):
    hidden, inner = config["hidden_size"], config["intermediate_size"]

    def mlp(prefix, width):
        inward = (width, hidden)
        return {
            f"{prefix}.gate_proj": inward,
            f"{prefix}.up_proj": inward,
            f"{prefix}.down_proj": inward[::-1],
        }

    if config["model_type"] == "granitemoe":
        experts = config["num_local_experts"]
        return {
            "block_sparse_moe.router.layer": (experts, hidden),
            "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear": (experts, hidden, inner),
        }
    experts = config.get("num_experts") or config.get("n_routed_experts")
    if not experts or layer in config.get("mlp_only_layers", []):
        return mlp("mlp", inner)
    if (layer + 1) % config.get("decoder_sparse_step", 1) or layer < config.get("first_k_dense_replace", 0):
        return mlp("mlp", inner)
    shapes = {"mlp.gate": (experts, hidden)}
    if "n_routed_experts" in config:
        shapes |= {"mlp.gate.e_score_correction_bias": (experts,)}
        shapes |= mlp("mlp.shared_experts", config["n_shared_experts"] * config["moe_intermediate_size"])
    for expert in range(experts):
        shapes |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
    return shapes


def draw(name, shape, config, generator):
    """Sizes each weight so that every block moves the logits, and attention and routing have favourites."""
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if name == "model.norm.weight":
        return noise  # Mixed signs, or a model with tied embeddings would only repeat its last token.
    if name.endswith("_bias"):
        return noise / 8
    if len(shape) == 1:
        return noise / 4 + (1.5 if "q_norm" in name else 1)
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
