"""Calls of native routines, with arguments for every instance of an instruction at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array, DType
from mlu_sim.isa.index import Ints, greatest

# Host memories by number. The program's own come after these.
LOCAL, WORKSPACE, STAGE, FLAGS = range(4)


# In an offset, this leads on to the memory with the next number. No tensor is half as large.
NEXT_MEMORY = 1 << 40


class Pointer(NamedTuple):
    memory: Ints
    offset: Ints


@dataclass(frozen=True, eq=False)
class Strided:
    """An operand in the host's memory. Its strides count bytes."""

    memory: int
    offset: Ints
    dtype: DType
    shape: tuple[Ints, ...]
    strides: tuple[int, ...]

    @property
    def pointer(self) -> Pointer:
        if greatest(self.offset) < NEXT_MEMORY // 2:
            return Pointer(self.memory, self.offset)
        further = (self.offset + NEXT_MEMORY // 2) // NEXT_MEMORY
        return Pointer(self.memory + further, self.offset - further * NEXT_MEMORY)

    def at(self, instances: Array) -> Strided:
        """At some of its instances only."""
        shape = tuple(values_at(extent, instances) for extent in self.shape)
        return Strided(
            self.memory, values_at(self.offset, instances), self.dtype, shape, self.strides
        )

    def step(self, axis: int) -> int:
        """The stride, or 0 along an axis that broadcasts."""
        return 0 if is_one(self.shape[axis]) else self.strides[axis]

    def part(self, axis: int, start: Ints, extent: Ints, every: int = 1) -> Strided:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = extent
        strides[axis] = strides[axis] * every
        offset = self.offset + start * self.strides[axis]
        return Strided(self.memory, offset, self.dtype, tuple(shape), tuple(strides))

    def arranged(self, axes: Sequence[int | None]) -> Strided:
        """With its axes in another order. None stands for a new axis."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return Strided(self.memory, self.offset, self.dtype, shape, strides)


class HostLoop(NamedTuple):
    extent: Ints
    strides: tuple[int, ...]  # one for each operand


class NativeCall(NamedTuple):
    row: list[Ints]  # the routine's address and its arguments
    wanted: Array | bool = True  # which instances make the call
    # It only prepares an operand in the workspace, where the next core may find it ready.
    prepares: bool = False
    # Where a pointer starts. The one after it gets that of the next such call, to fetch early.
    streamed: int | None = None


def is_one(extent: Ints) -> bool:
    return isinstance(extent, int) and extent == 1


def values_at(values: Ints, instances: Array) -> Ints:
    return values if isinstance(values, int) else values[instances]


def side_by_side(columns: Sequence[Ints]) -> Array:
    """One row for each instance, or just one if all agree."""
    counts = (len(column) for column in columns if np.ndim(column))
    rows = np.empty((next(counts, 1), len(columns)), np.int64)
    for position, column in enumerate(columns):
        rows[:, position] = column
    return rows


def axes_of(operands: Sequence[Strided], positions: Sequence[int]) -> list[HostLoop]:
    """The loops over some axes of operands that broadcast together, as few as possible."""
    axes = []
    for position in positions:
        extents = [o.shape[position] for o in operands if not is_one(o.shape[position])]
        if extents:
            axes.append(HostLoop(extents[0], tuple(operand.step(position) for operand in operands)))
    merged: list[HostLoop] = []
    for inner in sorted(axes, key=lambda axis: [-abs(stride) for stride in axis.strides]):
        if merged and isinstance(inner.extent, int):
            outer = merged[-1]
            if outer.strides == tuple(stride * inner.extent for stride in inner.strides):
                merged[-1] = HostLoop(outer.extent * inner.extent, inner.strides)
                continue
        merged.append(inner)
    return merged


def tabulate(call: NativeCall, instances: int) -> tuple[Array, Array]:
    """The call's rows, and the instance to which each belongs."""
    if not np.any(call.wanted):  # a box wholly in the padding can have any address
        return np.empty((0, len(call.row)), np.int64), np.empty(0, np.int64)
    rows = np.empty((instances, len(call.row)), np.int64)
    rows[:] = [value if isinstance(value, int) else 0 for value in call.row]
    for column, value in enumerate(call.row):
        if not isinstance(value, int):
            rows[:, column] = value
    chosen = np.flatnonzero(np.broadcast_to(call.wanted, instances))
    return (rows if len(chosen) == instances else rows[chosen]), chosen
