"""Puts loops round a kernel's stages."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from mlu_bridges.kernel import ir
from mlu_sim.dtypes import INT64, DType, sum_type
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import Ints, ceil_div, round_up
from mlu_sim.isa.notation import Name

Side: TypeAlias = Literal["rows", "columns"]
SIDES: tuple[Side, ...] = ("rows", "columns")
SUMS = Name("sums")


class Grid(NamedTuple):
    """How the cores share the tiles."""

    row_cores: int
    column_cores: int
    outer: Side = "columns"  # whose loop is outside the other's
    fast: Side = "rows"  # along which neighbouring cores differ
    sharers: int = 1  # the size of a cluster, if its cores share operands through its SRAM

    def cores_along(self, side: Side) -> int:
        return self.row_cores if side == "rows" else self.column_cores


@dataclass(frozen=True)
class Tiling:
    tile: Mapping[Name, int]
    grid: Grid
    single: frozenset[Name] = frozenset()  # the tensors that have to do with one bank

    def __hash__(self) -> int:
        return hash((*self.tile.values(), self.grid))


def other(side: Side) -> Side:
    return "columns" if side == "rows" else "rows"


def cores_used(tiles: Ints, offered: Ints) -> Ints:
    """The fewest cores that finish as soon as all those offered would. Fewer copy less."""
    return ceil_div(tiles, ceil_div(tiles, offered))


def tile(kernel: ir.Kernel, tiling: Tiling) -> ir.Kernel:
    axes = tuple(
        replace(axis, tile=tiling.tile[axis.name]) if tiling.tile[axis.name] < axis.size else axis
        for axis in kernel.axes
    )
    kernel = _with_sum_loop(replace(kernel, axes=axes, pin=()))
    body = kernel.body
    outer, inner = _dealing_loops(kernel, tiling.grid)
    for loop in (inner, outer):
        if loop.cores > 1 or kernel.tiles(loop) > 1:
            body = (loop.around(body),)
    return replace(kernel, body=body)


def _dealing_loops(kernel: ir.Kernel, grid: Grid) -> list[ir.Loop]:
    """The outer one first."""

    def loop(side: Side, sharers: int, spacing: int) -> ir.Loop:
        # Where the length of the sum depends on an axis, each core gets tiles from all along it.
        axes = sorted(kernel.axes_with(side), key=lambda axis: axis.name not in kernel.stops_by)
        offered = grid.cores_along(side)
        # Whole clusters, so that each agrees on what it fetches.
        cores = round_up(cores_used(math.prod(axis.tiles for axis in axes), offered), sharers)
        names = tuple(axis.name for axis in axes)
        return ir.Loop(Name(side), names, cores, spacing if cores > 1 else 1, shared=sharers > 1)

    fast = loop(grid.fast, grid.sharers, spacing=1)
    slow = loop(other(grid.fast), sharers=1, spacing=fast.cores)
    return [fast, slow] if grid.outer == grid.fast else [slow, fast]


@functools.lru_cache(maxsize=8)
def summing_stages(kernel: ir.Kernel) -> range:
    """From the first to the last stage that touches a summed axis. The others stand outside."""
    summed = {axis.name for axis in kernel.axes_with("sum")}
    inside = [
        position
        for position, stage in enumerate(kernel.stages)
        if summed.intersection(kernel.axes_stepped_by(stage))
    ]
    return range(inside[0], inside[-1] + 1) if inside else range(0)


@functools.lru_cache(maxsize=8)
def running_sums(kernel: ir.Kernel) -> ir.Buffer | None:
    """The buffer that cutting the sum would need, unless the kernel carries values of its own."""
    if kernel.carried or not summing_stages(kernel):
        return None
    stage = kernel.stages[-1]
    return ir.Buffer(
        SUMS, type_of_sums(stage, kernel), kernel.operand[stage.out].dims, carried=True
    )


def type_of_sums(stage: ir.Stage, kernel: ir.Kernel) -> DType:
    if isinstance(stage, ir.Reduce):
        return stage.formula.result_register([kernel.operand[name].dtype for name in stage.inputs])
    assert isinstance(stage, ir.Product)
    x, w = kernel.operand[stage.x], kernel.operand[stage.w]
    return INT64 if stage.most_terms else sum_type(x.dtype, w.dtype)


def _with_sum_loop(kernel: ir.Kernel) -> ir.Kernel:
    axes = kernel.axes_with("sum")
    loop = ir.Loop(Name("sum"), tuple(axis.name for axis in axes))
    if kernel.tiles(loop) == 1 and all(axis.stop is None for axis in axes):
        return kernel
    if sums := running_sums(kernel):
        body = _peeled(loop, kernel.stages, kernel.tiles(loop))
        return replace(kernel, buffers=(*kernel.buffers, sums), body=tuple(body))
    inside = summing_stages(kernel)
    stages = kernel.stages
    loop = loop.around(stages[inside.start : inside.stop])
    return replace(kernel, body=(*stages[: inside.start], loop, *stages[inside.stop :]))


def _peeled(loop: ir.Loop, stages: Sequence[ir.Stage], steps: int) -> Sequence[ir.Loop]:
    """The first step has nothing to add to, and only the last has the epilogue."""
    *before, stage = stages
    assert isinstance(stage, ir.Accumulating)
    opening = replace(stage, out=SUMS, epilogue=IDENTITY, extras=())
    first = replace(loop, stop=1, body=(*before, opening))
    middle = replace(loop, first=1, stop=steps - 1, body=(*before, replace(opening, partial=SUMS)))
    last = replace(loop, first=steps - 1, body=(*before, replace(stage, partial=SUMS)))
    return [first, middle, last] if steps > 2 else [first, last]
