"""The choices that a user makes when loading a model."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    field_validator,
)

from mlu_bridges.pins import Pins
from mlu_bridges.precision import Precision
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_bridges.techniques import Technique, Techniques
from mlu_sim import limits
from mlu_sim.chip import Chip, describe_invalid
from mlu_sim.errors import Error, suggestion
from mlu_sim.formats import FORMATS, Format, Use, formats_for

MODELS_OWN = "model"  # in the place of a format's name
PARALLELISM = "tensor_parallel", "pipeline_parallel", "expert_parallel"
_GROUPING: tuple[Technique, ...] = ("attention", "merging", "groups", "staging", "prefetching")


def choices_for(use: Use) -> tuple[str, ...]:
    return (MODELS_OWN, *(own.name for own in formats_for(use)))


def _one_for(use: Use) -> AfterValidator:
    def check(name: str) -> str:
        if name not in choices_for(use):
            raise ValueError(f"it is one of {', '.join(choices_for(use))}")
        return name

    return AfterValidator(check)


_PrecisionName = Annotated[str, _one_for(Use.PRECISION)]
_TileSize = Annotated[int, Field(ge=1, le=1 << 40)]
_Tiles = Annotated[Mapping[Literal["rows", "columns", "sum"], _TileSize], Field(min_length=1)]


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
    token_layers: tuple[str, ...] = ()  # those that find a scale for each row at run time
    held_back_error: float | None = None  # relative L2, on items that had no part in the table
    clipping: float | None = None  # the most that a range cut off a value there, as relative L2


class Options(_Record):
    """Everything besides the model and its shapes that a figure depends on."""

    chip: Chip
    precision: _PrecisionName = MODELS_OWN
    layer_precision: Mapping[str, _PrecisionName] = {}
    per_channel: bool = True
    scales: tuple[ScaleEntry, ...] = ()
    roundings: tuple[WeightEntry, ...] = ()
    wide_layers: tuple[str, ...] = ()
    token_layers: tuple[str, ...] = ()
    held_back_error: float | None = None
    clipping: float | None = None
    narrow_activations: bool = True
    host_rules: tuple[HostRule, ...] = ()
    min_subgraph_size: int = Field(default=1, ge=1)
    image_input: ImageInput | None = None
    grouping: bool = True
    without: tuple[Technique, ...] = ()
    weights: Annotated[str, _one_for(Use.WEIGHTS)] = MODELS_OWN
    cache: Annotated[str, _one_for(Use.CACHE)] = MODELS_OWN
    sparsity: Literal["model", "2:4"] = "model"
    expert_skew: float = Field(default=0, ge=0, le=16)  # that an estimate assumes
    per_token: bool | None = None  # None: only for a decoder that has no scale table
    tensor_parallel: int = Field(default=1, ge=1, le=limits.CARDS)
    pipeline_parallel: int = Field(default=1, ge=1, le=limits.CARDS)
    expert_parallel: bool = False
    tilings: Mapping[str, _Tiles] = {}  # by a layer's name, or a pattern of names

    @property
    def formats(self) -> set[Format]:
        """Those in which products are asked for."""
        names = {self.precision, *self.layer_precision.values()}
        return {FORMATS[name] for name in names - {MODELS_OWN}}

    @property
    def techniques(self) -> Techniques:
        left_out = self.without + (() if self.grouping else _GROUPING)
        return Techniques(**dict.fromkeys(left_out, False))

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tensor_parallel, self.pipeline_parallel, self.expert_parallel)

    @property
    def pins(self) -> Pins:
        return Pins({pattern: tuple(own.items()) for pattern, own in self.tilings.items()})

    @property
    def calibration(self) -> Calibration:
        return Calibration(*(getattr(self, name) for name in Calibration._fields))

    def for_bridges(self, is_decoder: bool) -> Precision:
        wider = (FORMATS[name] for name in ("int16", "float16", "float32"))
        offered = [own for own in wider if self.chip.rate(own) and self.precision == "int8"]
        layers = {layer: own for layer in self.wide_layers for own in offered[:1]}
        named = {layer: FORMATS.get(name) for layer, name in self.layer_precision.items()}
        return Precision(
            FORMATS.get(self.precision),
            {**layers, **named},
            self.per_channel,
            FORMATS.get(self.weights),
            is_sparse=self.sparsity == "2:4",
            per_token=is_decoder and not self.scales if self.per_token is None else self.per_token,
            token_layers=frozenset(self.token_layers),
        )

    def once_quantized(self, by_tokens: Sequence[str]) -> "Options":
        """For the model with its quantizers written in. Only these layers still lack theirs."""
        kept = {
            key: getattr(self, key)
            for key in ("chip", "grouping", "without", "tilings", *PARALLELISM)
        }
        return Options(**kept, layer_precision=dict.fromkeys(by_tokens, "int8"), per_token=True)

    def changed(self, **changes: Any) -> "Options":
        return Options(**dict(self) | changes)
