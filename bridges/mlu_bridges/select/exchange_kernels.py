"""The kernels of what passes between cards."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.draft import Draft
from mlu_bridges.sharding.algorithms import fastest_all_reduce
from mlu_sim.chip import Chip
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import View


def exchange_kernel(op: ops.Exchange, placement: Placement, chip: Chip) -> Launch:
    draft, cards = Draft(placement), placement.graph.cards

    def tensor(name: str, view: View) -> Name:
        return draft.tensor(name, view, draft.numbered_axes(f"{name}_", view.shape, "whole"))

    source = placement.views[op.x]
    x, y = tensor("x", source), tensor("y", placement.views[op.out])
    stages: list[ir.Stage] = []
    if isinstance(op, ops.Send):
        stages.append(ir.Send(y, x, op.to))
    elif isinstance(op, ops.AllReduce):
        steps = fastest_all_reduce(source.size, source.dtype.itemsize, cards, chip).steps
        for number, step in enumerate(steps, 1):
            out = y
            if number < len(steps):
                out = tensor(f"part{number}", placement.scratch(source.dtype, (step.size,)))
            stages.append(ir.Collective(out, x, step.pattern, step.cards, step.spacing, op.kind))
            x = out
    else:
        stages.append(ir.Collective(y, x, "all_gather", cards))
    return draft.launch(stages, op.layer, op.ops)


def with_overlaps(launches: Iterable[Launch]) -> Iterator[Launch]:
    """A product that has nothing to do with the exchange before it need not wait for that."""
    before = None
    for launch in launches:
        yield replace(launch, overlaps=True) if before and _can_overlap(before, launch) else launch
        before = launch


def _can_overlap(before: Launch, launch: Launch) -> bool:
    if not (before.kernel.exchanges and launch.kernel.products) or launch.kernel.listed:
        return False
    clashes = before.written_owners.intersection(launch.owners)
    clashes |= launch.written_owners.intersection(before.owners)
    return before.nest == launch.nest and not clashes
