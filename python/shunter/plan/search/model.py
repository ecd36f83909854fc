"""From what the user typed to a config that Shunter can serve on a GPU."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shunter._core import InvalidInput
from shunter.bench import driver
from shunter.checkpoint.locate import locate
from shunter.model_info.presets import (
    COMPRESSED_TENSORS,
    PRESETS,
    Config,
    Format,
    config_in,
    format_of,
    microscaled_scheme,
)

# By the name in config.json, the prefixes of the keys that the family's code does not read.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_")
_SPARSITY = ("decoder_sparse_step", "mlp_only_layers")
_DEEPSEEK = ("kv_lora_rank", "q_lora_rank", "first_k_dense_replace", "n_shared_experts", "num_nextn_")
_QWEN3_5 = ("linear_", "full_attention_interval", "shared_expert_", "mtp_")
_IGNORED = {
    "deepseek_v3": _SPARSITY + _QWEN3_5,
    "kimi_k2": _SPARSITY + _QWEN3_5,
    "qwen3_moe": _DEEPSEEK + _QWEN3_5,
    "qwen3_5_moe_text": (*_SPARSITY, *_DEEPSEEK, "intermediate_size"),
    "qwen3_5_text": (*_EXPERTS, *_SPARSITY, *_DEEPSEEK, "shared_expert_"),
    "granitemoe": (*_SPARSITY, *_DEEPSEEK, *_QWEN3_5, "moe_"),
}
_NOT_IN_DENSE = _EXPERTS + _SPARSITY + _DEEPSEEK + _QWEN3_5
_HEAD_DIMS = {"qwen3": 128, "qwen3_5_text": 256, "qwen3_5_moe_text": 256}


@dataclass(frozen=True)
class Model:
    name: str
    config: Config  # Flat, with the sizes of heads spelled out.
    max_positions: int
    is_preset: bool

    @classmethod
    def read(cls, name: str, quantization: str | None = None) -> Self:
        source = PRESETS.get(name) or locate(name, weights=False)
        max_positions = _ask_engine(source, quantization)
        config = spelled_out(config_in(source) if isinstance(source, Path) else source)
        _require_gpu_support(config)
        return cls(name, config, max_positions, name in PRESETS)

    @property
    def has_drafting_layer(self) -> bool:
        if self.is_preset and self.config["model_type"] == "deepseek_v3":
            return True
        return bool(self.config.get("num_nextn_predict_layers") or self.config.get("mtp_num_hidden_layers"))


def spelled_out(config: Config) -> Config:
    """With the engine's defaults, and without the values that it passes over."""
    family, heads = config["model_type"], config["num_attention_heads"]
    ignored = _IGNORED.get(family, _NOT_IN_DENSE)
    stated = {
        key: value for key, value in config.items() if value is not None and not key.startswith(ignored)
    }
    head_dim = _HEAD_DIMS.get(family, config["hidden_size"] // heads)
    if "kv_lora_rank" in stated:
        stated |= {"head_dim": stated["qk_rope_head_dim"], "num_key_value_heads": 1}
    return {"head_dim": head_dim, "num_key_value_heads": heads} | stated


def quantizes_activations(config: Config, weights: Format) -> bool:
    """Whether microscaled `weights` take their input in that format too, as docs/operators/blackwell.md has it."""
    if weights != format_of(config):
        return weights == Format.MXFP8
    declared = config.get("quantization_config") or {}
    settings = (declared.get("quantization") or {}) | declared
    groups = [
        group for group in (settings.get("config_groups") or {}).values() if group and group.get("weights")
    ]
    if algorithm := settings.get("quant_algo"):
        is_named = weights == Format.NVFP4 and algorithm.upper() == "NVFP4"
    else:
        name = COMPRESSED_TENSORS.get(weights)
        groups = [group for group in groups if (group.get("format") or declared.get("format")) == name]
        is_named = bool(groups)
    wanted = microscaled_scheme(weights)
    return is_named and all(
        wanted.items() <= (group.get("input_activations") or {}).items() for group in groups
    )


def _ask_engine(source: Path | Config, quantization: str | None) -> int:
    """Has the engine check the config, and returns the longest context that it allows.

    Asked for an impossible context, the engine reads every setting and then refuses, before it has allocated
    any weight. So a broken config gets the error that `shunter serve` would give.
    """
    settings = {"device": "cpu", "cpu_threads": 1, "load_format": "dummy", "quantization": quantization or ""}
    try:
        driver.load(source, max_model_len=2**30, **settings)
    except InvalidInput as error:
        if limit := re.fullmatch(r"max_model_len is \d+, but config\.json allows at most (\d+)", str(error)):
            return int(limit[1])
        raise
    raise AssertionError("the engine took a context that no config allows")


def _require_gpu_support(config: Config) -> None:
    """The limits of `require_support` in src/ops/cuda/cuda_ops.cpp, which only a GPU can run."""

    def require(holds: bool, what: str, value: object, allowed: object) -> None:
        if not holds:
            raise InvalidInput(f"config.json: {what} is {value}, but on a GPU Shunter needs {allowed}")

    latent, heads, head_dim = "kv_lora_rank" in config, config["num_attention_heads"], config["head_dim"]
    exact = {"kv_lora_rank": 512, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    most = {"hidden_size": 16384, "vocab_size": 400_000, "q_lora_rank": 4096, "num_experts_per_tok": 32}
    most |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 512)
    if latent:
        exact["qk_rope_head_dim"], most["num_attention_heads"] = 64, 512
    for key, size in exact.items():
        require(config.get(key, size) == size, key, config.get(key), size)
    for key, size in most.items():
        require(config.get(key, 0) <= size, key, config.get(key), f"at most {size}")
    require(head_dim in (64, 128, 256), "head_dim", head_dim, "64, 128 or 256")
    ratio = heads // config["num_key_value_heads"]
    require(latent or ratio <= 16, "the ratio of heads to KV heads", ratio, "at most 16")
    rope = config | config.get("rope_scaling", {}) | config.get("rope_parameters", {})
    rotated = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    require(rotated % 16 == 0, "the number of rotated channels", rotated, "a multiple of 16")
