"""compressed-tensors' INT4 and Kimi-K2.5's layout, for machines that lack that package."""

import torch

WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
ALL_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
}
EXPERTS_IN_INT4 = ALL_INT4 | {"ignore": ["re:.*self_attn", "re:.*shared_expert", r"re:.*mlp\.\w+_proj"]}


def to_int4(name, weight, generator=None, group=32):
    """The tensors that stand for a weight. Scales have random headroom, so that a wrong one is far off."""
    groups = weight.float().unflatten(-1, (-1, group))
    peaks = groups.abs().amax(-1, keepdim=True)
    scales = (peaks / 7.5 * 2 ** torch.rand(peaks.shape, generator=generator, device=peaks.device)).bfloat16()
    codes = ((groups / scales).round().clamp(-8, 7) + 8).flatten(-2).to(torch.uint8)
    stem = name if name.endswith(".weight") else f"{name}_weight"
    return {
        f"{name}_packed": (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32),
        f"{stem}_scale": scales[..., 0],
        f"{stem}_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }


def from_int4(packed, scales):
    pairs = packed.view(torch.uint8)
    values = torch.stack([pairs & 15, pairs >> 4], -1).float().view(*scales.shape, -1) - 8
    return (values * scales.float()[..., None]).flatten(-2)


def dequantized_int4(tensors):
    tensors = dict(tensors)
    for packed in [
        name for name in tensors if name.endswith("_packed") and tensors[name].dtype == torch.int32
    ]:
        name = packed.removesuffix("_packed")
        stem = name if name.endswith(".weight") else f"{name}_weight"
        tensors[name] = from_int4(tensors.pop(packed), tensors.pop(f"{stem}_scale"))
        del tensors[f"{stem}_shape"]
    return tensors


def as_kimi_k25(config, tensors):
    """The language model is one part, beside two others that must be skipped."""
    outer = {
        "model_type": "kimi_k25",
        "media_placeholder_token_id": config["vocab_size"] - 1,
        "tie_word_embeddings": False,
        "text_config": config | {"model_type": "kimi_k2"},
        "vision_config": {"vt_num_hidden_layers": 1, "vt_hidden_size": 8},
    }
    vision = ("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.2.weight")
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    return outer, tensors | {name: torch.ones(24, 8).bfloat16() for name in vision}
