"""Gives the two operands of a product their compute types, and binds constant ones as filters."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant
from mlu_bridges.narrow import narrowed
from mlu_bridges.precision import INTEGER_FORMATS
from mlu_bridges.refusals import Refusal, valid
from mlu_sim.conversion import Conversion
from mlu_sim.dtypes import (
    FLOAT16,
    FLOAT32,
    MATRIX_FORMATS,
    STORED,
    Array,
    DType,
    is_float,
    matrix_format,
    value_range,
)
from mlu_sim.errors import Error

_UNIT = np.ones((), FLOAT32)


@dataclass(frozen=True, eq=False)
class Factor:
    """An operand in its compute type: it stands for (node - zero) * scale.

    The scale is one number, or for the second operand a vector over the output channels.
    """

    node: Node
    scale: Array
    zero: Node | int = 0


def integer_factor(node: Node, zero: Node | None) -> Factor:
    """An operand that the model multiplies as integers."""
    if zero is None:
        return Factor(node, _UNIT)
    # Symmetric weights come with the same zero point for each channel. A number needs no load.
    if zero.constant and len(values := np.unique(zero.constant.array())) == 1:
        return Factor(node, _UNIT, int(values[0]))
    return Factor(node, _UNIT, zero)


def check_zero_point(zero: Node | None, channels: int) -> None:
    count = zero.size if zero else 1
    valid(count in (1, channels), f"There are {count} zero points for {channels} channels.")


def bind(graph: Builder, x: Node, w: Node, channel_axis: int) -> tuple[Factor, Factor]:
    """The compute types for real operands. Output channels lie along `channel_axis` of `w`.

    They multiply as integers only if both arrive dequantized.
    """
    if not is_float(x.dtype) or x.dtype != w.dtype:
        raise Refusal(f"The matrix unit does not multiply {x.dtype} by {w.dtype} into {x.dtype}.")
    stored = _as_stored(graph, x, None), _as_stored(graph, w, channel_axis)
    wanted = graph.precision.of(graph.layer)
    asks_for_floats = graph.layer in graph.precision.layers and wanted not in INTEGER_FORMATS
    if stored[0] and stored[1] and not asks_for_floats:
        left, right = stored[0], stored[1]
        if not graph.precision.per_channel and right.scale.size > 1 and w.constant:
            right = _encoded(graph, w.constant, right.node.dtype, right.scale.max())
        return left, right
    dtype = x.dtype if wanted in ("model", *INTEGER_FORMATS) else STORED[wanted]
    if w.constant and w.size and graph.precision.weights != "model":
        w = graph.const(narrowed(w.constant, graph.precision.weights, channel_axis))
    return _as_float(graph, x, dtype), _as_float(graph, w, dtype)


def check_format(graph: Builder, x: Node, w: Node) -> None:
    needed = matrix_format(x.dtype, w.dtype)
    chip = graph.chip
    if needed is None:
        raise Refusal(f"The matrix unit does not multiply {x.dtype} by {w.dtype}.")
    if not chip.rate(needed):
        offers = [name for name in ("float16", "bfloat16", "int8", "int16") if chip.rate(name)]
        remedy = f"--set matrix.rate.{needed}=1"
        if offers and is_float(x.dtype):
            remedy = f"--precision {offers[0]}"
        raise Refusal(f"The matrix unit of {chip.name} has no {needed}; {remedy} brings it over.")


def _as_stored(graph: Builder, node: Node, channel_axis: int | None) -> Factor | None:
    """The model's own integers, if their scales can be applied after the sum."""
    if coded := graph.coded(node):
        if coded.dtype not in MATRIX_FORMATS or is_float(coded.dtype):
            return None
        return Factor(graph.codes(node, coded), np.array(coded.scale, FLOAT32), coded.zero)
    quantized = node.constant and node.constant.quantized
    if not quantized or quantized.codes.dtype not in MATRIX_FORMATS:
        return None
    for parameter in (quantized.scale, quantized.zero):
        if parameter.size != (1 if channel_axis is None else parameter.shape[channel_axis]):
            return None
    zeros = np.unique(quantized.zero)
    zero = int(zeros[0]) if len(zeros) == 1 else graph.const(quantized.zero)
    return Factor(graph.const(quantized.codes), quantized.scale.astype(FLOAT32).ravel(), zero)


def _as_float(graph: Builder, node: Node, dtype: DType) -> Factor:
    if node.dtype == dtype:
        return Factor(node, _UNIT)
    if (coded := graph.coded(node)) and coded.dtype == dtype:
        return Factor(graph.codes(node, coded), _UNIT)
    if node.constant is None:
        return Factor(graph.apply(Conversion(), [node], dtype), _UNIT)
    if dtype == FLOAT16 and _peak(node.constant) > float(ml_dtypes.finfo(dtype).max):
        raise Error("Its weights overflow float16, whose largest value is 65504.")
    stored = node.constant.narrow
    if stored and stored.codes.dtype.itemsize < dtype.itemsize:
        return Factor(graph.const(stored.widened(dtype)), _UNIT)
    return Factor(graph.const(node.constant.as_float(dtype)), _UNIT)


def _peak(constant: Constant) -> float:
    arrays = (member.array() for member in constant.members)
    return max(float(np.maximum(array.max(), -array.min())) for array in arrays)


def _encoded(graph: Builder, constant: Constant, dtype: DType, scale: Array) -> Factor:
    """Weights as symmetric codes with one scale."""
    low, high = value_range(dtype)
    zero = int(low + high + 1) // 2

    def encode(array: Array) -> Array:
        codes: Array = np.clip(np.rint(array.astype(FLOAT32) / scale) + zero, low, high)
        return codes.astype(dtype)

    codes = constant.derived(("encoded", dtype, float(scale)), dtype, constant.shape, encode)
    return Factor(graph.const(codes), np.asarray(scale), zero)
