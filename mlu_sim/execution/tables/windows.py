"""A tile that is read in another shape than it was written in, as a pool reads its windows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_sim.execution.tables.calls import Strided, is_one
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import Tile
from mlu_sim.trace import Scope


class Windows(NamedTuple):
    """For each axis that is read: along which written one it goes, how far, and in which steps."""

    axes: Sequence[int | None]
    extents: Sequence[Ints]
    steps: Sequence[int]

    def of(self, written: Strided) -> Strided:
        lined = written.arranged(self.axes)
        strides = tuple(map(int.__mul__, lined.strides, self.steps))
        return replace(lined, shape=tuple(self.extents), strides=strides)


def windows_within(read: Tile, written: Tile, scope: Scope) -> Windows | None:
    """If each axis that is read runs along one that is written, and none passes its end."""
    if (read.memory, read.offset, read.dtype) != (written.memory, written.offset, written.dtype):
        return None
    left = [extent - 1 for extent in scope.values(written.shape)]
    long = [axis for axis, room in enumerate(left) if np.any(room) and written.strides[axis]]
    long.sort(key=written.strides.__getitem__, reverse=True)
    extents = scope.values(read.shape)
    axes: list[int | None] = []
    steps = []
    for extent, stride in zip(extents, read.strides, strict=True):
        axis = next((own for own in long if stride % written.strides[own] == 0), None)
        if is_one(extent):
            axes.append(None)
            steps.append(0)
        elif axis is None:
            return None
        else:
            axes.append(axis)
            steps.append(stride // written.strides[axis])
            left[axis] = left[axis] - (extent - 1) * steps[-1]
    return None if any(np.any(room < 0) for room in left) else Windows(axes, extents, steps)
