"""Gives the two operands of a product their compute types."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mlu_bridges import activations
from mlu_bridges.builder import Builder
from mlu_bridges.factors import Factor
from mlu_bridges.filters import as_asked, in_floats, in_format, is_mxfp4
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant
from mlu_bridges.refusals import Refusal
from mlu_bridges.weights.rounding import rounded
from mlu_sim.conversion import Conversion
from mlu_sim.dtypes import (
    BFLOAT16,
    E2M1,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOATS,
    Array,
    DType,
    is_float,
    value_range,
)
from mlu_sim.formats import FORMATS, MXFP4, Format, format_of, product_format

# The floats that hold each value of a format exactly, if the array lacks that. The best first.
_HOLDING = {FORMATS["int16"]: (FLOAT32,), MXFP4: (BFLOAT16, FLOAT32)}
_ANY_FLOAT = (BFLOAT16, FLOAT16, FLOAT32)
_FLOAT8 = FORMATS["float8"]


def bind(graph: Builder, x: Node, w: Node, channel_axis: int) -> tuple[Factor, Factor]:
    """The compute types for real operands.

    Output channels lie along `channel_axis` of `w`, and the sum runs along the axes after it.
    """
    if x.dtype not in FLOATS or x.dtype != w.dtype:
        raise Refusal(f"The matrix unit does not multiply {x.dtype} by {w.dtype} into {x.dtype}.")
    asked, is_sparse = as_asked(graph, w, channel_axis)
    left, right = (
        _already_coded(graph, x, w, asked, channel_axis)
        or _rounded_at_run_time(graph, x, asked, channel_axis)
        or as_floats(graph, x, asked)
    )
    return left, replace(right, is_sparse=is_sparse)


def as_floats(graph: Builder, *operands: Node) -> list[Factor]:
    dtype = float_type(graph, operands[0].dtype)
    return [Factor(_as_float(graph, operand, dtype)) for operand in operands]


def float_type(graph: Builder, own: DType) -> DType:
    """That of a product which stays in floats, in a model whose `own` type is this."""
    precision = graph.precision
    if narrow := precision.scaled_at_run_time(graph.layer):
        choices = (own, *_ANY_FLOAT) if own != FLOAT32 else _ANY_FLOAT
        dtype = next((dtype for dtype in choices if graph.chip.rate(format_of(dtype))), own)
        if graph.chip.rate(format_of(dtype)):
            graph.note(f"Attention, routers and recurrences are in {dtype} and not {narrow}.")
        return dtype
    wanted = precision.of(graph.layer)
    return wanted.element if wanted and not wanted.has_scales else own


def check_format(graph: Builder, x: DType, w: DType) -> None:
    needed, chip = product_format(x, w), graph.chip
    if needed is None:
        raise Refusal(f"The matrix unit does not multiply {x} by {w}.")
    if not chip.rate(needed):
        others = map(FORMATS.__getitem__, ("float16", "bfloat16", "int8", "int16"))
        offers = [own for own in others if chip.rate(own)]
        remedy = f"--set matrix.rate.{needed}=1"
        if offers and is_float(x):
            remedy = f"--precision {offers[0]}"
        raise Refusal(f"The matrix unit of {chip.name} has no {needed}; {remedy} brings it over.")


def _held_in(graph: Builder, wanted: Format, element: DType) -> DType:
    """The type in which the array gets the codes: their own, or floats if it lacks that."""
    chip = graph.chip
    wider = (own for own in _HOLDING.get(wanted, _ANY_FLOAT) if chip.rate(format_of(own)))
    dtype = element if chip.rate(wanted) else next(wider, element)
    if dtype != element:
        graph.note(f"{chip.name} has no {wanted}, so those values are multiplied as {dtype}.")
    return dtype


def _already_coded(
    graph: Builder, x: Node, w: Node, asked: Node, channel_axis: int
) -> tuple[Factor, Factor] | None:
    """None unless both arrive dequantized. `asked` is w as the options have changed it."""
    precision = graph.precision
    left, right = _codes_of(graph, x, None), _codes_of(graph, w, channel_axis)
    wanted = precision.of(graph.layer)
    if not (left and right) or (
        graph.layer in precision.layers and not (wanted and wanted.is_integer)
    ):
        return None
    own = product_format(left.node.dtype, right.node.dtype)
    if own is None:
        return None
    if wanted and wanted is not own:
        graph.note(f"Products that the model has quantized stay in {own}.")
    dtype = left.node.dtype if own.is_integer else _held_in(graph, own, left.node.dtype)
    left = replace(left, node=graph.cast(left.node, dtype))
    if asked.constant and (asked is not w or not own.is_integer):
        return left, in_format(graph, asked.constant, own, dtype, channel_axis)
    if not precision.per_channel and right.scale.size > 1 and w.constant:
        return left, _encoded(graph, w.constant, right.node.dtype, right.scale.max())
    return left, right if dtype not in FLOATS else replace(
        right, node=graph.cast(right.node, dtype)
    )


def _codes_of(graph: Builder, node: Node, channel_axis: int | None) -> Factor | None:
    """The model's own codes, if their scales can be applied after the sum."""
    if coded := graph.coded(node):
        if not _is_a_code(coded.dtype):
            return None
        return Factor(graph.codes(node, coded), np.array(coded.scale, FLOAT32), coded.zero)
    quantized = node.constant and node.constant.quantized
    if not quantized or not _is_a_code(quantized.codes.dtype):
        return _float8_weights(graph, node) if channel_axis is not None else None
    for parameter in (quantized.scale, quantized.zero):
        if parameter.size != (1 if channel_axis is None else parameter.shape[channel_axis]):
            return None
    zeros = np.unique(quantized.zero)
    zero = int(zeros[0]) if len(zeros) == 1 else graph.const(quantized.zero)
    return Factor(graph.const(quantized.codes), quantized.scale.astype(FLOAT32).ravel(), zero)


def are_coded(graph: Builder, *operands: Node) -> bool:
    """Whether the model has quantized these activations."""
    return all((coded := graph.coded(own)) and _is_a_code(coded.dtype) for own in operands)


def _is_a_code(dtype: DType) -> bool:
    own = format_of(dtype)
    return bool(own and own.has_scales and not own.block)


def _float8_weights(graph: Builder, w: Node) -> Factor | None:
    """`in_format` finds their scales."""
    narrow = w.constant and w.constant.narrow
    if not narrow or narrow.codes.dtype not in FLOAT8S or narrow.block_axis is not None:
        return None
    return Factor(graph.const(narrow.codes))


def _rounded_at_run_time(
    graph: Builder, x: Node, w: Node, channel_axis: int
) -> tuple[Factor, Factor] | None:
    """None for a product without weights, whose attention would no longer be one kernel."""
    wanted = graph.precision.scaled_at_run_time(graph.layer)
    has_floats = any(graph.chip.rate(format_of(dtype)) for dtype in FLOATS)
    if not (wanted and x.size and w.size) or (has_floats and not (x.constant or w.constant)):
        return None
    is_convolution = w.rank - channel_axis > 2
    if wanted is MXFP4 and not is_convolution:
        return _in_mxfp4(graph, x, w, channel_axis)
    if wanted is MXFP4:
        graph.note(f"Convolutions are in {_FLOAT8} and not {MXFP4}.")
        wanted = _FLOAT8
    dtype = _held_in(graph, wanted, wanted.element)

    def by_rows(operand: Node) -> Factor:
        summed = range(1 if is_convolution else operand.rank - 1, operand.rank)
        codes, scales = activations.by_rows(graph, operand, summed, wanted.element, dtype)
        return Factor(codes, by_row=scales)

    left = by_rows(x)
    return left, in_format(
        graph, w.constant, wanted, dtype, channel_axis
    ) if w.constant else by_rows(w)


def _in_mxfp4(graph: Builder, x: Node, w: Node, channel_axis: int) -> tuple[Factor, Factor]:
    weights = w.constant
    if weights and not (weights.narrow and weights.narrow.codes.dtype.itemsize == 1):
        weights = rounded(weights, MXFP4, channel_axis).widened(weights.dtype)
    dtype = _held_in(graph, MXFP4, E2M1)
    if dtype == E2M1 and weights and is_mxfp4(weights):
        codes, scales = activations.in_mxfp4(graph, x)
        return Factor(codes, by_block=scales), Factor(graph.const(weights))
    if dtype == E2M1:
        floats = (own for own in _HOLDING[MXFP4] if graph.chip.rate(format_of(own)))
        dtype = next(floats, BFLOAT16)
        graph.note(f"Where the weights are not in {MXFP4}, the products are in {dtype}.")
    left = activations.mxfp4_values(graph, x, dtype)
    right = (
        graph.const(in_floats(weights, dtype))
        if weights
        else activations.mxfp4_values(graph, w, dtype)
    )
    return Factor(left), Factor(right)


def _as_float(graph: Builder, node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    if (coded := graph.coded(node)) and coded.dtype == dtype:
        return graph.codes(node, coded)
    if node.constant is None:
        return graph.apply(Conversion(), [node], dtype)
    return graph.const(in_floats(node.constant, dtype))


def _encoded(graph: Builder, constant: Constant, dtype: DType, scale: Array) -> Factor:
    """Weights as symmetric codes with one scale."""
    low, high = value_range(dtype)
    zero = int(low + high + 1) // 2

    def encode(array: Array) -> Array:
        codes: Array = np.clip(np.rint(array.astype(FLOAT32) / scale) + zero, low, high)
        return codes.astype(dtype)

    codes = constant.derived(("encoded", dtype, float(scale)), dtype, constant.shape, encode)
    return Factor(graph.const(codes), np.asarray(scale), zero)
