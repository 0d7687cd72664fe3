"""What tiling needs to know about a kernel: its axes, its operands and its cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mlu_bridges.graph import Conv, Pool
from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import DType, Shape
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import NRAM, Box, Tile, View, window_span
from mlu_sim.timing import costs

# Tiles of the m axes and of the n axes are dealt to the cores. Those of the k axes are summed
# on one core. The other axes are never split.
Role: TypeAlias = Literal["m", "n", "k", "whole"]
SPLIT_ROLES: tuple[Role, ...] = ("m", "n", "k")


class Axis(NamedTuple):
    size: int
    role: Role
    granule: int = 1  # tiles are multiples of it, unless memory is too tight


class Dim(NamedTuple):
    """How an axis of an operand follows the kernel's: start + axis*stride + tap*dilation."""

    axis: int | None = None  # None if it broadcasts
    stride: int = 1
    tap: int | None = None
    dilation: int = 1
    start: int = 0

    def extent(self, tile: Sequence[Ints]) -> Ints:
        if self.axis is None:
            return 1
        if self.tap is None:
            return tile[self.axis]
        return window_span(tile[self.axis], tile[self.tap], self.stride, self.dilation)

    def origin(self, starts: Sequence[Ints]) -> Ints:
        if self.axis is None:
            return 0
        tap = 0 if self.tap is None else starts[self.tap] * self.dilation
        first = starts[self.axis] * self.stride + tap
        return first - -self.start if self.start < 0 else first + self.start


@dataclass(frozen=True)
class Stream:
    """An operand that passes through a core's memory, tile by tile."""

    view: View
    dims: tuple[Dim, ...]
    memory: str = NRAM
    fill: float = 0
    order: tuple[int, ...] | None = None  # of the tile's axes in memory
    shareable: bool = False  # whether the cores of a cluster may get it through their SRAM

    @property
    def axes(self) -> set[int]:
        return {axis for dim in self.dims for axis in (dim.axis, dim.tap) if axis is not None}

    def extents(self, tile: Sequence[Ints]) -> list[Ints]:
        return [dim.extent(tile) for dim in self.dims]

    def bytes(self, tile: Sequence[Ints]) -> Ints:
        return math.prod(self.extents(tile)) * self.view.dtype.itemsize


def stream(view: View, axes: Sequence[int | None]) -> Stream:
    """An operand whose axes are the kernel's `axes`. It broadcasts where it has size 1."""
    dims = (Dim(None if size == 1 else axis) for axis, size in zip(axes, view.shape, strict=True))
    return Stream(view, tuple(dims))


def window_dims(op: Conv | Pool, tap_axes: Sequence[int]) -> list[Dim]:
    """The pixel axes of a windowed operand. They follow the kernel's axes from 1 on."""
    windows = zip(op.strides, tap_axes, op.dilations, op.pads, strict=True)
    return [Dim(axis, s, t, d, -pad) for axis, (s, t, d, pad) in enumerate(windows, 1)]


def temporary(dtype: DType, like: Stream) -> Stream:
    return replace(like, view=replace(like.view, dtype=dtype))


@dataclass(frozen=True)
class MatrixCost:
    number_format: str
    axes: tuple[Shape, ...]  # the kernel's axes behind each size of a Gemm
    spilled_passes: int

    def cycles(self, chip: Chip, tile: Sequence[Ints]) -> Ints:
        gemm = costs.Gemm(*(math.prod(tile[axis] for axis in axes) for axes in self.axes))
        vector = costs.vector_cycles(chip, gemm.outputs, self.spilled_passes)
        return chip.issue_cycles + np.maximum(
            costs.matrix_cycles(chip, self.number_format, gemm), vector
        )


@dataclass(frozen=True)
class VectorCost:
    sweeps: tuple[tuple[Shape, int], ...]  # the axes that each covers, and its passes

    def cycles(self, chip: Chip, tile: Sequence[Ints]) -> Ints:
        return sum(
            chip.issue_cycles + costs.vector_cycles(chip, math.prod(tile[a] for a in axes), passes)
            for axes, passes in self.sweeps
        )


@dataclass(frozen=True)
class Workload:
    axes: tuple[Axis, ...]
    inputs: tuple[Stream, ...]
    outputs: tuple[Stream, ...]
    cost: MatrixCost | VectorCost
    temporaries: tuple[Stream, ...] = ()
    partial: Stream | None = None  # the running sums, if the k axes are split
    gathered: Stream | None = None  # what a gather reads straight into its output's tile
    most_terms: int | None = None  # that one step may sum

    def axes_with(self, role: Role) -> list[int]:
        return [i for i, axis in enumerate(self.axes) if axis.role == role]

    def follows(self, operand: Stream, role: Role) -> bool:
        return any(
            self.axes[axis].role == role and self.axes[axis].size > 1 for axis in operand.axes
        )

    def with_views(self, move: Callable[[View], View]) -> Workload:
        def moved(operand: Stream) -> Stream:
            return replace(operand, view=move(operand.view))

        inputs, outputs = tuple(map(moved, self.inputs)), tuple(map(moved, self.outputs))
        gathered = self.gathered and moved(self.gathered)
        return replace(self, inputs=inputs, outputs=outputs, gathered=gathered)


class Tiles(NamedTuple):
    """The operands of one step of a kernel."""

    inputs: Sequence[Tile]
    outputs: Sequence[Tile]
    temporaries: Sequence[Tile]
    extents: Sequence[Ints]  # along the kernel's axes
    gathered: Box | None


@dataclass(frozen=True)
class Job:
    """`compute` gives the instructions for a step that takes the k axes whole."""

    workload: Workload
    compute: Callable[[Tiles], list[isa.Work]] = field(compare=False)
    layer: str
    ops: tuple[str, ...]
