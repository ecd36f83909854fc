"""Random checkpoints of DeepSeek-V4 in its published layout, and transformers' names for their tensors.

folder = write_v4(tmp_path, storage="fp8", drafts=True, index_topk=4)
"""

import re

import torch

from checkpoints import BLOCK, BLOCK_FP8, COMMON, STORAGE, save_checkpoint, spread

# The window and the top-k are small, so that a short prompt outgrows both.
V4 = COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 384,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 40,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 16,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.25,
    "num_nextn_predict_layers": 0,
    "compress_rope_theta": 70000.0,
    "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 128},
}
FLOAT32 = r"hc_|\.ape$|attn_sink$|\.bias$"
BLOCK_SCALED = r"(\.w[123]|\.w[qo]_[ab]|attn\.wkv|\.[eh]_proj)\.weight$"
FP4_GROUP = 32
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


def compressor_shapes(prefix, ratio, width, hidden):
    both = width * (2 if ratio == 4 else 1)  # At 4:1 a token also goes into the next entry.
    return {
        f"{prefix}.wkv.weight": (both, hidden),
        f"{prefix}.wgate.weight": (both, hidden),
        f"{prefix}.ape": (ratio, both),
        f"{prefix}.norm.weight": (width,),
    }


def attention_shapes(config, ratio):
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    shapes = {
        "wq_a.weight": (rank, hidden),
        "q_norm.weight": (rank,),
        "wq_b.weight": (heads * width, rank),
        "wkv.weight": (width, hidden),
        "kv_norm.weight": (width,),
        "attn_sink": (heads,),
        "wo_a.weight": (groups * config["o_lora_rank"], heads * width // groups),
        "wo_b.weight": (hidden, groups * config["o_lora_rank"]),
    }
    if ratio:
        shapes |= compressor_shapes("compressor", ratio, width, hidden)
    if ratio == 4:
        shapes |= compressor_shapes("indexer.compressor", ratio, config["index_head_dim"], hidden)
        shapes["indexer.wq_b.weight"] = (config["index_n_heads"] * config["index_head_dim"], rank)
        shapes["indexer.weights_proj.weight"] = (config["index_n_heads"], hidden)
    return shapes


def layer_shapes(config, index):
    hidden, streams, experts = config["hidden_size"], config["hc_mult"], config["n_routed_experts"]
    shapes = {f"attn.{k}": v for k, v in attention_shapes(config, config["compress_ratios"][index]).items()}
    mixes = streams * (streams + 2)
    for block in ("attn", "ffn"):
        shapes[f"{block}_norm.weight"] = (hidden,)
        shapes[f"hc_{block}_fn"] = (mixes, streams * hidden)
        shapes[f"hc_{block}_base"] = (mixes,)
        shapes[f"hc_{block}_scale"] = (3,)
    shapes["ffn.gate.weight"] = (experts, hidden)
    if index < config["num_hash_layers"]:
        shapes["ffn.gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (experts,)
    width = config["moe_intermediate_size"]
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
        shapes[f"ffn.{expert}.w1.weight"] = shapes[f"ffn.{expert}.w3.weight"] = (width, hidden)
        shapes[f"ffn.{expert}.w2.weight"] = (hidden, width)
    return shapes


def v4_shapes(config):
    hidden, streams, layers = config["hidden_size"], config["hc_mult"], config["num_hidden_layers"]
    ending = {
        "norm.weight": (hidden,),
        "hc_head_fn": (streams, streams * hidden),
        "hc_head_base": (streams,),
        "hc_head_scale": (1,),
    }
    shapes = dict.fromkeys(("embed.weight", "head.weight"), (config["vocab_size"], hidden)) | ending
    for index in range(layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer_shapes(config, index).items()}
    if config["num_nextn_predict_layers"]:  # It is drawn last, so the model is the same without it.
        draft = layer_shapes(config, layers) | ending
        for part in "eh":
            draft |= {f"{part}norm.weight": (hidden,), f"{part}_proj.weight": (hidden, hidden)}
        shapes |= {f"mtp.0.{name}": shape for name, shape in draft.items()}
    return shapes


def draw_v4(name, shape, config, generator):
    options = {"generator": generator, "device": generator.device}
    if name.endswith("tid2eid"):
        return torch.rand((shape[0], config["n_routed_experts"]), **options).topk(shape[1]).indices
    noise = torch.randn(shape, **options)
    if name.endswith(("embed.weight", ".ape", "_base")):
        return noise
    if name.endswith("attn_sink"):
        return noise + 2
    if name.endswith(".bias"):
        return noise / 8
    if len(shape) == 1:
        return noise / 4 + 1
    return noise * ((2 if name.endswith(("head.weight", ".gate.weight")) else 1) * shape[-1] ** -0.5)


def to_e8m0(exponents):
    return (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


def to_block_fp8(weight, generator):
    grid = [-(-size // BLOCK) for size in weight.shape]
    headroom = torch.randint(3, grid, generator=generator, device=weight.device)
    exponents = (weight.abs().max() / 448).log2().ceil() + headroom
    return (weight / spread(exponents.exp2(), weight.shape)).to(torch.float8_e4m3fn), to_e8m0(exponents)


def to_fp4(weight):
    groups = weight.unflatten(1, (-1, FP4_GROUP))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    scaled = (groups / exponents.exp2()[..., None]).flatten(1)
    magnitudes = torch.tensor(FP4_VALUES[:8], device=weight.device)
    codes = torch.bucketize(scaled.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2) + 8 * (scaled < 0)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8), to_e8m0(exponents)


def decoded(codes, scales):
    factors = (scales.view(torch.uint8).float() - 127).exp2()
    if codes.dtype != torch.int8:
        return codes.float() * spread(factors, codes.shape)
    pairs = codes.view(torch.uint8).long()
    values = torch.tensor(FP4_VALUES, device=codes.device)[torch.stack([pairs % 16, pairs // 16], -1)]
    return values.flatten(1) * factors.repeat_interleave(FP4_GROUP, 1)


def write_v4(folder, storage="bf16", drafts=False, seed=0, device="cpu", **sizes):
    """As `write_checkpoint`. With "fp8" the routed experts are FP4, unless `expert_dtype` is "fp8"."""
    config = V4 | sizes | {"num_nextn_predict_layers": int(drafts)}
    if storage == "fp8":
        config.setdefault("expert_dtype", "fp4")
        config["quantization_config"] = BLOCK_FP8["quantization_config"] | {"scale_fmt": "ue8m0"}
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, shape in v4_shapes(config).items():
        tensor = draw_v4(name, shape, config, generator)
        if storage == "fp8" and re.search(BLOCK_SCALED, name):
            is_fp4 = ".experts." in name and config["expert_dtype"] == "fp4"
            tensor, scales = to_fp4(tensor) if is_fp4 else to_block_fp8(tensor, generator)
            tensors[name.removesuffix("weight") + "scale"] = scales
        elif tensor.is_floating_point() and not re.search(FLOAT32, name):
            tensor = tensor.to(STORAGE[storage])
        tensors[name] = tensor
    # Its own quantization_config is in place already.
    return save_checkpoint(folder, config, tensors, "bf16" if storage == "fp8" else storage)


def dequantized_v4(tensors):
    """The same tensors under their published names, with the scales multiplied out."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = name.removesuffix("scale") + "weight"
        tensors[weight] = decoded(tensors[weight], tensors.pop(name))
    return tensors


def transformers_name(name):
    """Experts stay apart, as `as_held_in_memory` takes them."""
    whole = {"embed.weight": "model.embed_tokens.weight", "head.weight": "lm_head.weight"}
    if name in whole:
        return whole[name]
    name = name.replace("indexer.compressor.", "indexer.").replace("indexer.", "compressor.indexer.")
    name = re.sub(r"(compressor|indexer)\.norm\.", r"\1.kv_norm.", name)
    name = re.sub(r"hc_(attn|ffn)_", r"\1_hc.", name).replace("hc_head_", "hc_head.hc_")
    parts = {
        "attn": "self_attn",
        "attn_norm": "input_layernorm",
        "attn_sink": "sinks",
        "ape": "position_bias",
        "bias": "e_score_correction_bias",
        "ffn": "mlp",
        "ffn_norm": "post_attention_layernorm",
        "q_norm": "q_a_norm",
        "w1": "gate_proj",
        "w2": "down_proj",
        "w3": "up_proj",
        "weights_proj": "scorer.weights_proj",
    } | {f"w{stem}": f"{stem}_proj" for stem in ("q_a", "q_b", "kv", "gate", "o_a", "o_b")}
    return "model." + ".".join(parts.get(part, part) for part in name.split("."))
