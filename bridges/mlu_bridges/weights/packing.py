"""How narrow weights lie in DRAM, and the formula that widens them. The sum is the last axis."""

from typing import NamedTuple

import numpy as np

from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.weights.pieces import by_rows
from mlu_sim.dtypes import (
    E2M1,
    FLOAT32,
    INT2,
    INT4,
    INT8,
    STORED,
    UINT2,
    UINT4,
    UINT8,
    Array,
    DType,
    bits_of,
    is_float,
)
from mlu_sim.formats import float4_value
from mlu_sim.formula import Formula, Term
from mlu_sim.isa.index import ceil_div

SUB_BYTE = (INT4, UINT4, INT2, UINT2, E2M1)


class Packed(NamedTuple):
    """widen(*parts) is the filter. Without `widen`, the array takes the one part as it lies.

    With a `block`, the sum is several axes: one for the blocks, and the rest within one.
    """

    parts: list[Constant]
    widen: Formula | None
    block: int | None = None  # in terms of the sum, which is padded to whole ones
    depth_axes: int = 1
    scales: Constant | None = None  # that the array applies
    places: Constant | None = None  # of 2:4 weights, for an array that skips the others


def packed(narrow: Narrow) -> Packed | None:
    """None if it has to be widened on the host."""
    narrow = blocked_along_the_sum(narrow)
    has_too_many = any(own.size == narrow.codes.size > 1 for own in narrow.parameters.values())
    if has_too_many or narrow.codes.dtype not in (*STORED.values(), *SUB_BYTE):
        return None
    if narrow.block_axis is None and narrow.codes.dtype not in SUB_BYTE:
        parameters = map(_storable, narrow.parameters.values())
        return Packed([narrow.codes, *parameters], _widening(narrow))
    together = max(8 // bits_of(narrow.codes.dtype), 2)
    block = together if narrow.block_axis is None else narrow.block
    return None if block % together else in_blocks(narrow, block)


def blocked_along_the_sum(narrow: Narrow) -> Narrow:
    """With blocks along any other axis written out."""
    axis, shape = narrow.block_axis, narrow.codes.shape
    if axis is None or axis == len(shape) - 1:
        return narrow

    def spread(parameter: Constant) -> Constant:
        if parameter.shape[axis] == 1:
            return parameter
        sizes = (*parameter.shape[:axis], shape[axis], *parameter.shape[axis + 1 :])
        step = "by code", axis, shape[axis], narrow.block
        return parameter.derived(step, parameter.dtype, sizes, narrow.by_code)

    return narrow.rearranged(narrow.codes, spread, block_axis=None, block=1)


def in_blocks(narrow: Narrow, block: int) -> Packed:
    """The codes are [..., block, byte, 1], or [..., block, pair, 2] if each has its own bytes."""
    dtype = narrow.codes.dtype
    parts = [_in_blocks(narrow.codes, block)]
    if dtype in SUB_BYTE:
        if narrow.in_bytes:
            parts = [narrow.in_bytes.reshaped(parts[0].shape)]
        shifts = np.arange(0, 8, bits_of(dtype)).reshape(*[1] * (len(narrow.codes.shape) + 1), -1)
        masks = ((1 << bits_of(dtype)) - 1 << shifts).astype(UINT8)
        parts += [Constant.of(masks), Constant.of((0.5**shifts).astype(FLOAT32))]
    parts += [_beside_blocks(_storable(own), narrow, block) for own in narrow.parameters.values()]
    return Packed(parts, _widening(narrow), block, depth_axes=3)


def _beside_blocks(parameter: Constant, narrow: Narrow, block: int) -> Constant:
    *outer, length = parameter.shape
    if narrow.block_axis is not None or length == 1:
        return parameter.reshaped((*parameter.shape, 1, 1))
    shape = (*outer, ceil_div(length, block), 1, block)  # one for each term, and a block is a byte
    return parameter.derived(
        ("by term", block),
        parameter.dtype,
        shape,
        lambda own: whole_blocks(own, block).reshape(shape),
    )


def whole_blocks(array: Array, block: int) -> Array:
    missing = -array.shape[-1] % block
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, missing)]) if missing else array


def as_it_lies(widened: Packed, narrow: Narrow) -> Packed:
    """For an array that takes the codes, and any scales of their blocks."""
    scales = widened.parts[-1] if narrow.scale else None
    return widened._replace(parts=widened.parts[:1], widen=None, scales=scales)


def _storable(parameter: Constant) -> Constant:
    if parameter.dtype in STORED.values():
        return parameter
    dtype = FLOAT32 if is_float(parameter.dtype) or parameter.dtype not in SUB_BYTE else INT8
    return parameter.derived(dtype, dtype, parameter.shape, lambda array: array.astype(dtype))


def _offset(dtype: DType) -> int:
    """What makes packed integers unsigned."""
    return 1 << bits_of(dtype) - 1 if dtype in (INT4, INT2) else 0


def _in_blocks(codes: Constant, block: int) -> Constant:
    *outer, length = codes.shape
    dtype, bits = codes.dtype, bits_of(codes.dtype)
    together = 8 // bits if dtype in SUB_BYTE else 2
    shape = (*outer, ceil_div(length, block), block // together)

    @by_rows
    def pack(array: Array) -> Array:
        if dtype in SUB_BYTE:
            array = array.view(UINT8) if dtype == E2M1 else array.astype(INT8) + _offset(dtype)
        fields = whole_blocks(array, block).reshape(*array.shape[:-1], *shape[-2:], together)
        return bytes_of(fields, bits) if dtype in SUB_BYTE else fields

    stored, width = (UINT8, 1) if dtype in SUB_BYTE else (dtype, together)
    return codes.derived(("in blocks", block), stored, (*shape, width), pack)


def bytes_of(fields: Array, bits: int) -> Array:
    """Those along the last axis in one byte, the first in its lowest bits."""
    packed = np.zeros((*fields.shape[:-1], 1), UINT8)
    for number in range(fields.shape[-1]):
        packed |= fields[..., number : number + 1].astype(UINT8) << number * bits
    return packed


def _widening(narrow: Narrow) -> Formula:
    dtype = narrow.codes.dtype

    def widen(value: Term, *others: Term) -> Term:
        rest = iter(others)
        known_zero = _offset(dtype) + (0 if isinstance(narrow.zero, Constant) else narrow.zero)
        if dtype in SUB_BYTE:
            value = (value & next(rest)) * next(rest)
        if dtype == E2M1:
            value = float4_value(value)
        value = value - float(known_zero) if known_zero else value.cast(FLOAT32)
        value = value - next(rest) if isinstance(narrow.zero, Constant) else value
        value = value * next(rest) if narrow.scale else value
        return (value / next(rest)).saturate(narrow.recoded) if narrow.recoded else value

    return Formula.of(widen, 1 + 2 * (dtype in SUB_BYTE) + len(narrow.parameters))
