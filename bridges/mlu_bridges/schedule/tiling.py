"""A tiling, and the ones that a kernel could have on a chip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlu_bridges.schedule.workload import SPLIT_ROLES, Axis, Role, Stream, Workload
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, Shape
from mlu_sim.isa.index import Ints, ceil_div, round_up
from mlu_sim.isa.operands import NRAM, SRAM, WRAM

BANKS = 2  # one is filled while the other is used
_K_CHOICES = 4


class Grid(NamedTuple):
    """How the cores share the tiles. Neighbouring cores differ along the `fast` axes."""

    m_cores: int
    n_cores: int
    fast: Role
    staged: bool  # whether what a cluster's cores have in common goes through its SRAM
    outer: Role


@dataclass(frozen=True)
class Tiling:
    tile: Shape
    grid: Grid
    cycles: float  # as estimated


def alignment(chip: Chip) -> int:
    return 64 if min(chip.nram_bytes, chip.wram_bytes, chip.sram_bytes) >= 1 << 14 else 8


def tile_capacity(chip: Chip) -> dict[str, int]:
    """The bytes for tiles in each memory. Most of the SRAM is for activations instead."""
    sizes = {NRAM: chip.nram_bytes, WRAM: chip.wram_bytes, SRAM: chip.sram_bytes // 4}
    return {memory: size - size % alignment(chip) for memory, size in sizes.items()}


def cores_used(tiles: Ints, offered: Ints) -> Ints:
    """The fewest cores that finish as soon as all those offered would. Fewer copy less."""
    return ceil_div(tiles, ceil_div(tiles, offered))


def other(role: Role) -> Role:
    return "n" if role == "m" else "m"


def is_staged(workload: Workload, operand: Stream, grid: Grid) -> bool:
    return grid.staged and operand.shareable and not workload.follows(operand, grid.fast)


def _cuts(axis: Axis, chip: Chip, fine: bool) -> list[int]:
    """Tile sizes that divide an axis evenly, from the whole axis down."""
    doublings = [1 << i for i in range(axis.size.bit_length() + 1)]
    if axis.role == "k":
        counts = doublings
    else:
        counts = [*range(1, 9), 14, *(n * d for n in (1, 3, 7, chip.cores) for d in doublings)]
    sizes = {ceil_div(axis.size, count) for count in counts}
    coarse = {min(round_up(size, axis.granule), axis.size) for size in sizes}
    return sorted(coarse | sizes if fine else coarse, reverse=True)


def _ladder(axes: Sequence[Axis], chip: Chip, fine: bool) -> Array:
    """Tiles that cut one axis, take the inner ones whole and the outer ones one at a time."""
    sizes = [axis.size for axis in axes]
    rungs = [tuple(sizes)]
    for i, axis in enumerate(axes):
        rungs += [(*[1] * i, cut, *sizes[i + 1 :]) for cut in _cuts(axis, chip, fine)]
        if axis.granule > 1 and axis.size > 1 and not fine:
            break
    unique = list(dict.fromkeys(rungs))
    return np.array(unique, np.int64).reshape(len(unique), len(axes))


def fitting_tiles(workload: Workload, chip: Chip, fine: bool) -> Array:
    """The tiles that fit in NRAM and WRAM, as rows of sizes. `fine` ones ignore the granules."""
    tile: list[Ints] = [axis.size for axis in workload.axes]
    lengths = []
    for place, role in enumerate(SPLIT_ROLES):
        positions = workload.axes_with(role)
        ladder = _ladder([workload.axes[i] for i in positions], chip, fine)
        lengths.append(len(ladder))
        for position, column in zip(positions, ladder.T, strict=True):
            tile[position] = column.reshape([-1 if i == place else 1 for i in range(3)])
    used = {NRAM: np.zeros(lengths, np.int64), WRAM: np.zeros(lengths, np.int64)}
    for operands, banks in ((workload.inputs + workload.outputs, BANKS), (workload.temporaries, 1)):
        for operand in operands:
            used[operand.memory] += banks * round_up(operand.bytes(tile), alignment(chip))
    if workload.partial:
        used[NRAM][..., 1:] += round_up(workload.partial.bytes(tile), alignment(chip))
    fits = (used[NRAM] <= tile_capacity(chip)[NRAM]) & (used[WRAM] <= tile_capacity(chip)[WRAM])
    if workload.most_terms:
        fits &= math.prod(tile[axis] for axis in workload.axes_with("k")) <= workload.most_terms
    fits &= fits.cumsum(-1) <= _K_CHOICES
    columns = [np.broadcast_to(size, lengths)[fits] for size in tile]
    return np.array(columns, np.int64).T.reshape(int(fits.sum()), len(columns))


def grids_for(workload: Workload, chip: Chip) -> list[list[Grid]]:
    """The candidates, grouped by all but their numbers of cores."""
    if not workload.axes_with("n"):
        return [[Grid(chip.cores, 1, "m", False, "n")]]

    def splits(total: int) -> list[tuple[int, int]]:
        return sorted({(total // b, b) for b in (total // a for a in range(1, total + 1))})

    size, groups = chip.cores_per_cluster, []
    for outer in SPLIT_ROLES[:2]:
        groups.append([Grid(m, n, "m", False, outer) for m, n in splits(chip.cores)])
        if size > 1:
            groups.append([Grid(a * size, b, "m", True, outer) for a, b in splits(chip.clusters)])
            groups.append([Grid(b, a * size, "n", True, outer) for a, b in splits(chip.clusters)])
    return groups
