"""Puts the kernels of a graph together into a program."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.graph import Depthwise, Graph, Layout, Node
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.kernel.spec import fault_in
from mlu_bridges.lowering.program import lower
from mlu_bridges.schedule.across_layers import in_chunks
from mlu_bridges.schedule.allocate import Allocation, Scratch, allocate
from mlu_bridges.schedule.holds import Holds
from mlu_bridges.schedule.kernels import kernels_of
from mlu_bridges.schedule.placement import place
from mlu_bridges.schedule.search import best_choice, scheduled
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, Shape
from mlu_sim.errors import Error
from mlu_sim.isa.operands import GSRAM
from mlu_sim.isa.program import Buffer, Program


class Schedule(NamedTuple):
    launches: Sequence[Launch]  # the last form of each kernel before its addresses and waits
    program: Program


def schedule(graph: Graph, chip: Chip, grouping: bool, states: Mapping[str, str]) -> Schedule:
    placement = place(graph, states)
    nodes = graph.nodes
    launches = list(kernels_of(placement, chip))
    used = {address.memory for launch in launches for address in launch.addresses.values()}
    constants = [node for node in nodes.values() if node.constant and node.name in used]
    inputs = tuple(
        _buffer(name, label, nodes[name])
        for label, name in graph.inputs.items()
        if placement.views[name].memory == name
    )
    outputs = tuple(
        _buffer(owner, label, nodes[graph.outputs[label]], placement.kept.get(owner))
        for label, owner in placement.outputs.items()
    )
    useful = {
        op.w: _unshifted_bytes(op, graph) for op in graph.operators if isinstance(op, Depthwise)
    }
    stored = tuple(
        Buffer(node.name, node.kind, node.dtype, _stored_shape(node), useful.get(node.name))
        for node in constants
    )
    declared = {buffer.memory for buffer in inputs + outputs + stored}
    if grouping:
        launches, lives = in_chunks(launches, placement.nodes, declared, chip)
    else:
        lives = Scratch(launches, placement.nodes, declared).lives()
    allocation = allocate(lives, chip)
    launches = [_placed(launch, allocation) for launch in launches]
    holds = Holds(chip)
    for turn, launch in enumerate(launches):
        tiled = _tiled(launch, chip)
        launches[turn] = holds.add(launch.kernel, tiled) if grouping else tiled
    sizes = allocation.dram_bytes, allocation.gsram_bytes
    data = {str(node.name): _bound(node) for node in constants}
    program = Program(
        chip, inputs, outputs, stored, *sizes, lower(launches, chip, holds.found), data
    )
    return Schedule(launches, program)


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
    kernel = scheduled(launch.kernel, choice.tiling)
    if fault := fault_in(kernel):
        raise AssertionError(f"The kernel of {launch.layer!r} is illegal: {fault}")
    return replace(launch, kernel=kernel)


def _buffer(memory: str, label: str, node: Node, kept: Layout | None = None) -> Buffer:
    shape = _stored_shape(replace(node, layout=kept)) if kept else node.shape
    return Buffer(memory, label, node.dtype, shape, kept=bool(kept))


def _stored_shape(node: Node) -> Shape:
    return tuple(node.shape[axis] for axis in node.layout)


def _unshifted_bytes(op: Depthwise, graph: Graph) -> int:
    w = graph.nodes[op.w]
    channels, shifts, *taps, span = w.shape
    width = span - (shifts - 1) * op.strides[-1]
    return channels * math.prod(taps) * width * w.dtype.itemsize


def _bound(node: Node) -> Callable[[], Array]:
    """The constant's values as they lie in DRAM."""
    assert node.constant
    layout = node.layout
    shape = _stored_shape(node)

    def lay_out(array: Array) -> Array:
        return np.require(array.transpose(layout), requirements="C")

    return node.constant.derived(("laid out", layout), node.dtype, shape, lay_out).array
