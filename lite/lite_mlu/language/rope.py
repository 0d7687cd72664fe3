"""Rotary position embeddings: by what angle a token's position turns each pair of a head."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from lite_mlu.language.writer import Writer
from mlu_sim.chip import describe_invalid
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.errors import Error


class Rope(BaseModel):
    """The fields are the keys of `rope_parameters`, and the model's own length."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    rope_theta: PositiveFloat
    max_position_embeddings: PositiveFloat
    original_max_position_embeddings: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1

    def turned(self, head_width: int) -> int:
        """How many of a head's elements turn."""
        width = int(head_width * self.partial_rotary_factor)
        if width % 2 or not width:
            raise Error(f"The rope turns {width} elements of a head, and that is not even.")
        return width

    def rates(self, width: int) -> Array:
        """In radians for each position."""
        exponents = np.arange(0, width, 2, dtype=FLOAT32) / np.float32(width)
        return np.asarray(1 / np.float32(self.rope_theta) ** exponents)

    def write_rates(self, writer: Writer, name: str, places: str, width: int) -> str:
        return writer.constant(name, self.rates(width))

    @property
    def gain(self) -> float:
        """On the cosines and the sines."""
        return 1

    @property
    def latent_gain(self) -> float:
        """On all scores of latent attention."""
        return 1


class _Linear(Rope):
    factor: PositiveFloat

    def rates(self, width: int) -> Array:
        return super().rates(width) / np.float32(self.factor)


class _Llama3(Rope):
    """Pairs that turn seldom within the original context are slowed, and fast ones are not."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def rates(self, width: int) -> Array:
        rates = super().rates(width)
        full_circles = rates * self.original_max_position_embeddings / (2 * math.pi)
        edges = self.low_freq_factor, self.high_freq_factor
        shares = np.interp(full_circles, edges, (1 / self.factor, 1))
        return np.asarray(rates * shares, FLOAT32)


class _Stretched(Rope):
    factor: PositiveFloat | None = None
    attention_factor: float | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class _Yarn(_Stretched):
    """As Llama 3's, but the share grows evenly from pair to pair, and the scores grow too."""

    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    finetuned: bool = False  # which only says how it was trained

    def rates(self, width: int) -> Array:
        def pair_that_turns(circles: float) -> float:
            period = self.original_max_position_embeddings / (circles * 2 * math.pi)
            return width / 2 * math.log(period) / (math.log(self.rope_theta) or math.inf)

        low, high = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
        low, high = max(low, 0), min(high, width - 1)
        slowed = np.clip((np.arange(width // 2) - low) / (high - low or 0.001), 0, 1)
        return np.asarray(super().rates(width) * (1 - slowed + slowed / self.stretch), FLOAT32)

    def _growth(self, share: float) -> float:
        return 1 + 0.1 * share * math.log(max(self.stretch, 1))

    @property
    def gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._growth(self.mscale) / self._growth(self.mscale_all_dim)
        return self._growth(1)

    @property
    def latent_gain(self) -> float:
        return self._growth(self.mscale_all_dim) ** 2


class LongRope(_Stretched):
    """It has other rates as soon as any token of a step lies beyond the original context."""

    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]

    def write_rates(self, writer: Writer, name: str, places: str, width: int) -> str:
        if not len(self.short_factor) == len(self.long_factor) == width // 2:
            raise Error(f"Its short_factor and long_factor need {width // 2} numbers each.")
        choices = [
            writer.constant(f"{name}.{label}", self.rates(width) / np.array(factors, FLOAT32))
            for label, factors in (("long", self.long_factor), ("short", self.short_factor))
        ]
        last = writer.op("ReduceMax", f"{name}.last", places)
        edge = self.original_max_position_embeddings
        is_long = writer.with_number("GreaterOrEqual", f"{name}.is_long", last, edge)
        return writer.op("Where", name, is_long, *choices)

    @property
    def gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.stretch, 1), self.original_max_position_embeddings))


class _Dynamic(Rope):
    """Its base grows with the length of the text, once that is beyond the model's."""

    factor: PositiveFloat

    def write_rates(self, writer: Writer, name: str, places: str, width: int) -> str:
        length = self.max_position_embeddings
        last = writer.op("ReduceMax", f"{name}.last", places)
        beyond = writer.op(
            "Relu", f"{name}.beyond", writer.with_number("Sub", f"{name}.less", last, length - 1)
        )
        share = writer.with_number("Mul", f"{name}.share", beyond, self.factor / length)
        growth = writer.with_number("Add", f"{name}.growth", share, 1)
        exponents = -np.arange(0, width, 2, dtype=FLOAT32) / max(width - 2, 1)
        slowing = writer.op(
            "Pow", f"{name}.slowing", growth, writer.constant(f"{name}.powers", exponents)
        )
        return writer.op("Mul", name, slowing, writer.constant(f"{name}.first", self.rates(width)))


_KINDS: dict[str, type[Rope]] = {
    "default": Rope,
    "dynamic": _Dynamic,
    "linear": _Linear,
    "llama3": _Llama3,
    "longrope": LongRope,
    "yarn": _Yarn,
}


def kind_of_rope(given: Mapping[str, Any]) -> str:
    return str(given.get("rope_type", given.get("type", "default")))


def read_rope(given: Mapping[str, Any]) -> Rope:
    kind = kind_of_rope(given)
    if kind not in _KINDS:
        raise Error(f"lite-mlu does not implement the rope scaling {kind!r}. Export it to ONNX.")
    keys = {k: v for k, v in given.items() if k not in ("rope_type", "type") and v is not None}
    try:
        return _KINDS[kind].model_validate(keys)
    except ValidationError as invalid:
        raise Error(f"In its rope parameters: {describe_invalid(invalid)}") from None
