"""The few tilings of a kernel that the estimate likes best."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.candidates import Grids, Tiles, fitting_tiles, grids_for
from mlu_bridges.tiling.estimate import Estimate
from mlu_bridges.tiling.tile import Tiling
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array

_FINALISTS = 3
_CLOSE = 1.08  # the estimate is seldom further off
_WORTH_PRUNING = 25_000  # pairs of a grid and a size of tiles
_LIKELIEST = 64  # sizes of tiles


class Choice(NamedTuple):
    tiling: Tiling
    # As the estimate's `Outlook` has them.
    cycles: float
    compute: float
    dram: float
    alone: float
    head: float
    tail: float


def shortlist(template: ir.Kernel, chip: Chip) -> list[Choice]:
    """The best first."""
    grids = grids_for(template, chip)
    attempts = (
        _chosen(template, chip, _promising(template, chip, tiles, grids), grids, _finalists)
        for tiles in _coarse_then_fine(template, chip)
    )
    return next(filter(None, attempts), [])


def runners_up(template: ir.Kernel, chip: Chip, count: int) -> list[Choice]:
    """The best sizes of tiles, each on the grid of cores that suits it."""

    def places(cycles: Array) -> Array:
        sizes = np.argsort(cycles.min(0), kind="stable")[:count]
        best = cycles.argmin(0)[sizes] * cycles.shape[1] + sizes
        return np.asarray(best[np.isfinite(cycles.flat[best])])

    grids = grids_for(template, chip)
    attempts = (
        _chosen(template, chip, tiles, grids, places) for tiles in _coarse_then_fine(template, chip)
    )
    return next(filter(None, attempts), [])


def _coarse_then_fine(kernel: ir.Kernel, chip: Chip) -> Iterator[Tiles]:
    for fine in (False, True):
        tiles = fitting_tiles(kernel, chip, fine)
        if tiles.count:
            yield tiles


def _promising(kernel: ir.Kernel, chip: Chip, tiles: Tiles, grids: Grids) -> Tiles:
    """Without those whose work alone takes too long for a finalist."""
    if tiles.count * grids.size < _WORTH_PRUNING or tiles.count <= _LIKELIEST:
        return tiles
    least = Estimate(kernel, chip, tiles).least_cycles
    likeliest = tiles.where(least <= np.sort(least)[_LIKELIEST])
    reached = Estimate(kernel, chip, likeliest).judge(grids).cycles.min()
    return tiles.where(least <= reached * _CLOSE)


def _finalists(cycles: Array) -> Array:
    """One for each figure, since equal ones are nearly always one schedule under two names."""
    close = np.flatnonzero(cycles < cycles.min() * _CLOSE)
    firsts = np.unique(cycles.ravel()[close], return_index=True)[1]
    return close[firsts[:_FINALISTS]]


def _chosen(
    kernel: ir.Kernel,
    chip: Chip,
    tiles: Tiles,
    grids: Grids,
    pick: Callable[[Array], Array],
) -> list[Choice]:
    """`pick` gets the cycles by grid and tile, and gives places among them, counted flat."""
    outlook = Estimate(kernel, chip, tiles).judge(grids)
    shape = len(grids.outers), len(grids.deals), tiles.count
    single = {name: np.broadcast_to(flags, shape) for name, flags in outlook.single.items()}
    given = outlook.cycles, outlook.compute, outlook.dram, outlook.alone, outlook.head, outlook.tail
    figures = [np.broadcast_to(own, shape) for own in given]
    choices = []
    for place in pick(figures[0].reshape(grids.size, -1)):
        grid, number = divmod(place, tiles.count)
        extents = {name: int(column[number]) for name, column in tiles.extents.items()}
        lean = frozenset(name for name, flags in single.items() if flags.flat[place])
        tiling = Tiling(extents, grids.numbered(grid), lean)
        choices.append(Choice(tiling, *(float(figure.flat[place]) for figure in figures)))
    return choices
