"""Decides which operators share a kernel."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlu_bridges import graph as ops
from mlu_bridges.schedule.matrix_jobs import conv_job, matmul_job
from mlu_bridges.schedule.placement import Placement
from mlu_bridges.schedule.search import best_tiling
from mlu_bridges.schedule.vector_jobs import domain_of, gather_job, pad_job, pool_job, vector_job
from mlu_bridges.schedule.workload import Job
from mlu_sim.chip import Chip
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import GSRAM

_LONGEST_GROUP = 12
Group = list[ops.Map | ops.Reduce]


def jobs_of(placement: Placement, chip: Chip) -> Iterator[Job]:
    views, work = placement.views, placement.work
    readers = Counter(views[name].memory for op in work for name in set(op.reads))
    readers.update(placement.outputs.values())
    position = 0
    while position < len(work):
        operator, taken = work[position], 1
        match operator:
            case ops.Conv():
                yield conv_job(operator, views, chip)
            case ops.MatMul():
                yield matmul_job(operator, views, chip)
            case ops.Pool():
                yield pool_job(operator, placement)
            case ops.Pad():
                yield pad_job(operator, placement)
            case ops.Gather():
                yield gather_job(operator, placement)
            case _:
                group = _row_group(work[position : position + _LONGEST_GROUP], placement)
                yield from _together_or_apart(group, placement, readers, chip)
                taken = len(group)
        position += taken


def _row_group(work: Sequence[ops.Operator], placement: Placement) -> Group:
    """The leading maps and reductions that work on the same rows, as those of a softmax do."""
    views = placement.views
    group: Group = []
    axes: tuple[int, ...] | None = None
    for op in work:
        if not isinstance(op, ops.Map | ops.Reduce):
            break
        if group:
            domain, results = domain_of(group[0], placement), {member.out for member in group}
            reduced = tuple(1 if i in (axes or ()) else size for i, size in enumerate(domain))
            owners = {views[name].memory for name in results}
            through_alias = any(views[n].memory in owners and n not in results for n in op.reads)
            related = not set(op.reads).isdisjoint(
                results.union(*(member.reads for member in group))
            )
            if isinstance(op, ops.Reduce):
                fits = domain_of(op, placement) == domain and axes in (None, op.axes)
            else:
                fits = domain_of(op, placement) in (domain, reduced)
            if through_alias or not related or not fits:
                break
        axes = op.axes if isinstance(op, ops.Reduce) else axes
        group.append(op)
    return group


def _together_or_apart(
    group: Group, placement: Placement, readers: Counter[str], chip: Chip
) -> list[Job]:
    """One kernel keeps whole rows on a core. That is best unless they are long or few."""
    apart = [vector_job([op], placement, [op.out]) for op in group]
    if len(group) == 1:
        return apart
    inside = Counter(name for op in group for name in set(op.reads))
    stored: list[Name] = [
        op.out
        for op in group
        if placement.views[op.out].memory != op.out or readers[op.out] > inside[op.out]
    ]
    together = vector_job(group, placement, stored)
    return (
        [together]
        if _estimate(together, chip) <= sum(_estimate(job, chip) for job in apart)
        else apart
    )


def _estimate(job: Job, chip: Chip) -> float:
    on_chip = job.workload.with_views(lambda view: replace(view, memory=GSRAM))
    tiling = best_tiling(replace(job, workload=on_chip), chip)
    return tiling.cycles + chip.barrier_cycles if tiling else float("inf")
