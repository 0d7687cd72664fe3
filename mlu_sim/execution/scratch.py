"""Which bytes of scratch a program may read before it has written them.

Scratch is zero at the start of each run, but only these bytes can tell.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mlu_sim import isa
from mlu_sim.isa.operands import SCRATCH_MEMORIES
from mlu_sim.isa.program import Kernel, Program, instructions_in
from mlu_sim.trace import Region, Site, covered
from mlu_sim.verifier import Verified
from mlu_sim.verifier.bounds import view_reached


def read_unwritten(verified: Verified) -> list[Region]:
    """It errs towards more. A later turn of a repeat finds all that the first one does."""
    written: list[Region] = []
    found: list[Region] = []
    for trace, parameters in zip(verified.traces, verified.shaped_by, strict=True):
        for region in _reads(trace.kernel, verified.program):
            found += _without(region, covered(written, region.memory))
        if not (parameters or trace.kernel.table):
            written += filter(None, map(_filled_by, trace.work))
        written = [own for memory in SCRATCH_MEMORIES for own in covered(written, memory)]
    return [own for memory in SCRATCH_MEMORIES for own in covered(found, memory)]


def _reads(kernel: Kernel, program: Program) -> Iterator[Region]:
    views = [exchange.source for exchange in kernel.exchanges]
    views += [kernel.table.view] if kernel.table else []
    for own in instructions_in(kernel.body):
        if isinstance(own, isa.Load | isa.Gather):
            is_fixed = isinstance(own.source.view.offset, int)
            views.append((is_fixed and view_reached(own, {})) or own.source.view)
    for view in (view for view in views if view.memory in SCRATCH_MEMORIES):
        span = view.span if isinstance(view.offset, int) else (0, program.memory_sizes[view.memory])
        yield Region(view.memory, *span)


def _filled_by(site: Site) -> Region | None:
    """The verifier has shown that a store writes no byte twice, so its count of bytes decides."""
    if not isinstance(site.work, isa.Store) or not isinstance(site.work.out.view.offset, int):
        return None
    view, scope = site.work.out.view, site.scope
    tiles = np.broadcast_to(math.prod(scope.values(site.work.source.shape)), len(scope.cells))
    start, end = view.span
    is_full = tiles.sum() * view.dtype.itemsize == end - start
    return Region(view.memory, start, end) if is_full else None


def _without(region: Region, written: Sequence[Region]) -> Iterator[Region]:
    """`written` is in order."""
    start = region.start
    for other in filter(region.overlaps, written):
        if start < other.start:
            yield Region(region.memory, start, other.start)
        start = other.end
    if start < region.end:
        yield Region(region.memory, start, region.end)
