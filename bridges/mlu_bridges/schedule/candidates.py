"""The tilings that a kernel could have on a chip."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.buffer import route_of
from mlu_bridges.lowering.layout import alignment, capacity
from mlu_bridges.lowering.pipeline import BANKS
from mlu_bridges.schedule.tile import Grid, Side, running_sums
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints, ceil_div, round_up
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import NRAM, WRAM

# The extent along each axis, with an entry for each candidate.
Tiles: TypeAlias = dict[Name, Array]
CUT_ROLES: tuple[ir.Role, ...] = ("rows", "columns", "sum")
_CUTS_OF_A_SUM = 4  # the coarsest that fit
_VECTOR_GRANULE = 16


def granules(kernel: ir.Kernel, chip: Chip) -> dict[Name, int]:
    """Tiles are multiples of these, unless memory is too tight."""
    found: dict[Name, int] = {}
    for stage in kernel.stages:
        if isinstance(stage, ir.Product):
            found |= {stage.columns: chip.matrix.cols, stage.depth: chip.matrix.rows}
        if isinstance(stage, ir.Conv) and kernel.axis[stage.columns].size == 1:
            found[stage.groups] = _VECTOR_GRANULE
    taps = {dim.tap for tensor in kernel.tensors for dim in tensor.dims}
    innermost = [axis.name for axis in kernel.axes if axis.name not in taps][-1:]
    return found or dict.fromkeys(innermost, _VECTOR_GRANULE)


def _cuts(axis: ir.Axis, granule: int, chip: Chip, fine: bool) -> list[int]:
    """Tile sizes that divide an axis evenly, from the whole axis down."""
    counts = doublings = [1 << i for i in range(axis.size.bit_length() + 1)]
    if axis.role != "sum":
        counts = [*range(1, 9), 14, *(n * d for n in (1, 3, 7, chip.cores) for d in doublings)]
    sizes = {ceil_div(axis.size, count) for count in counts}
    coarse = {min(round_up(size, granule), axis.size) for size in sizes}
    return sorted(coarse | sizes if fine else coarse, reverse=True)


def _ladder(axes: Sequence[ir.Axis], grains: dict[Name, int], chip: Chip, fine: bool) -> Array:
    """Tiles that cut one axis, take the inner ones whole and the outer ones one at a time."""
    sizes = [axis.size for axis in axes]
    rungs = [tuple(sizes)]
    for i, axis in enumerate(axes):
        granule = grains.get(axis.name, 1)
        rungs += [(*[1] * i, cut, *sizes[i + 1 :]) for cut in _cuts(axis, granule, chip, fine)]
        if granule > 1 and axis.size > 1 and not fine:
            break
    unique = list(dict.fromkeys(rungs))
    return np.array(unique, np.int64).reshape(len(unique), len(axes))


def fitting_tiles(kernel: ir.Kernel, chip: Chip, fine: bool) -> tuple[Tiles, int]:
    """The tiles that fit in NRAM and WRAM, and how many. `fine` ones ignore the granules."""
    # The candidates form a cube, with a side for each role.
    tile: dict[Name, Ints] = dict(kernel.tile)
    sides = []
    for side, role in enumerate(CUT_ROLES):
        axes = kernel.axes_with(role)
        ladder = _ladder(axes, granules(kernel, chip), chip, fine)
        sides.append(len(ladder))
        for axis, extents in zip(axes, ladder.T, strict=True):
            tile[axis.name] = extents.reshape([-1 if i == side else 1 for i in range(3)])

    def size(buffer: ir.Buffer) -> Ints:
        return round_up(buffer.tile_bytes(tile), alignment(chip))

    used = {NRAM: np.zeros(sides, np.int64), WRAM: np.zeros(sides, np.int64)}
    for tensor in kernel.tensors:
        for buffer in route_of(tensor, kernel):
            used[buffer.memory] += BANKS * size(buffer)
    for buffer in kernel.buffers:
        used[buffer.memory] += size(buffer)
    if sums := running_sums(kernel):
        used[NRAM][..., 1:] += size(sums)
    fits = (used[NRAM] <= capacity(chip)[NRAM]) & (used[WRAM] <= capacity(chip)[WRAM])
    for stage in kernel.stages:
        if isinstance(stage, ir.Product) and stage.most_terms:
            terms = math.prod(tile[axis.name] for axis in kernel.axes_with("sum"))
            fits &= terms <= stage.most_terms
    fits &= fits.cumsum(-1) <= _CUTS_OF_A_SUM
    return {name: np.broadcast_to(tile[name], sides)[fits] for name in tile}, int(fits.sum())


def grids_for(kernel: ir.Kernel, chip: Chip) -> list[list[Grid]]:
    """The candidates, in families that differ only in their numbers of cores."""
    if not kernel.axes_with("columns"):
        return [[Grid(chip.cores, 1)]]
    size = chip.cores_per_cluster
    families = []
    by_cluster = _splits(chip.clusters)
    outer: Side
    for outer in ("rows", "columns"):
        families.append([Grid(rows, columns, outer) for rows, columns in _splits(chip.cores)])
        if size > 1:
            families.append([Grid(a * size, b, outer, "rows", size) for a, b in by_cluster])
            families.append([Grid(b, a * size, outer, "columns", size) for a, b in by_cluster])
    return families


def _splits(total: int) -> list[tuple[int, int]]:
    """Pairs whose product is at most `total`, and of which neither could be larger."""
    return sorted({(total // b, b) for b in (total // a for a in range(1, total + 1))})
