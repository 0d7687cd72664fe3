"""Makes one box of the tiles that a kernel stores, and cuts it as the host likes it.

A chip's tiles are narrow strips of their tensors, and the host reads memory fastest in order. The
addresses are still the instructions': if one does not fit the pattern, the tiles stay as they are.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.tables.calls import NEXT_MEMORY, Strided, is_one, values_at
from mlu_sim.execution.tables.forwarding import Standin
from mlu_sim.isa.index import Ints, ceil_div, greatest, least, round_up
from mlu_sim.isa.operands import Box
from mlu_sim.trace import Scope

_TERMS_IN_A_SLICE = 1 << 16
_MOST_SLICES = 4096
_TERMS_AT_A_PIXEL = 2400  # a few windows and their filters then stay in the first cache
_GRANULE = 64  # of a slice, along an axis on which the largest operand is dense or shared


def coalesced(
    operands: Sequence[Strided], stored: Standin, scope: Scope, instances: Array
) -> list[Strided] | None:
    """The first operand is the result, which is `stored`. All gain its tensor's axes, in front.

    The operands have an entry for each of the `instances`.
    """
    assert isinstance(stored.place, Box)
    origins, extents = (
        np.stack([np.broadcast_to(values_at(own, instances), instances.shape) for own in values], 1)
        for values in map(scope.values, ((0, *stored.place.origin), (1, *stored.tile.shape)))
    )
    origins = origins - origins.min(0)
    sizes = (origins + extents).max(0).tolist()
    # The verifier has shown that no two overlap.
    if extents.prod(1).sum() != math.prod(sizes):
        return None
    own_axes = {axis + 1: own for own, axis in enumerate(stored.axes) if axis is not None}
    within = {axis: own for axis, own in own_axes.items() if not is_one(operands[0].shape[own])}
    wholes = [_whole(operand, origins, sizes, within) for operand in operands]
    return None if None in wholes else list(filter(None, wholes))


def _whole(
    operand: Strided, origins: Array, sizes: Sequence[int], within: dict[int, int]
) -> Strided | None:
    """`within` gives, for each axis of the tensor along which the tiles are long, the operand's."""
    offsets = np.broadcast_to(operand.offset, len(origins))
    fitted = np.linalg.lstsq(origins - origins[0], offsets - offsets[0])[0]
    steps = [
        operand.step(within[axis]) if axis in within else round(step)
        for axis, step in enumerate(fitted.tolist())
    ]
    starts = offsets - origins @ np.array(steps)
    left = [1 if axis in within.values() else own for axis, own in enumerate(operand.shape)]
    leaves_its_memory = max(map(abs, steps)) >= NEXT_MEMORY // 2
    if leaves_its_memory or any(least(own) != greatest(own) for own in (starts, *left)):
        return None
    shape = [size if step else 1 for size, step in zip(sizes, steps, strict=True)]
    return replace(
        operand,
        offset=int(starts[0]),
        shape=(*shape, *map(greatest, left)),
        strides=(*steps, *operand.strides),
    )


def in_slices(operands: Sequence[Strided], is_depthwise: bool) -> list[Strided]:
    """With an instance for each slice. They follow the largest operand through its memory."""
    out, largest = operands[0], max(operands, key=_span)
    shapes = (operand.shape for operand in operands)
    terms = math.prod(map(max, zip(*shapes, strict=True)))
    wanted = min(terms // _TERMS_IN_A_SLICE, _MOST_SLICES)
    kept = [axis for axis, size in enumerate(out.shape) if size > 1]
    starts: dict[int, Array] = {}
    lengths: dict[int, int] = {}
    for axis in sorted(kept, key=lambda axis: -abs(largest.step(axis))):
        if wanted > 1:
            is_fine = abs(largest.step(axis)) <= largest.dtype.itemsize
            length = ceil_div(out.shape[axis], wanted)
            lengths[axis] = round_up(length, _GRANULE if is_fine else 1)
            starts[axis] = np.arange(0, out.shape[axis], lengths[axis])
            wanted //= len(starts[axis])
    for axis in kept if is_depthwise else ():
        if axis not in starts and largest.step(axis) == largest.dtype.itemsize:
            channels = out.shape[axis]
            count = min(terms // math.prod(out.shape) * channels // _TERMS_AT_A_PIXEL + 1, channels)
            lengths[axis] = round_up(ceil_div(channels, count), LANES)
            starts[axis] = np.arange(0, channels, lengths[axis])
    grid = np.meshgrid(*starts.values(), indexing="ij")
    sliced = list(operands)
    for axis, firsts in zip(starts, map(np.ravel, grid), strict=True):
        extents = np.minimum(lengths[axis], out.shape[axis] - firsts)
        sliced = [
            own if is_one(own.shape[axis]) else own.part(axis, firsts, extents) for own in sliced
        ]
    return sliced


def _span(operand: Strided) -> Ints:
    axes = zip(operand.shape, operand.strides, strict=True)
    return max((extent * abs(stride) for extent, stride in axes if extent > 1), default=0)
