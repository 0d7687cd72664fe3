"""The choices that a user makes when loading a model."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from mlu_bridges.precision import Format, Precision, Range, Weights
from mlu_sim.chip import Chip, describe_invalid
from mlu_sim.errors import Error, suggestion


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        known = type(self).model_fields
        for key in values.keys() - known.keys():
            raise Error(f"There is no key {key!r}. {suggestion(key, known)}")
        try:
            super().__init__(**values)
        except ValidationError as invalid:
            raise Error(describe_invalid(invalid)) from None


class ImageInput(_Record):
    """Feed an input as uint8 pixels. The chip computes (pixel - mean) / std for each channel."""

    mean: tuple[float, ...] = Field(default=(0.0,), min_length=1)
    std: tuple[float, ...] = Field(default=(1.0,), min_length=1)
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    uint8: bool = True  # False keeps the model's own float type
    name: str | None = None  # of the input, if the model has several with four axes

    @field_validator("std")
    @classmethod
    def _divides(cls, std: tuple[float, ...]) -> tuple[float, ...]:
        if 0 in std:
            raise ValueError("it must not be 0")
        return std


class HostRule(_Record):
    """Keeps operators of a type on the host, if they have these inputs and outputs among theirs."""

    type: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


class ScaleEntry(_Record):
    layer: str
    operand: str = Field(pattern=r"^[xw]\d*$")
    format: Literal["int8", "int16"]
    low: float
    high: float


class Options(_Record):
    """Everything besides the model and its shapes that a figure depends on."""

    chip: Chip
    precision: Format = "model"
    layer_precision: Mapping[str, Format] = {}
    per_channel: bool = True
    scales: tuple[ScaleEntry, ...] = ()
    host_rules: tuple[HostRule, ...] = ()
    min_subgraph_size: int = Field(default=1, ge=1)
    image_input: ImageInput | None = None
    grouping: bool = True
    weights: Weights = "model"

    @property
    def needs_scales(self) -> bool:
        return not {"int8", "int16"}.isdisjoint([self.precision, *self.layer_precision.values()])

    def for_bridges(self) -> Precision:
        ranges: dict[tuple[str, str, str], Range] = {
            (entry.layer, entry.operand, entry.format): (entry.low, entry.high)
            for entry in self.scales
        }
        return Precision(
            self.precision, self.layer_precision, ranges, self.per_channel, self.weights
        )

    def changed(self, **changes: Any) -> "Options":
        return Options(**dict(self) | changes)
