"""Decides which operators share a kernel."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from mlu_bridges import graph as ops
from mlu_bridges.kernel.launch import Launch, Turns
from mlu_bridges.memory.placement import Placement, block_variable, turn_variable
from mlu_bridges.pins import NO_PINS, Pins
from mlu_bridges.select.alternatives import in_parts, on_the_vector_unit
from mlu_bridges.select.attention import attention_kernels
from mlu_bridges.select.exchange_kernels import exchange_kernel
from mlu_bridges.select.matrix_kernels import (
    conv_kernel,
    depthwise_kernels,
    expert_kernel,
    matmul_kernel,
)
from mlu_bridges.select.vector_kernels import (
    domain_of,
    gather_kernel,
    pad_kernel,
    pool_kernel,
    vector_kernel,
)
from mlu_bridges.tiling.search import Tiler
from mlu_sim.chip import Chip

_LONGEST_RUN = 12
# Maps and reductions that work on the same rows, as those of a softmax do.
Run: TypeAlias = list[ops.Map | ops.Reduce]


def kernels_of(placement: Placement, tiler: Tiler, pins: Pins = NO_PINS) -> Iterator[Launch]:
    """In order, with an axis for each of the operator's own."""
    views, work = placement.views, placement.work
    readers = Counter(views[name].memory for op in work for name in set(op.reads))
    readers.update(placement.outputs.values())
    position = 0
    repeats: tuple[Turns, ...] = ()
    while position < len(work):
        run = _leading_run(work[position : position + _LONGEST_RUN], placement)
        launches: Iterable[Launch] = ()
        match work[position]:
            case ops.Enter(out, turns=turns):
                repeats = (Turns(turn_variable(out), turns),)
            case ops.Collect():
                repeats = ()
            case ops.Depthwise() as op:
                launches = depthwise_kernels(op, placement)
            case ops.Map() | ops.Reduce():
                launches = _together_or_apart(run, placement, readers, tiler)
            case op:
                ways = _ways_of(op, placement, tiler.chip)
                # A user's tiles are meant for the plain kernel.
                launches = _fastest(ways[:1] if pins.of(op.layer) else ways, placement, tiler)
        block = placement.blocks.get(work[position].out)
        for launch in map(pins.applied, launches):
            tiler.check_pin(launch)
            yield _in_block(replace(launch, repeats=repeats), block, placement)
        position += max(len(run), 1)


def _in_block(launch: Launch, number: int | None, placement: Placement) -> Launch:
    if number is None:
        return launch
    block = placement.graph.blocks[number]
    turns = Turns(block_variable(number), block.turns)
    return replace(launch, block=turns, by_turn=block.layer_names.get(launch.layer, ()))


def _ways_of(op: ops.Operator, placement: Placement, chip: Chip) -> list[list[Launch]]:
    """The plainest first."""
    if isinstance(op, ops.Attention):
        return attention_kernels(op, placement, chip)
    if isinstance(op, ops.ExpertMatMul):
        return [[expert_kernel(op, placement)]]
    if isinstance(op, ops.Exchange):
        return [[exchange_kernel(op, placement, chip)]]
    plain = _alone(op, placement)
    if not isinstance(op, ops.Product):
        return [[plain]]
    wholes = filter(None, (plain, on_the_vector_unit(plain, chip)))
    ways = (way for whole in wholes for way in ([whole], in_parts(whole, placement, chip)))
    return list(filter(None, ways))


def _fastest(ways: list[list[Launch]], placement: Placement, tiler: Tiler) -> list[Launch]:
    """By estimate, with what passes between kernels taken to be in gsram."""
    if len(ways) == 1:
        return ways[0]
    in_dram = {*placement.graph.inputs.values(), *placement.outputs.values()}

    def cycles(launch: Launch) -> float:
        kernel = launch.kernel_if_near(lambda owner: owner not in in_dram)
        return tiler.estimated_cycles(kernel) + tiler.chip.barrier_cycles

    return min(ways, key=lambda way: sum(map(cycles, way)))


def _alone(op: ops.Operator, placement: Placement) -> Launch:
    match op:
        case ops.Conv():
            return conv_kernel(op, placement)
        case ops.MatMul():
            return matmul_kernel(op, placement)
        case ops.Pool():
            return pool_kernel(op, placement)
        case ops.Pad():
            return pad_kernel(op, placement)
    assert isinstance(op, ops.Gather)
    return gather_kernel(op, placement)


def _leading_run(work: Sequence[ops.Operator], placement: Placement) -> Run:
    run: Run = []
    for op in work:
        if not isinstance(op, ops.Map | ops.Reduce) or (run and not _continues(run, op, placement)):
            break
        run.append(op)
    return run


def _continues(run: Run, op: ops.Map | ops.Reduce, placement: Placement) -> bool:
    if placement.blocks.get(op.out) != placement.blocks.get(run[0].out):
        return False
    views = placement.views
    results = {member.out for member in run}
    owners = {views[name].memory for name in results}
    if any(views[name].memory in owners and name not in results for name in op.reads):
        return False  # it sees a result under other axes
    loaded = {name for member in run for name in member.reads} - results
    if any(views[name].memory == views[op.out].memory for name in loaded):
        return False  # it writes over what is being read, as over the state of a loop
    if results.union(*(member.reads for member in run)).isdisjoint(op.reads):
        return False
    domain = domain_of(run[0], placement)
    axes = next((member.axes for member in run if isinstance(member, ops.Reduce)), None)
    if isinstance(op, ops.Reduce):
        return domain_of(op, placement) == domain and axes in (None, op.axes)
    reduced = tuple(1 if axis in (axes or ()) else size for axis, size in enumerate(domain))
    return domain_of(op, placement) in (domain, reduced)


def _together_or_apart(
    run: Run, placement: Placement, readers: Counter[str], tiler: Tiler
) -> list[Launch]:
    """One kernel keeps whole rows on a core. That is best unless they are long or few."""
    if len(run) == 1:
        return [vector_kernel(run, placement, [run[0].out])]
    inside = Counter(name for op in run for name in set(op.reads))
    stored = [
        op.out
        for op in run
        if placement.views[op.out].memory != op.out or readers[op.out] > inside[op.out]
    ]
    together = vector_kernel(run, placement, stored)
    least = 2 * tiler.chip.sram.latency + tiler.chip.barrier_cycles  # for any kernel
    lead = _cycles_on_chip(together, tiler) - least * len(run)
    apart = []
    for op in run:
        if lead <= 0:
            break
        apart.append(vector_kernel([op], placement, [op.out]))
        lead -= _cycles_on_chip(apart[-1], tiler) - least if lead < math.inf else 0
    return [together] if lead <= 0 else apart


def _cycles_on_chip(launch: Launch, tiler: Tiler) -> float:
    kernel = launch.kernel.with_in_gsram(launch.addresses)
    return tiler.estimated_cycles(kernel) + tiler.chip.barrier_cycles
