"""Rotary position embeddings: by what angle a token's position turns each pair of a head."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from mlu_sim.chip import describe_invalid
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.errors import Error


class Rope(BaseModel):
    """The fields are the keys of `rope_parameters`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveFloat
    partial_rotary_factor: Literal[1] | None = None

    def rates(self, head_width: int) -> Array:
        """In radians for each position."""
        exponents = np.arange(0, head_width, 2, dtype=FLOAT32) / np.float32(head_width)
        return np.asarray(1 / np.float32(self.rope_theta) ** exponents)


class _Linear(Rope):
    factor: PositiveFloat

    def rates(self, head_width: int) -> Array:
        return super().rates(head_width) / np.float32(self.factor)


class _Llama3(Rope):
    """Pairs that turn seldom within the original context are slowed, and fast ones are not."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def rates(self, head_width: int) -> Array:
        rates = super().rates(head_width)
        full_circles = rates * self.original_max_position_embeddings / (2 * math.pi)
        edges = self.low_freq_factor, self.high_freq_factor
        shares = np.interp(full_circles, edges, (1 / self.factor, 1))
        return np.asarray(rates * shares, FLOAT32)


_KINDS: dict[str, type[Rope]] = {"default": Rope, "linear": _Linear, "llama3": _Llama3}


def read_rope(given: Mapping[str, Any], original_context: int) -> Rope:
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind not in _KINDS:
        raise Error(f"lite-mlu does not implement the rope scaling {kind!r}. Export it to ONNX.")
    keys = {key: value for key, value in given.items() if key not in ("rope_type", "type")}
    try:
        return _KINDS[kind].model_validate(
            keys | {"original_max_position_embeddings": original_context}
        )
    except ValidationError as invalid:
        raise Error(f"In its rope parameters: {describe_invalid(invalid)}") from None
