"""Chooses a kernel's tiling: a shortlist by estimate, then the fastest in the timing model."""

import functools
from dataclasses import replace

import numpy as np

from mlu_bridges.schedule.estimate import Estimate
from mlu_bridges.schedule.kernel import KernelWriter
from mlu_bridges.schedule.tiling import Tiling, fitting_tiles, grids_for
from mlu_bridges.schedule.workload import Job, Stream
from mlu_sim.chip import Chip
from mlu_sim.isa.operands import DRAM, GSRAM, View
from mlu_sim.timing import cycles_alone
from mlu_sim.trace import Trace

_FINALISTS = 4
_CLOSE = 1.15  # the estimate is seldom further off
_LONGEST_TIMED = 4096  # steps over all cores; the estimate is good for long kernels


def best_tiling(job: Job, chip: Chip) -> Tiling | None:
    """None if not even single elements fit. Layers of the same shape share one search."""

    def anonymous(view: View) -> View:
        return replace(view, memory=GSRAM if view.memory == GSRAM else DRAM, offset=0)

    def unplaced(operand: Stream) -> Stream:
        return replace(operand, view=anonymous(operand.view))

    workload = replace(
        job.workload.with_views(anonymous),
        temporaries=tuple(map(unplaced, job.workload.temporaries)),
        partial=job.workload.partial and unplaced(job.workload.partial),
    )
    return _search(Job(workload, job.compute, "", ()), chip)


@functools.lru_cache(maxsize=2048)
def _search(job: Job, chip: Chip) -> Tiling | None:
    shortlist = _shortlist(job, chip)
    if len(shortlist) <= 1 or not job.workload.axes_with("n"):
        return next(iter(shortlist), None)
    writers = [KernelWriter(job, tiling, chip, (), ()) for tiling in shortlist]
    if max(writer.steps for writer in writers) > _LONGEST_TIMED:
        return shortlist[0]
    cycles = [cycles_alone(Trace(writer.write(), chip)) for writer in writers]
    return shortlist[cycles.index(min(cycles))]


def _shortlist(job: Job, chip: Chip) -> list[Tiling]:
    """The best first. Equal estimates are nearly always one schedule under two names."""
    tiles = fitting_tiles(job.workload, chip, fine=False)
    tiles = tiles if len(tiles) else fitting_tiles(job.workload, chip, fine=True)
    if not len(tiles):
        return []
    estimate, found = Estimate(job.workload, chip, tiles), dict[float, Tiling]()
    for grids in grids_for(job.workload, chip):
        cycles = estimate.cycles(grids)
        close = np.flatnonzero(cycles < cycles.min() * _CLOSE)
        values, firsts = np.unique(cycles.ravel()[close], return_index=True)
        for value, place in zip(values[:_FINALISTS].tolist(), close[firsts], strict=False):
            grid, tile = divmod(place, len(tiles))
            found.setdefault(value, Tiling(tuple(tiles[tile].tolist()), grids[grid], value))
    return [found[value] for value in sorted(found)[:_FINALISTS] if value < min(found) * _CLOSE]
