"""Finds the model that the user named, and checks that Shunter can serve it on a GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shunter.checkpoint.locate import locate
from shunter.model_info.configs import each_kind_of_layer, read_config
from shunter.model_info.facts import ModelInfo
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
        info.plan.require_gpu_support()
        config = each_kind_of_layer(read_config(source) if isinstance(source, Path) else source)
        return cls(name, info, ModelInfo.of(config, features, quantization))

    @property
    def is_preset(self) -> bool:
        return self.name in PRESETS
