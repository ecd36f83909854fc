"""Rewrites a plain checkpoint in INT4 and the kinds of FP8, with none of Shunter's code."""

import re
import shutil

import torch
from safetensors.torch import load_file

from checkpoints import save_shards, spread, to_fp8
from int4 import ALL_INT4, dequantized_int4, to_int4
from microscaled import PROJECTION, declare, encode, on_disk


def fp8_declaration(strategy, activations=True):
    numbers = {"type": "float", "num_bits": 8, "symmetric": True}
    weights = numbers | {"strategy": strategy, "block_structure": [128, 128] if strategy == "block" else None}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": numbers if activations else None}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": group},
    }


DECLARATIONS = {
    "int4": ALL_INT4,
    "block": fp8_declaration("block"),
    "channel": fp8_declaration("channel"),
    "tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def stored_and_decoded(name, weight, scheme, generator):
    parts = 2 if name.endswith("gate_up_proj") else 1
    if scheme == "int4":
        tensors = to_int4(name, weight, generator)
        return tensors, dequantized_int4(tensors)[name]
    if scheme == "modelopt":
        encoded = encode(weight, scheme, generator, parts)
        return on_disk(name, encoded, scheme), encoded.decoded
    stem = name if name.endswith(".weight") else f"{name}_weight"
    if scheme == "block":
        codes, scales = to_fp8(weight.float(), generator)
        return {name: codes, f"{stem}_scale": scales}, codes.float() * spread(scales, weight.shape)
    # Fused experts have a scale for each expert's gate and up. Random headroom makes a wrong scale far off.
    count = weight.shape[-2] if scheme == "channel" else parts
    shape = (*weight.shape[:-2], count, 1)
    scales = weight.float().abs().max() / 448 * 8 ** torch.rand(shape, generator=generator)
    by_row = scales.repeat_interleave(weight.shape[-2] // count, -2)
    codes = (weight / by_row).to(torch.float8_e4m3fn)
    tensors = {name: codes, f"{stem}_scale": scales}
    if scheme == "tensor":
        # Activations would saturate at this static scale, if it were used.
        tensors |= {
            f"{stem}_scale": scales.squeeze(),
            f"{stem.removesuffix('weight')}input_scale": torch.tensor(1e-9),
        }
    return tensors, codes.float() * by_row


def publish(folder, scheme, *, exceptions=None, shards=1):
    """Quantises `folder` in place, and returns a new one beside it with the decoded weights in float32.

    `scheme` is a key of DECLARATIONS. `exceptions` maps patterns of names to another, or to None for BF16.
    """
    generator = torch.Generator().manual_seed(0)
    plain, stored, decoded = load_file(folder / "model.safetensors"), {}, {}
    for name, weight in plain.items():
        own = scheme if re.search(PROJECTION, name) and "visual" not in name else None
        own = next((other for pattern, other in (exceptions or {}).items() if re.search(pattern, name)), own)
        tensors, decoded[name] = (
            stored_and_decoded(name, weight, own, generator) if own else ({name: weight}, weight)
        )
        stored |= tensors
    reference = shutil.copytree(folder, folder.with_name(f"{folder.name}-decoded"))
    save_shards(reference, decoded, 1)
    (folder / "model.safetensors").unlink()
    save_shards(folder, stored, shards)
    declare(folder, DECLARATIONS[scheme])
    return reference
