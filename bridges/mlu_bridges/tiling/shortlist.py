"""The few tilings of a kernel that the estimate likes best."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.candidates import fitting_tiles, grids_for
from mlu_bridges.tiling.estimate import Estimate
from mlu_bridges.tiling.tile import Tiling
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array

# From the cycles for each grid and size of tiles, some places among them, counted flat.
Pick: TypeAlias = Callable[[Array], Array]

_FINALISTS = 3
_CLOSE = 1.08  # the estimate is seldom further off


class Choice(NamedTuple):
    tiling: Tiling
    cycles: float  # as estimated


def shortlist(template: ir.Kernel, chip: Chip) -> list[Choice]:
    """The best first."""
    return _chosen(template, chip, _finalists)


def runners_up(template: ir.Kernel, chip: Chip, count: int) -> list[Choice]:
    """The best sizes of tiles, each on the grid of cores that suits it."""

    def places(cycles: Array) -> Array:
        sizes = np.argsort(cycles.min(0), kind="stable")[:count]
        best = cycles.argmin(0)[sizes] * cycles.shape[1] + sizes
        return np.asarray(best[np.isfinite(cycles.flat[best])])

    return _chosen(template, chip, places)


def _finalists(cycles: Array) -> Array:
    """One for each figure, since equal ones are nearly always one schedule under two names."""
    close = np.flatnonzero(cycles < cycles.min() * _CLOSE)
    firsts = np.unique(cycles.ravel()[close], return_index=True)[1]
    return close[firsts[:_FINALISTS]]


def _chosen(kernel: ir.Kernel, chip: Chip, pick: Pick) -> list[Choice]:
    return _estimated(kernel, chip, pick, fine=False) or _estimated(kernel, chip, pick, fine=True)


def _estimated(kernel: ir.Kernel, chip: Chip, pick: Pick, fine: bool) -> list[Choice]:
    tiles, count = fitting_tiles(kernel, chip, fine)
    if not count:
        return []
    grids = grids_for(kernel, chip)
    cycles, single = Estimate(kernel, chip, tiles, count).judge(grids)
    choices = []
    for place in pick(cycles):
        grid, number = divmod(place, count)
        extents = {name: int(column[number]) for name, column in tiles.items()}
        lean = (n for n, own in single.items() if np.broadcast_to(own, cycles.shape).flat[place])
        choices.append(
            Choice(Tiling(extents, grids[grid], frozenset(lean)), float(cycles.flat[place]))
        )
    return choices
