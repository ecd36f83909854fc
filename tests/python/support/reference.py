"""transformers' reading of a checkpoint."""

import json
import re

import torch
from safetensors.torch import load_file

from checkpoints import spread
from deepseek_v4 import dequantized_v4, transformers_name
from int4 import dequantized_int4


def load_reference(folder, dtype=torch.float32, device="cpu"):
    """The language model, without any MTP layer."""
    settings = read_settings(folder)
    skipped = (
        "model.visual.",
        "vision_tower.",
        "mm_projector.",
        "mtp.",
        f"model.layers.{settings['num_hidden_layers']}.",
    )
    tensors = {name: t for name, t in read_tensors(folder, device).items() if not name.startswith(skipped)}
    if settings["model_type"] == "deepseek_v4":
        tensors = {transformers_name(name): tensor for name, tensor in dequantized_v4(tensors).items()}
    return build_model(settings, tensors, dtype, device)


def read_settings(folder):
    settings = json.loads((folder / "config.json").read_text())
    settings = settings.get("text_config", settings)
    settings.pop("quantization_config", None)
    if settings["model_type"] == "kimi_k2":
        settings["model_type"] = "deepseek_v3"
    return settings


def read_tensors(folder, device="cpu"):
    """With FP8 and INT4 weights multiplied out."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file, device=device)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = name.removesuffix("_scale_inv")
        tensors[weight] = tensors[weight].float() * spread(tensors.pop(name), tensors[weight].shape)
    return {name.replace("language_model.", ""): tensor for name, tensor in dequantized_int4(tensors).items()}


def build_model(settings, tensors, dtype, device):
    # These take seconds, which tests that compare with no model need not pay.
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    config = AutoConfig.for_model(**settings)
    # Not from_pretrained, which needs accelerate to load straight onto a GPU.
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, weight in model.named_parameters():
        if re.search(r"_hc\.|hc_head|sinks|position_bias", name):  # from_pretrained holds these in float32.
            weight.data = weight.data.float()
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
