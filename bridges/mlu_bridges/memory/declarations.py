"""The memories that a program declares: its inputs, outputs and constants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mlu_bridges.graph import Depthwise, Graph, Layout, Node, Send
from mlu_bridges.graph.constants import Constant
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.allocation import Allocation
from mlu_bridges.memory.placement import Placement, block_variable
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.program import Buffer, Kernel, Parameter, Program, Repeat, Stack


@dataclass
class Declarations:
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    constants: list[Buffer] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    data: dict[str, Callable[[], Array]] = field(default_factory=dict)
    dealt_data: dict[str, Callable[[int], Array]] = field(default_factory=dict)
    cards: int = 1

    @property
    def memories(self) -> set[str]:
        buffers = self.inputs + self.outputs + self.constants
        return {buffer.memory for buffer in buffers} | {stack.memory for stack in self.stacks}

    def by_turn(self, buffer: Buffer, block: int | None, names: Sequence[str]) -> list[Buffer]:
        """In a block it becomes a stack, whose members have these names."""
        if block is None:
            return [buffer]
        memories = tuple(f"{buffer.memory}_{turn}" for turn in range(len(names)))
        self.stacks.append(Stack(buffer.memory, block_variable(block), memories))
        members = zip(memories, names, strict=True)
        _, _, *alike = vars(buffer).values()
        return [Buffer(memory, name, *alike) for memory, name in members]

    def program(
        self, chip: Chip, allocation: Allocation, body: tuple[Kernel | Repeat, ...]
    ) -> Program:
        buffers = tuple(self.inputs), tuple(self.outputs), tuple(self.constants)
        scratch = allocation.dram_bytes, allocation.gsram_bytes
        stacks, parameters = tuple(self.stacks), tuple(self.parameters)
        several = self.cards, self.dealt_data
        return Program(chip, *buffers, *scratch, body, self.data, stacks, parameters, *several)


def declare(placement: Placement, launches: Sequence[Launch]) -> Declarations:
    """Of the constants, only those that are used."""
    graph, declared = placement.graph, Declarations(cards=placement.graph.cards)
    declared.parameters = [Parameter(p.name, p.low, p.high, p.high) for p in graph.parameters]
    for label, name in graph.inputs.items():
        if placement.views[name].memory == name:  # or else it lies in an output that is kept
            buffer, labels = _buffer(name, label, graph.nodes[name]), graph.labels_by_turn(label)
            declared.inputs += declared.by_turn(buffer, graph.nodes[name].block, labels)
    sent = {op.out for op in graph.operators if isinstance(op, Send)}
    for label, owner in placement.outputs.items():
        name, labels = graph.outputs[label], graph.labels_by_turn(label)
        buffer = replace(_buffer(owner, label, graph.nodes[name]), remote=name in sent)
        if append := placement.kept.get(owner):
            filled = append.filled * (buffer.bytes // buffer.shape[append.axis])
            buffer = replace(buffer, useful_bytes=filled, kept=True)
        declared.outputs += declared.by_turn(buffer, graph.in_blocks.get(name), labels)

    used = {owner for launch in launches for owner in launch.owners}
    shifted = (op for op in graph.operators if isinstance(op, Depthwise))
    useful = {op.w: _unshifted_bytes(op, graph) for op in shifted}
    for node in graph.nodes.values():
        if node.constant and node.name in used:
            stored = node.constant.laid_out(node.layout)
            if node.panel:
                stored = _in_panels(node.constant, node.layout, node.panel)
                useful[node.name] = node.size * node.dtype.itemsize
            buffer = Buffer(node.name, node.kind, node.dtype, stored.shape, useful.get(node.name))
            buffer = replace(buffer, dealt=bool(stored.cards))
            members = declared.by_turn(buffer, node.block, [node.kind] * stored.turns)
            declared.constants += members
            for turn, member in enumerate(members):
                data = declared.dealt_data if stored.cards else declared.data
                data[str(member.memory)] = partial(_values, stored, turn)
    return declared


def _in_panels(constant: Constant, layout: Layout, width: int) -> Constant:
    *outer, columns = (constant.shape[axis] for axis in layout)
    count = ceil_div(columns, width)

    def cut(array: Array) -> Array:
        padded = np.pad(array.transpose(layout), [*[(0, 0)] * len(outer), (0, -columns % width)])
        return np.ascontiguousarray(np.moveaxis(padded.reshape(*outer, count, width), -2, 0))

    return constant.derived(("panels", layout, width), constant.dtype, (count, *outer, width), cut)


def _values(constant: Constant, turn: int, card: int = 0) -> Array:
    return constant.in_turn(turn).on_card(card).array()


def _buffer(memory: str, label: str, node: Node) -> Buffer:
    return Buffer(memory, label, node.dtype, node.shape, dealt=node.dealt, remote=node.remote)


def _unshifted_bytes(op: Depthwise, graph: Graph) -> int:
    w = graph.nodes[op.w]
    channels, shifts, *taps, span = w.shape
    width = span - (shifts - 1) * op.strides[-1]
    return channels * math.prod(taps) * width * w.dtype.itemsize
