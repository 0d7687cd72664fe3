"""Where an instruction finds its data. Offsets count bytes and strides count elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlu_sim.dtypes import DType, Shape
from mlu_sim.isa.index import Index, Ints

NRAM, WRAM, SRAM = LOCAL_MEMORIES = ("nram", "wram", "sram")
# Memories that every core reaches. gsram is the top of each cluster's SRAM, striped into one.
DRAM, GSRAM = SCRATCH_MEMORIES = ("dram", "gsram")


@dataclass(frozen=True)
class Tile:
    """A block in the memory of a core or its cluster."""

    memory: str
    offset: Index
    dtype: DType
    shape: tuple[Index, ...]
    strides: Shape


@dataclass(frozen=True)
class View:
    """A whole tensor in a memory that every core reaches: an input, output, constant or scratch."""

    memory: str
    offset: Index  # of the variables of repeats
    dtype: DType
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that it touches, and the one after the last."""
        assert isinstance(self.offset, int)
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        below = sum([reach for reach in reaches if reach < 0])
        above, size = sum(reaches) - below, self.dtype.itemsize
        return self.offset + below * size, self.offset + (above + 1) * size


@dataclass(frozen=True)
class Box:
    """The part of a view that starts at `origin`. Its shape is that of the copy's tile."""

    view: View
    origin: tuple[Index, ...]


Place: TypeAlias = Tile | Box


def axes_within(wanted: Tile, tile: Tile) -> list[int | None] | None:
    """If the two differ only in the order of their axes and in axes of size 1: how they line up."""
    if (wanted.memory, wanted.offset, wanted.dtype) != (tile.memory, tile.offset, tile.dtype):
        return None
    others = list(zip(tile.shape, tile.strides, strict=True))
    axes: list[int | None] = []
    for own in zip(wanted.shape, wanted.strides, strict=True):
        if own[0] != 1 and others.count(own) != 1:
            return None
        axes.append(None if own[0] == 1 else others.index(own))
    long = [axis for axis, extent in enumerate(tile.shape) if extent != 1]
    return axes if sorted(axis for axis in axes if axis is not None) == long else None


def dense_strides(shape: Sequence[Ints], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, for axes stored in `order`, outermost first."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def window_span(outputs: Ints, taps: Ints, stride: int, dilation: int) -> Ints:
    """How many input positions a sliding window covers."""
    return (outputs - 1) * stride + (taps - 1) * dilation + 1
