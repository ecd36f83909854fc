"""Reads config.json, and derives smaller models from it.

This knows only the conventions that transformers has for all models. The engine judges each result.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_json
from shunter.model_info.facts import BlockKind, Config, Layer, ModelInfo


def read_config(folder: Path) -> Config:
    """The result stands alone: it includes the format that ModelOpt declares in a file of its own."""
    config = read_json(folder / "config.json", Config)
    declared = config.get("quantization_config") or {"quant_method": "modelopt"}
    if (beside := folder / "hf_quant_config.json").exists() and isinstance(declared, dict):
        config["quantization_config"] = read_json(beside, Config) | declared
    return config


def unquantized(config: Config) -> Config:
    def without(level: Config) -> Config:
        return {key: value for key, value in level.items() if key != "quantization_config"}

    text = _text_config(config)
    return without(config) if text is config else without(config) | {"text_config": without(text)}


def undamped(config: Config) -> Config:
    """Drops the settings that, with random weights, let a token's embedding drown what the layers add."""
    scales = {"embedding_multiplier", "residual_multiplier"} & _text_config(config).keys()
    untied = {"tie_word_embeddings": False}
    return _changed(config | untied, untied | dict.fromkeys(scales, 1.0))


def choosing_at_most(config: Config, tokens: int) -> Config:
    """Lowers the top k of any sparse attention, so that it drops entries of a short context too."""
    top_k = _text_config(config).get("index_topk")
    if not top_k:
        return config
    indexers = (read for block in ModelInfo.of(config).blocks for read in block.reads if read.skipped_up_to)
    entries = tokens // max((read.tokens_per_entry for read in indexers), default=1)
    return _changed(config, {"index_topk": min(top_k, entries)})


def first_layers(config: Config, count: int) -> Config:
    """Cuts a model to at most `count` layers. If none of them has a KV cache, the last is given one."""
    layers = ModelInfo.of(config).layers
    if len(layers) <= count:
        return config
    cut = _keeping(config, range(count), len(layers))
    attends = [layer.attention.kind is not BlockKind.GDN for layer in layers]
    if any(attends) and not any(attends[:count]):
        return _changed(cut, {"layer_types": ["linear_attention"] * (count - 1) + ["full_attention"]})
    return cut


def each_kind_of_layer(config: Config) -> Config:
    """Cuts a model to two layers, or more if needed, that have all of its kinds of attention and MLP."""
    whole = ModelInfo.of(config)
    if len(whole.layers) <= 2:
        return config
    firsts = _first_of_each_kind(whole.layers)
    if firsts[-1] >= 2:
        for candidate in _pulled_forward(_keeping(config, [0, firsts[-1]], len(whole.layers)), firsts):
            with suppress(InvalidInput):
                if set(ModelInfo.of(candidate).blocks) == set(whole.blocks):
                    return candidate
    return _keeping(config, range(max(firsts[-1] + 1, 2)), len(whole.layers))


def _first_of_each_kind(layers: Sequence[Layer]) -> list[int]:
    attention, mlps = [layer.attention for layer in layers], [layer.mlp for layer in layers]
    return sorted({blocks.index(block) for blocks in (attention, mlps) for block in set(blocks)})


def _pulled_forward(cut: Config, firsts: Sequence[int]) -> Iterator[Config]:
    """Yields `cut`, and then each change to one setting that could be what makes a kind of layer start late.

    Such a setting is an index or a period that points at that layer, or a list of indices that includes it.
    """
    yield cut
    late = firsts[-1]
    for key, value in _text_config(cut).items():
        if value in (late, late + 1):
            yield _changed(cut, {key: value - late + 1})
        elif isinstance(value, list) and late in value:
            yield _changed(cut, {key: [1]})


def _keeping(config: Config, indices: Sequence[int], total: int) -> Config:
    """Keeps these entries of each list of the layers' types, and as many layers."""
    changes: Config = {"num_hidden_layers": len(indices)}
    for key, types in _text_config(config).items():
        if key.endswith("_types") and isinstance(types, list) and len(types) == total:
            changes[key] = [types[index] for index in indices]
    return _changed(config, changes)


def _text_config(config: Config) -> Config:
    """A multimodal model keeps its language model's settings apart."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _changed(config: Config, changes: Config) -> Config:
    text = _text_config(config)
    return config | (changes if text is config else {"text_config": text | changes})
