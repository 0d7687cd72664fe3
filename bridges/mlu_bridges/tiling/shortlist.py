"""The few tilings of a kernel that the estimate likes best."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.candidates import Tiles, fitting_tiles, grids_for
from mlu_bridges.tiling.estimate import Estimate, Outlook
from mlu_bridges.tiling.tile import Grid, Tiling
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array

# From the cycles for each grid and size of tiles, some places among them, counted flat.
Pick: TypeAlias = Callable[[Array], Array]
# Some of the tiles, and their outlook on the grids.
Judge: TypeAlias = Callable[[ir.Kernel, Chip, Tiles, Sequence[Grid]], tuple[Tiles, Outlook]]

_FINALISTS = 3
_CLOSE = 1.08  # the estimate is seldom further off
_WORTH_PRUNING = 12_000  # pairs of a grid and a size of tiles
_LIKELIEST = 64  # sizes of tiles


class Choice(NamedTuple):
    tiling: Tiling
    cycles: float  # as estimated


def shortlist(template: ir.Kernel, chip: Chip) -> list[Choice]:
    """The best first."""
    return _chosen(template, chip, _finalists, _close_to_the_best)


def runners_up(template: ir.Kernel, chip: Chip, count: int) -> list[Choice]:
    """The best sizes of tiles, each on the grid of cores that suits it."""

    def places(cycles: Array) -> Array:
        sizes = np.argsort(cycles.min(0), kind="stable")[:count]
        best = cycles.argmin(0)[sizes] * cycles.shape[1] + sizes
        return np.asarray(best[np.isfinite(cycles.flat[best])])

    return _chosen(template, chip, places, _all)


def _finalists(cycles: Array) -> Array:
    """One for each figure, since equal ones are nearly always one schedule under two names."""
    close = np.flatnonzero(cycles < cycles.min() * _CLOSE)
    firsts = np.unique(cycles.ravel()[close], return_index=True)[1]
    return close[firsts[:_FINALISTS]]


def _count(tiles: Tiles) -> int:
    return max(map(len, tiles.values()), default=1)


def _all(
    kernel: ir.Kernel, chip: Chip, tiles: Tiles, grids: Sequence[Grid]
) -> tuple[Tiles, Outlook]:
    return tiles, Estimate(kernel, chip, tiles, _count(tiles)).judge(grids)


def _close_to_the_best(
    kernel: ir.Kernel, chip: Chip, tiles: Tiles, grids: Sequence[Grid]
) -> tuple[Tiles, Outlook]:
    """Without those whose work alone takes too long for a finalist."""
    count = _count(tiles)
    if count * len(grids) < _WORTH_PRUNING or count <= _LIKELIEST:
        return _all(kernel, chip, tiles, grids)
    least = Estimate(kernel, chip, tiles, count).least_cycles

    def up_to(cycles: float) -> tuple[Tiles, Outlook]:
        return _all(
            kernel, chip, {name: own[least <= cycles] for name, own in tiles.items()}, grids
        )

    bound = np.sort(least)[_LIKELIEST]
    likeliest, outlook = up_to(bound)
    needed = outlook.cycles.min() * _CLOSE
    return (likeliest, outlook) if needed <= bound else up_to(needed)


def _chosen(kernel: ir.Kernel, chip: Chip, pick: Pick, judge: Judge) -> list[Choice]:
    attempts = (_estimated(kernel, chip, pick, judge, fine) for fine in (False, True))
    return next(filter(None, attempts), [])


def _estimated(kernel: ir.Kernel, chip: Chip, pick: Pick, judge: Judge, fine: bool) -> list[Choice]:
    tiles, count = fitting_tiles(kernel, chip, fine)
    if not count:
        return []
    grids = grids_for(kernel, chip)
    tiles, (cycles, single) = judge(kernel, chip, tiles, grids)
    choices = []
    for place in pick(cycles):
        grid, number = divmod(place, cycles.shape[1])
        extents = {name: int(column[number]) for name, column in tiles.items()}
        lean = (n for n, own in single.items() if np.broadcast_to(own, cycles.shape).flat[place])
        choices.append(
            Choice(Tiling(extents, grids[grid], frozenset(lean)), float(cycles.flat[place]))
        )
    return choices
