"""Puts the kernels of a graph together into a program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.cross_layer.chunking import in_chunks
from mlu_bridges.cross_layer.prefetching import Prefetcher
from mlu_bridges.graph import Graph
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.kernel.spec import fault_in
from mlu_bridges.kernel.templates import template_of
from mlu_bridges.lowering.program import lower
from mlu_bridges.memory.allocation import Allocation, Life, Scratch, allocate
from mlu_bridges.memory.declarations import declare
from mlu_bridges.memory.placement import place
from mlu_bridges.select.kernels import kernels_of
from mlu_bridges.tiling.cache import notebook_for
from mlu_bridges.tiling.search import best_choice, scheduled
from mlu_bridges.tiling.tile import cores_used
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.isa.operands import GSRAM
from mlu_sim.isa.program import Program


class Schedule(NamedTuple):
    launches: Sequence[Launch]  # the last form of each kernel before its addresses and waits
    program: Program


def schedule(graph: Graph, card: Chip, grouping: bool, states: Mapping[str, str]) -> Schedule:
    chip = _part_in_use(card, graph)
    placement = place(graph, states)
    launches = list(kernels_of(placement, chip))
    declared = declare(graph, placement, {owner for own in launches for owner in own.owners})
    if grouping:
        launches, lives = in_chunks(launches, placement.nodes, declared.memories, chip)
    else:
        lives = Scratch(launches, placement.nodes, declared.memories).lives()
    allocation = allocate(lives, chip)
    launches = [_placed(own, allocation) for own in _with_residents(launches, lives, allocation)]
    prefetches = Prefetcher(chip)
    checked = set()
    for turn, launch in enumerate(launches):
        tiled = _tiled(launch, chip)
        if (template := template_of(launch.kernel)) not in checked:
            checked.add(template)
            _check(tiled)
        launches[turn] = prefetches.add(launch.kernel, tiled) if grouping else tiled
    notebook_for(chip).save()
    program = Program(
        card,
        declared.inputs,
        declared.outputs,
        declared.constants,
        allocation.dram_bytes,
        allocation.gsram_bytes,
        lower(launches, chip, prefetches.found),
        declared.data,
    )
    return Schedule(launches, program)


def _part_in_use(chip: Chip, graph: Graph) -> Chip:
    """With whole items, the fewest clusters that finish the batch as soon as all would."""
    if not chip.compiler.whole_items:
        return chip
    inputs = (graph.nodes[name] for name in graph.inputs.values())
    items = max((node.shape[0] for node in inputs if node.rank > 1), default=1)
    return chip.model_copy(update={"clusters": int(cores_used(max(items, 1), chip.clusters))})


def _with_residents(
    launches: Sequence[Launch], lives: Sequence[Life], allocation: Allocation
) -> Iterator[Launch]:
    starts = {life.owner: life.turns.start for life in lives}
    taken = np.zeros(max((life.turns.stop for life in lives), default=0) + 1, np.int64)
    for life in lives:
        if allocation.addresses[life.owner].memory == GSRAM:
            taken[life.turns.start : life.turns.stop] += life.size
    turn = 0
    for launch in launches:
        turn = max([turn, *(starts.get(owner, 0) for owner in launch.owners)])
        yield replace(launch, resident_bytes=int(taken[turn]))


def _placed(launch: Launch, allocation: Allocation) -> Launch:
    addresses = {}
    for name, (owner, offset) in launch.addresses.items():
        memory, start = allocation.addresses.get(owner, Address(str(owner), 0))
        addresses[name] = Address(memory, start + offset)
    tensors = [
        replace(tensor, memory="gsram") if addresses[tensor.name].memory == GSRAM else tensor
        for tensor in launch.kernel.tensors
    ]
    return replace(
        launch, kernel=collapse(launch.kernel.with_tensors(tensors)), addresses=addresses
    )


def _tiled(launch: Launch, chip: Chip) -> Launch:
    choice = best_choice(launch.kernel, chip)
    if choice is None:
        raise Error(f"The NRAM or WRAM of {chip.name} is too small for the layer {launch.layer!r}.")
    return replace(launch, kernel=scheduled(launch.kernel, choice.tiling))


def _check(launch: Launch) -> None:
    if fault := fault_in(launch.kernel):
        raise AssertionError(f"The kernel of {launch.layer!r} is illegal: {fault}")
