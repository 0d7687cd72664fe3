"""The choices that a user makes when loading a model."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, field_validator

from mlu_bridges.precision import INTEGER_FORMATS, Format, Precision, Weights
from mlu_bridges.techniques import Technique, Techniques
from mlu_sim.chip import Chip, describe_invalid
from mlu_sim.errors import Error, suggestion

_GROUPING: tuple[Technique, ...] = ("attention", "groups", "staging", "prefetching")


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
    """The range of a product's operand (x or w), or of a layer's stored result (y)."""

    layer: str
    operand: str = Field(pattern=r"^([xw]\d*|y)$")
    format: Literal["int8", "int16"]
    low: float
    high: float
    factors: tuple[PositiveFloat, ...] = ()  # each channel is first divided by its own


class WeightEntry(_Record):
    """Where a product's weights are not rounded to the nearest code, and what its bias gains."""

    layer: str
    operand: str = Field(pattern=r"^w\d*$")
    format: Literal["int8", "int4"]
    checksum: int  # of the steps, which tells whether these are still the same weights
    bias: tuple[float, ...] = ()
    nudges: str = ""  # an int8 for each code, deflated and in base 64


class Calibration(NamedTuple):
    scales: tuple[ScaleEntry, ...]
    roundings: tuple[WeightEntry, ...] = ()
    wide_layers: tuple[str, ...] = ()  # those that int8 would cost too much accuracy


class Options(_Record):
    """Everything besides the model and its shapes that a figure depends on."""

    chip: Chip
    precision: Format = "model"
    layer_precision: Mapping[str, Format] = {}
    per_channel: bool = True
    scales: tuple[ScaleEntry, ...] = ()
    roundings: tuple[WeightEntry, ...] = ()
    wide_layers: tuple[str, ...] = ()
    narrow_activations: bool = True
    host_rules: tuple[HostRule, ...] = ()
    min_subgraph_size: int = Field(default=1, ge=1)
    image_input: ImageInput | None = None
    grouping: bool = True
    without: tuple[Technique, ...] = ()
    weights: Weights = "model"

    @property
    def formats(self) -> set[Format]:
        return {self.precision, *self.layer_precision.values()}

    @property
    def techniques(self) -> Techniques:
        left_out = self.without + (() if self.grouping else _GROUPING)
        return Techniques(**dict.fromkeys(left_out, False))

    @property
    def lacks_scales(self) -> bool:
        return not (self.scales or self.formats.isdisjoint(INTEGER_FORMATS))

    @property
    def calibration(self) -> Calibration:
        return Calibration(self.scales, self.roundings, self.wide_layers)

    def check_formats(self) -> None:
        """An integer precision rounds the weights itself, so they cannot have another format."""
        if self.precision in INTEGER_FORMATS and self.weights not in ("model", self.precision):
            raise Error(
                f"{self.weights} weights cannot meet {self.precision} activations. "
                "Leave out the weights, or take a float precision."
            )

    def for_bridges(self) -> Precision:
        wider: tuple[Format, ...] = ("int16", "float16", "float32")
        offered = [name for name in wider if self.chip.rate(name) and self.precision == "int8"]
        layers = {layer: name for layer in self.wide_layers for name in offered[:1]}
        return Precision(
            self.precision, {**layers, **self.layer_precision}, self.per_channel, self.weights
        )

    def changed(self, **changes: Any) -> "Options":
        return Options(**dict(self) | changes)
