"""The few tilings of a kernel that the estimate likes best."""

from typing import NamedTuple

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.candidates import fitting_tiles, grids_for
from mlu_bridges.tiling.estimate import Estimate
from mlu_bridges.tiling.tile import Tiling
from mlu_sim.chip import Chip

_FINALISTS = 3
_CLOSE = 1.08  # the estimate is seldom further off


class Choice(NamedTuple):
    tiling: Tiling
    cycles: float  # as estimated


def shortlist(template: ir.Kernel, chip: Chip) -> list[Choice]:
    """The best first."""
    return _estimated(template, chip, fine=False) or _estimated(template, chip, fine=True)


def _estimated(kernel: ir.Kernel, chip: Chip, fine: bool) -> list[Choice]:
    """One for each figure, since equal ones are nearly always one schedule under two names."""
    tiles, count = fitting_tiles(kernel, chip, fine)
    if not count:
        return []
    grids = grids_for(kernel, chip)
    cycles, single = Estimate(kernel, chip, tiles, count).judge(grids)
    close = np.flatnonzero(cycles < cycles.min() * _CLOSE)
    values, firsts = np.unique(cycles.ravel()[close], return_index=True)
    choices = []
    for value, place in zip(values[:_FINALISTS].tolist(), close[firsts], strict=False):
        grid, number = divmod(place, count)
        extents = {name: int(column[number]) for name, column in tiles.items()}
        lean = (n for n, own in single.items() if np.broadcast_to(own, cycles.shape).flat[place])
        choices.append(Choice(Tiling(extents, grids[grid], frozenset(lean)), value))
    return choices
