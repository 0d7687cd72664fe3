"""Puts the kernels of a graph together into a program."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlu_bridges.graph import Graph, Node
from mlu_bridges.schedule.allocation import allocate, owners
from mlu_bridges.schedule.jobs import jobs_of
from mlu_bridges.schedule.kernel import KernelWriter
from mlu_bridges.schedule.placement import place
from mlu_bridges.schedule.search import best_tiling
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa.operands import View
from mlu_sim.isa.program import Buffer, Program
from mlu_sim.trace import Region


def schedule(graph: Graph, chip: Chip) -> Program:
    placement = place(graph)
    jobs, nodes = list(jobs_of(placement, chip)), graph.nodes
    used = {owner for job in jobs for owner in owners(job)}
    constants = [node for node in nodes.values() if node.constant and node.name in used]
    inputs = tuple(_buffer(name, label, nodes[name]) for label, name in graph.inputs.items())
    outputs = tuple(
        _buffer(owner, label, nodes[graph.outputs[label]])
        for label, owner in placement.outputs.items()
    )
    stored = tuple(
        Buffer(node.name, node.kind, node.dtype, tuple(node.shape[axis] for axis in node.layout))
        for node in constants
    )
    named = {buffer.memory for buffer in inputs + outputs + stored}
    sizes = {
        str(n): node.size * node.dtype.itemsize
        for n, node in placement.nodes.items()
        if n not in named
    }
    allocation = allocate(jobs, sizes, chip)

    def addressed(view: View) -> View:
        memory, start = allocation.addresses.get(view.memory, (view.memory, 0))
        return replace(view, memory=str(memory), offset=view.offset + start)

    kernels, fixed = [], {buffer.memory for buffer in stored}
    before: list[Region] = []
    for job in jobs:
        job = replace(job, workload=job.workload.with_views(addressed))
        tiling = best_tiling(job, chip)
        if tiling is None:
            raise Error(
                f"The NRAM or WRAM of {chip.name} is too small for the layer {job.layer!r}."
            )
        writer = KernelWriter(job, tiling, chip, fixed, before)
        kernels.append(writer.write())
        before = [slot.region for slot in writer.slots.values()]
    scratch = allocation.dram_bytes, allocation.gsram_bytes
    data = {str(node.name): _bound(node) for node in constants}
    return Program(chip, inputs, outputs, stored, *scratch, tuple(kernels), data)


def _buffer(memory: str, label: str, node: Node) -> Buffer:
    return Buffer(memory, label, node.dtype, node.shape)


def _bound(node: Node) -> Callable[[], Array]:
    """The constant's values as they lie in DRAM."""
    assert node.constant
    layout, shape = node.layout, tuple(node.shape[axis] for axis in node.layout)

    def lay_out(array: Array) -> Array:
        return np.require(array.transpose(layout), requirements="C")

    return node.constant.derived(("laid out", layout), node.dtype, shape, lay_out).array
