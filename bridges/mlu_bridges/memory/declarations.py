"""The memories that a program declares: its inputs, outputs and constants."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlu_bridges.graph import Depthwise, Graph, Layout, Node
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.allocation import Allocation
from mlu_bridges.memory.placement import Placement
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, Shape
from mlu_sim.isa.program import Buffer, Kernel, Program, Repeat


class Declarations(NamedTuple):
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    data: Mapping[str, Callable[[], Array]]

    @property
    def memories(self) -> set[str]:
        return {buffer.memory for buffer in self.inputs + self.outputs + self.constants}

    def program(
        self, chip: Chip, allocation: Allocation, body: tuple[Kernel | Repeat, ...]
    ) -> Program:
        scratch = allocation.dram_bytes, allocation.gsram_bytes
        return Program(chip, self.inputs, self.outputs, self.constants, *scratch, body, self.data)


def declare(graph: Graph, placement: Placement, launches: Sequence[Launch]) -> Declarations:
    """Of the constants, only those that are used."""
    used = {owner for launch in launches for owner in launch.owners}
    nodes = graph.nodes
    inputs = tuple(
        _buffer(name, label, nodes[name])
        for label, name in graph.inputs.items()
        if placement.views[name].memory == name  # or else it lies in an output that is kept
    )
    outputs = tuple(
        _buffer(owner, label, nodes[graph.outputs[label]], placement.kept.get(owner))
        for label, owner in placement.outputs.items()
    )
    shifted = (op for op in graph.operators if isinstance(op, Depthwise))
    useful = {op.w: _unshifted_bytes(op, graph) for op in shifted}
    stored = [node for node in nodes.values() if node.constant and node.name in used]
    constants = tuple(
        Buffer(node.name, node.kind, node.dtype, _stored_shape(node), useful.get(node.name))
        for node in stored
    )
    data = {
        str(node.name): node.constant.laid_out(node.layout).array
        for node in stored
        if node.constant
    }
    return Declarations(inputs, outputs, constants, data)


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
