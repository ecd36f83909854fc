"""Finds the model that the user named, and checks that Shunter can serve it on a GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shunter._core import InvalidInput
from shunter.checkpoint.locate import locate
from shunter.model_info.configs import each_kind_of_layer, read_config
from shunter.model_info.facts import ModelInfo, Shape
from shunter.model_info.presets import PRESETS
from shunter.model_info.settings import NO_FEATURES, Features


@dataclass(frozen=True)
class Model:
    name: str
    info: ModelInfo
    # This has one layer of each kind. Layers take turns in the scratch memory, so it needs as much as the
    # whole model, and the dry runs that measure that are far quicker.
    shortened: ModelInfo

    @classmethod
    def read(cls, name: str, features: Features = NO_FEATURES, quantization: str | None = None) -> Self:
        source = PRESETS.get(name) or locate(name, weights=False)
        info = ModelInfo.of(source, features, quantization)
        _require_gpu_support(info.shape)
        config = each_kind_of_layer(read_config(source) if isinstance(source, Path) else source)
        return cls(name, info, ModelInfo.of(config, features, quantization))

    @property
    def is_preset(self) -> bool:
        return self.name in PRESETS


def _require_gpu_support(shape: Shape) -> None:
    """Applies the limits of the CUDA back end's `require_support`, which a build without CUDA lacks."""

    def require(holds: bool, what: str, value: int, allowed: object) -> None:
        if not holds:
            raise InvalidInput(f"config.json: {what} is {value}, but on a GPU Shunter needs {allowed}")

    exact = {"a linear-attention key's size": (shape.gdn_key_dim, 128)}
    exact["a linear-attention value's size"] = shape.gdn_value_dim, 128
    at_most = {
        "the hidden size": (shape.hidden, 16384),
        "the vocabulary": (shape.vocabulary, 400_000),
        "the number of experts": (shape.experts, 512),
        "the top-k": (shape.top_k, 32),
    }
    if shape.mla_kv_rank:
        exact |= {
            "the KV latent's size": (shape.mla_kv_rank, 512),
            "a head's RoPE size": (shape.head_dim, 64),
        }
        at_most["the query latent's size"] = shape.mla_query_rank, 4096
        at_most["the number of heads"] = shape.heads, 512
    else:
        at_most["the ratio of heads to KV heads"] = shape.heads // shape.kv_heads, 16
    for what, (value, size) in exact.items():
        require(value in (0, size), what, value, size)
    for what, (value, size) in at_most.items():
        require(value <= size, what, value, f"at most {size}")
    require(shape.head_dim in (64, 128, 256), "the head size", shape.head_dim, "64, 128 or 256")
    require(shape.rope_dim % 16 == 0, "the number of rotated channels", shape.rope_dim, "a multiple of 16")
