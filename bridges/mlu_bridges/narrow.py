"""Weights that stay narrow in DRAM: how they are packed, and the formula that widens them."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from mlu_bridges.graph.constants import Constant, Narrow
from mlu_sim.dtypes import FLOAT16, FLOAT32, INT8, STORED, UINT8, Array, DType
from mlu_sim.errors import Error
from mlu_sim.formula import Formula, Term, apply
from mlu_sim.isa.index import ceil_div

INT4, UINT4 = NIBBLES = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
E4M3, E5M2 = FLOAT8S = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
INT4_BLOCK = 32
# For the low and the high half of a byte: its bits, and what brings it down to the units.
_HALVES = np.array([0x0F, 0xF0], UINT8), np.array([1, 1 / 16], FLOAT32)


class Packed(NamedTuple):
    """widen(*parts) is the weight. Its last axis is now `depth_axes` axes, perhaps with padding."""

    parts: list[Constant]
    widen: Formula
    depth_axes: int = 1


def packed(narrow: Narrow) -> Packed | None:
    """None if it has to be widened on the host. Blocks become axes of their own."""
    codes = narrow.codes
    parameters = [own for own in (narrow.zero, narrow.scale) if isinstance(own, Constant)]
    if codes.dtype not in (*STORED.values(), *NIBBLES, *FLOAT8S):
        return None
    parameters = [own if own.dtype in STORED.values() else _storable(own) for own in parameters]
    if codes.dtype in FLOAT8S:
        codes = codes.derived("bits", UINT8, codes.shape, lambda array: array.view(UINT8))
    in_nibbles = codes.dtype in NIBBLES
    if narrow.block_axis is None and not in_nibbles:
        return Packed([codes, *parameters], _widening(narrow))
    block = INT4_BLOCK if narrow.block_axis is None else narrow.block
    blocks = ceil_div(codes.shape[-1], block)
    along_rows = all(own.shape[-1] in (1, blocks) for own in parameters)
    if len(codes.shape) != 2 or narrow.block_axis == 0 or block % 2 or not along_rows:
        return None
    if narrow.block_axis is None and any(own.shape[-1] > 1 for own in parameters):
        return None
    parameters = [own.reshaped((*own.shape, 1, 1)) for own in parameters]
    halves = [Constant.of(own.reshape(1, 1, 1, 2)) for own in _HALVES if in_nibbles]
    if narrow.pairs:
        codes = narrow.pairs.reshaped((codes.shape[0], blocks, block // 2, 1))
    else:
        codes = _in_blocks(codes, block)
    return Packed([codes, *halves, *parameters], _widening(narrow), depth_axes=3)


def _storable(parameter: Constant) -> Constant:
    dtype = INT8 if parameter.dtype in NIBBLES else FLOAT32
    return parameter.derived(dtype, dtype, parameter.shape, lambda array: array.astype(dtype))


def _in_blocks(codes: Constant, block: int) -> Constant:
    """[rows, blocks, block / 2, 2]. Nibbles are made unsigned, and each pair shares a byte."""
    rows, length = codes.shape
    blocks = ceil_div(length, block)
    in_nibbles = codes.dtype in NIBBLES

    def pack(array: Array) -> Array:
        if in_nibbles:
            array = (array.astype(INT8) + 8 * (codes.dtype == INT4)).astype(UINT8)
        pairs = np.pad(array, [(0, 0), (0, blocks * block - length)]).reshape(rows, blocks, -1, 2)
        return pairs[..., :1] | pairs[..., 1:] << 4 if in_nibbles else pairs

    shape = (rows, blocks, block // 2, 1 if in_nibbles else 2)
    return codes.derived(("in blocks", block), UINT8 if in_nibbles else codes.dtype, shape, pack)


def _widening(narrow: Narrow) -> Formula:
    dtype = narrow.codes.dtype
    arity = 1 + 2 * (dtype in NIBBLES) + isinstance(narrow.zero, Constant) + bool(narrow.scale)

    def widen(value: Term, *others: Term) -> Term:
        rest = iter(others)
        known_zero = 0 if isinstance(narrow.zero, Constant) else narrow.zero
        if dtype in NIBBLES:
            value = (value & next(rest)) * next(rest)
            known_zero += 8 * (dtype == INT4)
        if dtype in FLOAT8S:
            value = _float8(value, dtype)
        value = value - float(known_zero) if known_zero else value.cast(FLOAT32)
        value = value - next(rest) if isinstance(narrow.zero, Constant) else value
        return value * next(rest) if narrow.scale else value

    return Formula.of(widen, arity)


def _remainder(value: Term, divisor: int) -> Term:
    return value - apply("floor", value * (1 / divisor)) * float(divisor)


def _float8(bits: Term, dtype: DType) -> Term:
    info = ml_dtypes.finfo(dtype)
    steps = 1 << info.nmant  # from one power of two to the next
    size = _remainder(bits, 128)
    exponent = (apply("floor", size * (1 / steps)) - 1.0).max(0.0)
    value = (size - exponent * float(steps)) * float(info.smallest_subnormal)
    half = apply("floor", exponent * 0.5)
    for power in (half, exponent - half):  # each is small enough to be exact once it is rounded
        value = value * apply("round", apply("exp", power * math.log(2)))
    largest = int(np.array(info.max, dtype).view(UINT8))
    beyond = (
        apply("select", size.equals(largest + 1), math.inf, math.nan) if dtype == E5M2 else math.nan
    )
    value = apply("select", size > largest, beyond, value)
    return apply("select", bits >= 128, -value, value)


def narrowed(w: Constant, to: Literal["int8", "int4"], channel_axis: int) -> Constant:
    """Rounded symmetrically: int8 by output channel, and int4 in blocks along a matrix's rows."""
    if w.turns:
        return w.each((to, channel_axis), lambda member: narrowed(member, to, channel_axis))
    rank = len(w.shape)
    stored = w.narrow.codes.dtype if w.narrow else w.dtype
    in_blocks = to == "int4" and (rank, channel_axis) == (2, 0)
    if stored in NIBBLES or (stored.itemsize == 1 and not in_blocks):
        return w
    if in_blocks:
        shape = (w.shape[0], ceil_div(w.shape[1], INT4_BLOCK))
        scale = w.derived("int4 scales", FLOAT16, shape, _block_scales)
        codes = w.derived(INT4, INT4, w.shape, _encoder(scale, INT4, INT4_BLOCK))
        return Narrow(codes, scale, block_axis=1, block=INT4_BLOCK).widened(w.dtype)
    others = tuple(axis for axis in range(rank) if axis != channel_axis)

    def channel_scales(array: Array) -> Array:
        return np.asarray(np.abs(array.astype(FLOAT32)).max(others, keepdims=True) / 127)

    sizes = tuple(1 if axis in others else size for axis, size in enumerate(w.shape))
    scale = w.derived(("int8 scales", channel_axis), FLOAT32, sizes, channel_scales)
    codes = w.derived((INT8, channel_axis), INT8, w.shape, _encoder(scale, INT8, block=None))
    return Narrow(codes, scale).widened(w.dtype)


def _block_scales(array: Array) -> Array:
    """Signed, so that the weight of the largest magnitude gets the code -8 and no code is idle."""
    starts = np.arange(0, array.shape[1], INT4_BLOCK)
    low, high = (f.reduceat(array.astype(FLOAT32), starts, 1) for f in (np.minimum, np.maximum))
    with np.errstate(over="ignore"):
        return np.asarray(np.where(high > -low, high, low) / -8, FLOAT16)


def _encoder(scale: Constant, dtype: DType, block: int | None) -> Callable[[Array], Array]:
    def encode(array: Array) -> Array:
        steps = scale.array().astype(FLOAT32)
        if not np.isfinite(steps).all():
            raise Error(f"Some weights are too large for {dtype} and its scales, or not finite.")
        steps = steps.repeat(block, 1)[:, : array.shape[1]] if block else steps
        limits = ml_dtypes.iinfo(dtype)
        codes = np.rint(array.astype(FLOAT32) / np.where(steps, steps, 1))
        codes = codes.clip(limits.min, limits.max)
        return np.asarray(codes.astype(INT8).astype(dtype))

    return encode
