"""Keeps weights narrow while the model reshapes them or picks from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.graph.reshaping import runs_of_axes
from mlu_sim.dtypes import Array, Shape
from mlu_sim.isa.index import ceil_div


def reshaped(w: Constant, shape: Shape) -> Constant:
    narrow = None if w.quantized or not w.size else w.narrow
    moved = narrow and _reshaped(narrow, shape)
    return moved.widened(w.dtype) if moved else w.reshaped(shape)


def _reshaped(narrow: Narrow, shape: Shape) -> Narrow | None:
    """None unless the parameters can follow, with blocks along one axis at most."""
    old = narrow.codes.shape
    joint = np.broadcast_shapes((1,) * len(old), *(p.shape for p in narrow.parameters.values()))
    sizes, blocks = [1] * len(shape), dict[int, int]()
    for before, after in runs_of_axes(old, shape):
        stretch = _stretch(narrow, joint, before)
        if stretch is None:
            return None
        for axis in reversed(after):
            block = min(stretch, shape[axis])
            is_ragged = stretch % block or shape[axis] % block
            if is_ragged and len(before) + len(after) > 2:
                return None
            sizes[axis], stretch = ceil_div(shape[axis], block), stretch // block
            blocks |= {axis: block} if 1 < block < shape[axis] else {}
    if len(blocks) > 1:
        return None

    def move(parameter: Constant) -> Constant:
        if parameter.size == 1:
            return parameter.reshaped((1,) * len(shape))
        whole = parameter.viewed(("spread", joint), joint, lambda own: np.broadcast_to(own, joint))
        return whole.reshaped(tuple(sizes))

    block_axis, block = next(iter(blocks.items()), (None, 1))
    return narrow.rearranged(narrow.codes.reshaped(shape), move, block_axis=block_axis, block=block)


def _stretch(narrow: Narrow, joint: Shape, axes: Sequence[int]) -> int | None:
    """How many neighbours share their parameters, when these axes are read as one."""
    shape = narrow.codes.shape
    varying = [axis for axis in axes if joint[axis] > 1]
    if not varying:
        return math.prod(shape[axis] for axis in axes)
    *outer, last = axes[: axes.index(varying[-1]) + 1]
    block = narrow.block if last == narrow.block_axis else 1
    is_ragged = shape[last] % block and len(axes) > 1
    if is_ragged or any(joint[axis] != shape[axis] for axis in outer):
        return None
    return block * math.prod(shape[axis] for axis in axes if axis > last)


def sliced(w: Constant, picks: Sequence[range]) -> Constant | None:
    """None unless it is narrow and can stay so."""
    if w.quantized or not w.narrow:
        return None
    result: Constant | None = w
    for axis, pick in enumerate(picks):
        if result and pick != range(w.shape[axis]):
            result = taken(result, np.array(pick), axis)
    return result


def taken(w: Constant, indices: Array, axis: int) -> Constant | None:
    """Along an axis, by a vector of indices. None unless it is narrow and can stay so."""
    narrow = None if w.quantized or not indices.size else w.narrow
    if narrow is None:
        return None
    block = narrow.block if axis == narrow.block_axis else 1
    picks = _Picks.of(indices % w.shape[axis] if indices.min() < 0 else indices)
    blocks = picks
    if block > 1:
        starts = picks.indices[::block]
        whole_blocks = np.add.outer(starts - starts % block, np.arange(block)).ravel()
        if (picks.indices != whole_blocks[: len(indices)]).any():
            return None
        blocks = _Picks.of(starts // block)

    def move(parameter: Constant) -> Constant:
        return parameter if parameter.shape[axis] == 1 else blocks.taken_from(parameter, axis)

    return narrow.rearranged(picks.taken_from(narrow.codes, axis), move).widened(w.dtype)


def take(constant: Constant, indices: Array, axis: int) -> Constant:
    return _Picks.of(indices).taken_from(constant, axis)


class _Picks(NamedTuple):
    indices: Array
    identity: Constant  # which takes a digest of them

    @staticmethod
    def of(indices: Array) -> "_Picks":
        return _Picks(indices, Constant.of(indices))

    def taken_from(self, constant: Constant, axis: int) -> Constant:
        shape = (*constant.shape[:axis], len(self.indices), *constant.shape[axis + 1 :])
        step = "take", self.identity, axis
        return constant.rearranged(step, shape, lambda array: array.take(self.indices, axis))
