"""Each format's tensors and declaration, as other programs expect them."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from shunter.quantize.tensors import TensorSpec

BLOCK = 128
MICROSCALED_WIDTH = 32


class Format(StrEnum):
    fp8 = "fp8"
    mxfp8 = "mxfp8"
    mxfp4 = "mxfp4"
    nvfp4 = "nvfp4"
    int4 = "int4"


def tensors_for(target: Format, module: str, rows: int, columns: int) -> list[TensorSpec]:
    """The tensors of one quantised module: its values, its scales, and any global scale or shape."""
    if target is Format.fp8:
        blocks = (-(-rows // BLOCK), -(-columns // BLOCK))
        return [
            TensorSpec(f"{module}.weight", "F8_E4M3", (rows, columns)),
            TensorSpec(f"{module}.weight_scale_inv", "F32", blocks),
        ]
    if target is Format.int4:
        return [
            TensorSpec(f"{module}.weight_packed", "I32", (rows, columns // 8)),
            TensorSpec(f"{module}.weight_scale", "BF16", (rows, columns // 32)),
            TensorSpec(f"{module}.weight_shape", "I64", (2,)),
        ]
    packed = TensorSpec(f"{module}.weight_packed", "U8", (rows, columns // 2))
    if target is Format.nvfp4:
        return [
            packed,
            TensorSpec(f"{module}.weight_scale", "F8_E4M3", (rows, columns // 16)),
            TensorSpec(f"{module}.weight_global_scale", "F32", (1,)),
        ]
    values = packed if target is Format.mxfp4 else TensorSpec(f"{module}.weight", "F8_E4M3", (rows, columns))
    return [values, TensorSpec(f"{module}.weight_scale", "U8", (rows, columns // 32))]


def quantization_config(target: Format, plain_modules: Iterable[str]) -> dict[str, Any]:
    """config.json's quantization_config. A tied head is not stored, but readers build a module for it."""
    plain = sorted({"lm_head", *plain_modules})
    if target is Format.fp8:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": plain,
        }
    layout = "mxfp8-quantized" if target is Format.mxfp8 else f"{target}-pack-quantized"
    two_levels = target is Format.nvfp4
    weights: dict[str, Any] = {
        "type": "float",
        "num_bits": 8 if target is Format.mxfp8 else 4,
        "strategy": "tensor_group" if two_levels else "group",
        "group_size": 16 if two_levels else 32,
        "scale_dtype": "torch.float8_e4m3fn" if two_levels else "torch.uint8",
        "symmetric": True,
        "dynamic": False,
    }
    if target is Format.int4:
        layout = "pack-quantized"
        weights |= {"type": "int", "scale_dtype": None}
    group = {"targets": ["Linear"], "format": layout, "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": sorted({_pattern_for(module) for module in plain}),
    }


def _pattern_for(module: str) -> str:
    """An `ignore` pattern. It skips the start of the path and a vision tower's names, which readers
    change. A compressor has modules with the names of quantised ones."""
    for part in ("visual", "vision_tower", "mm_projector", "compressor"):
        if f"{part}." in module:
            return rf"re:.*{part}\..*"
    return rf"re:.*\b{re.escape(module.rpartition('.')[2])}$"
