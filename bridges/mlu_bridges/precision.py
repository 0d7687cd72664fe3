"""The format in which each layer multiplies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["model", "float32", "float16", "bfloat16", "int16", "int8"]
Weights: TypeAlias = Literal["model", "int8", "int4"]
INTEGER_FORMATS = ("int8", "int16")
FLOAT_FORMATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Precision:
    default: Format = "model"
    layers: Mapping[str, Format] = field(default_factory=dict)
    per_channel: bool = True
    weights: Weights = "model"  # of the products that are in floats

    def of(self, layer: str) -> Format:
        return self.layers.get(layer, self.default)
