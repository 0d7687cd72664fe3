"""The weights of any product as matrices, and their rounding to integers."""

import base64
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lite_mlu.network.options import WeightEntry
from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.weights.rounding import rounded
from mlu_sim.dtypes import FLOAT32, INT8, Array, DType, Shape, bits_of, value_range
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS

CONVOLUTIONS = ("Conv", "ConvTranspose")


@dataclass(frozen=True, eq=False)
class Filter:
    """`weights`, reshaped to `split` and put in `order`, are [group, output, channel, *taps]."""

    kind: str
    attributes: Mapping[str, Any]
    weights: Constant
    split: Shape
    order: Shape
    channel_axis: int | None  # of the other operand; None unless each weight meets one channel

    @staticmethod
    def of(kind: str, attributes: Mapping[str, Any], weights: Constant) -> "Filter":
        shape = weights.shape
        groups = attributes.get("group", 1)
        if kind in CONVOLUTIONS:
            split = (groups, shape[0] // groups, *shape[1:])
            swap = (0, 1, 2) if kind == "Conv" else (0, 2, 1)
            return Filter(kind, attributes, weights, split, (*swap, *range(3, len(split))), 1)
        axis = _output_axis(kind, attributes, len(shape))
        before, (outputs, *after) = (shape, [1]) if axis is None else (shape[:axis], shape[axis:])
        split = (1, math.prod(before), outputs, math.prod(after))
        is_plain = kind != "Einsum" and len(shape) == 2 and not attributes.get("transA")
        return Filter(kind, attributes, weights, split, (0, 2, 1, 3), -1 if is_plain else None)

    @property
    def _ordered(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)

    @property
    def shape(self) -> Shape:
        """[group, output, term]."""
        groups, outputs, *terms = self._ordered
        return groups, outputs, math.prod(terms)

    @property
    def taps(self) -> int:
        return math.prod(self.weights.shape[2:]) if self.kind in CONVOLUTIONS else 1

    @property
    def matrices(self) -> Constant:
        return self.weights.reshaped(self.split).transposed(self.order).reshaped(self.shape)

    def restored(self, matrices: Constant) -> Constant:
        return matrices.reshaped(self._ordered).transposed(self.order).reshaped(self.weights.shape)

    def in_blocks(self) -> Narrow | None:
        """As int4 by [output, term], to the nearest code. None unless `weights` would do that."""
        if self.channel_axis != -1:
            return None
        rows = self.turned(self.weights)
        is_narrow = rows.narrow and bits_of(rows.narrow.codes.dtype) < 8
        return None if is_narrow else rounded(rows, FORMATS["int4"], 0)

    def turned(self, matrix: Constant) -> Constant:
        """Between a plain matrix of weights and its [output, term], either way."""
        return matrix if self.attributes.get("transB") else matrix.transposed((1, 0))

    def by_term(self, by_channel: Array) -> Array:
        """What each channel of the other operand has, for each term: [group, 1, term]."""
        return by_channel.repeat(self.taps).reshape(self.shape[0], 1, -1)


def _output_axis(kind: str, attributes: Mapping[str, Any], rank: int) -> int | None:
    if kind != "Einsum":
        return None if rank < 2 else 0 if attributes.get("transB") else rank - 1
    equation = attributes["equation"].replace(" ", "").partition("->")[0]
    first, second = equation.split(",")
    own = [axis for axis, label in enumerate(second) if label not in first]
    return own[-1] if own and "." not in second else None


def steps_of(matrices: Array, dtype: DType, per_channel: bool = True) -> Array:
    axes = 2 if per_channel else None
    peaks = np.maximum(matrices.max(axes, keepdims=True), -matrices.min(axes, keepdims=True))
    if not np.isfinite(peaks).all():
        raise Error(f"Its weights are not finite, so {dtype} cannot hold them.")
    return usable(peaks / np.float32(value_range(dtype)[1]))


def usable(steps: Array) -> Array:
    return np.where(steps >= np.finfo(FLOAT32).tiny, steps, 1).astype(FLOAT32)


def checksum(steps: Array) -> int:
    return zlib.crc32(steps.tobytes())


def packed(nudges: Array) -> str:
    return base64.b64encode(zlib.compress(nudges.astype(INT8).tobytes(), 1)).decode()


def nudges_of(entry: WeightEntry, shape: Shape) -> Array:
    if not entry.nudges:  # a report leaves them out
        return np.zeros(shape, INT8)
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(entry.nudges), math.prod(shape))
        return np.frombuffer(data, INT8).reshape(shape)
    except (ValueError, zlib.error):
        raise Error(f"The nudges of layer {entry.layer!r} are damaged. Calibrate again.") from None
