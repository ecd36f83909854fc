"""Rewrites a plain checkpoint in the microscaled formats, with none of Shunter's code."""

import json
import re
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file

from checkpoints import save_shards, write_json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTION = r"(?<!eh)_proj(_with_mqa|_qkv|_z)?(\.weight)?$|put_linear\.weight$"
COMPRESSED_TENSORS = {
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
SCHEMES = (*COMPRESSED_TENSORS, "modelopt")
MODELOPT = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}


@dataclass
class Encoded:
    codes: torch.Tensor
    scales: torch.Tensor
    factor: torch.Tensor  # NVFP4's: one, or [experts, parts].
    decoded: torch.Tensor


def encode(weight, scheme, generator, parts=1):
    """Scales have random headroom, so that a value under its neighbour's scale is far off."""
    is_nvfp4 = scheme in ("nvfp4", "modelopt")
    groups = weight.float().unflatten(-1, (-1, 16 if is_nvfp4 else 32))
    needed = groups.abs().amax(-1, keepdim=True).clamp(min=1e-6) / (448 if scheme == "mxfp8" else 6)
    needed *= 2 ** torch.rand(needed.shape, generator=generator)
    factor_shape = (len(weight), parts) if weight.dim() == 3 else ()
    factor = needed.max() / 448 * 8 ** torch.rand(factor_shape, generator=generator)
    if is_nvfp4:
        by_row = (
            factor.repeat_interleave(weight.shape[1] // parts, 1)[..., None, None] if factor.dim() else factor
        )
        scales = (needed / by_row).clamp(min=2**-9).to(torch.float8_e4m3fn)
        steps = scales.float() * by_row
    else:
        scales = (needed.log2().ceil() + 127).to(torch.uint8)
        steps = 2 ** (scales.float() - 127)
    if scheme == "mxfp8":
        codes = (groups / steps).to(torch.float8_e4m3fn)
        return Encoded(codes.flatten(-2), scales[..., 0], factor, (codes.float() * steps).flatten(-2))
    codes = torch.bucketize((groups / steps).abs(), (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (groups < 0)
    pairs = codes.flatten(-2).to(torch.uint8)
    return Encoded(
        pairs[..., ::2] | pairs[..., 1::2] << 4, scales[..., 0], factor, (E2M1[codes] * steps).flatten(-2)
    )


def on_disk(name, encoded, scheme):
    stem = name if name.endswith(".weight") else f"{name}_weight"
    module = stem.removesuffix("weight")
    tensors = {name if scheme in ("mxfp8", "modelopt") else f"{name}_packed": encoded.codes}
    tensors[f"{stem}_scale"] = encoded.scales
    if scheme == "nvfp4":
        tensors[f"{stem}_global_scale"] = torch.atleast_1d(1 / encoded.factor)
        tensors[f"{module}input_global_scale"] = torch.tensor([7.0])
    elif scheme == "modelopt":
        tensors[f"{stem}_scale_2"] = encoded.factor.squeeze()
        tensors[f"{module}input_scale"] = torch.tensor(7.0)
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            tensors[f"{module}{module[-7]}_scale"] = torch.tensor(7.0)
    return tensors


def config_group(scheme, activations=False):
    weights = {"type": "float", "num_bits": int(scheme[-1]), "group_size": 16 if scheme == "nvfp4" else 32}
    inputs = {"input_activations": weights | {"dynamic": True}} if activations else {}
    return {"targets": ["Linear"], "weights": weights | {"symmetric": True}} | inputs


def declaration(scheme, activations=False):
    return {
        "quant_method": "compressed-tensors",
        "format": COMPRESSED_TENSORS[scheme],
        "config_groups": {"group_0": config_group(scheme, activations)},
    }


def declare(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": quantization})


def rewrite(folder, scheme, *, exceptions=None, shards=1):
    """Quantises `folder` in place, and returns a new one beside it with the decoded weights in float32.

    `exceptions` maps patterns of names to another scheme, or to None for BF16.
    """
    generator = torch.Generator().manual_seed(0)
    plain, stored, decoded = {}, {}, {}
    for file in sorted(folder.glob("model*.safetensors*")):
        plain |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    for name, weight in plain.items():
        own = scheme if re.search(PROJECTION, name) and "visual" not in name else None
        own = next((other for pattern, other in (exceptions or {}).items() if re.search(pattern, name)), own)
        if own is None:
            stored[name] = decoded[name] = weight
        else:
            encoded = encode(weight, own, generator, parts=2 if name.endswith("gate_up_proj") else 1)
            stored |= on_disk(name, encoded, own)
            decoded[name] = encoded.decoded
    reference = shutil.copytree(folder, folder.with_name(f"{folder.name}-decoded"))
    save_shards(reference, decoded, 1)
    save_shards(folder, stored, shards)
    if scheme == "modelopt":
        write_json(
            folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": MODELOPT}
        )
    else:
        # Its list of exclusions is wrong, as some published ones are.
        declare(folder, declaration(scheme) | {"ignore": ["re:.*o_proj"]})
    return reference
