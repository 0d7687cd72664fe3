"""Cuts a box of results into slices, which suit the host's caches and which its threads share."""

import math
from collections.abc import Sequence

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.tables.calls import Strided, is_one
from mlu_sim.execution.tables.loops import windows_abreast
from mlu_sim.isa.index import Ints, ceil_div, round_up

_TERMS_IN_A_SLICE = 1 << 16
_TERMS_IN_A_DEPTHWISE_SLICE = 1 << 18  # neighbouring slices read some of the same rows
_MOST_SLICES = 4096
_TERMS_AT_A_PIXEL = 2400  # a few windows and their filters then stay in the first cache
_GRANULE = 64  # of a slice, along an axis on which the largest operand is dense or shared


def in_slices(operands: Sequence[Strided]) -> list[Strided]:
    """With an instance for each slice. The first operand is the result."""
    return _cut(operands, _starts(operands, _TERMS_IN_A_SLICE, rows=1))


def in_depthwise_slices(operands: Sequence[Strided]) -> list[Strided]:
    """The same, with whole blocks of windows, and with few enough channels."""
    out, largest = operands[0], max(operands, key=_span)
    starts = _starts(operands, _TERMS_IN_A_DEPTHWISE_SLICE, rows=windows_abreast()[0])
    taps = _terms(operands) // math.prod(out.shape)
    for axis, channels in enumerate(out.shape):
        if channels > 1 and largest.step(axis) == largest.dtype.itemsize:
            length = ceil_div(channels, taps * channels // _TERMS_AT_A_PIXEL + 1)
            starts.setdefault(axis, np.arange(0, channels, round_up(length, LANES)))
    return _cut(operands, starts)


def _starts(operands: Sequence[Strided], terms: int, rows: int) -> dict[int, Array]:
    """By axis, of slices with about so many terms and at least so many rows.

    They follow the largest operand through its memory.
    """
    out, largest = operands[0], max(operands, key=_span)
    wanted = min(_terms(operands) // terms, _MOST_SLICES)
    kept = [axis for axis, size in enumerate(out.shape) if size > 1]
    starts = {}
    for axis in sorted(kept, key=lambda axis: -abs(largest.step(axis))):
        if wanted > 1:
            is_fine = abs(largest.step(axis)) <= largest.dtype.itemsize
            length = round_up(ceil_div(out.shape[axis], wanted), _GRANULE if is_fine else rows)
            starts[axis] = np.arange(0, out.shape[axis] - (rows - 1), length)
            wanted //= len(starts[axis])
    return starts


def _cut(operands: Sequence[Strided], starts: dict[int, Array]) -> list[Strided]:
    sliced = list(operands)
    grid = np.meshgrid(*(np.arange(len(own)) for own in starts.values()), indexing="ij")
    for (axis, firsts), numbers in zip(starts.items(), map(np.ravel, grid), strict=True):
        part = axis, firsts[numbers], np.diff(firsts, append=operands[0].shape[axis])[numbers]
        sliced = [own if is_one(own.shape[axis]) else own.part(*part) for own in sliced]
    return sliced


def _terms(operands: Sequence[Strided]) -> Ints:
    return math.prod(map(max, zip(*(operand.shape for operand in operands), strict=True)))


def _span(operand: Strided) -> Ints:
    axes = zip(operand.shape, operand.strides, strict=True)
    return max((extent * abs(stride) for extent, stride in axes if extent > 1), default=0)
