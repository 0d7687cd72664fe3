"""Cuts a block into shorter ones that follow each other, so that stages can share its turns."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlu_bridges import graph as ops
from mlu_bridges.graph import Block, Graph, Node, Operator
from mlu_bridges.graph.stacks import in_turns
from mlu_sim.isa.notation import Name


def with_blocks_cut(graph: Graph, cuts: Mapping[int, Sequence[int]]) -> Graph:
    """`cuts` has the turns at which a block starts anew. Invariants have been hoisted."""
    cutter = _Cutter(graph)
    for number, group in itertools.groupby(graph.operators, lambda op: block_of(op, graph)):
        if number is None:
            cutter.operators += group
            continue
        body, edges = list(group), [0, *cuts.get(number, ()), graph.blocks[number].turns]
        carried: dict[Name, Name] = {}
        for first, stop in itertools.pairwise(edges):
            carried = cutter.add(number, body, range(first, stop), carried)
    cut = Graph(cutter.nodes, cutter.inputs, cutter.outputs, (), tuple(cutter.blocks))
    return replace(cut, parameters=graph.parameters).with_operators(cutter.operators)


def name_from(name: Name, turn: int) -> Name:
    """What a node of a block is called in the part that starts with this turn."""
    return Name(f"{name}_from{turn}")


def block_of(op: Operator, graph: Graph) -> int | None:
    return op.block if isinstance(op, ops.Leave) else graph.in_blocks.get(op.out)


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = {name: own for name, own in graph.nodes.items() if name not in graph.in_blocks}
        self.inputs, self.outputs = (
            {label: name for label, name in side.items() if name not in graph.in_blocks}
            for side in (graph.inputs, graph.outputs)
        )
        self.operators: list[Operator] = []
        self.blocks: list[Block] = []

    def add(
        self, number: int, body: Sequence[Operator], turns: range, initials: Mapping[Name, Name]
    ) -> dict[Name, Name]:
        """Some turns of a block as one of their own. Gives what each carry is after them."""
        graph, block, new = self.graph, self.graph.blocks[number], len(self.blocks)
        own = [name for name, owner in graph.in_blocks.items() if owner == number]
        names = {name: name_from(name, turns.start) for name in own}
        self.nodes |= {names[name]: _in(graph.nodes[name], names[name], turns, new) for name in own}
        for old_ports, ports in ((graph.inputs, self.inputs), (graph.outputs, self.outputs)):
            by_turn = ((label, name) for label, name in old_ports.items() if name in names)
            ports |= {block.labels[label][turns.start]: names[name] for label, name in by_turn}

        def moved(op: Operator) -> Operator:
            layer = block.layer_names.get(op.layer, [op.layer] * block.turns)[turns.start]
            op = replace(op.renamed(lambda name: names.get(name, name)), layer=layer)
            return replace(op, block=new) if isinstance(op, ops.Carry | ops.Leave) else op

        leaves = [op for op in body if isinstance(op, ops.Leave)]
        for op in body[: -len(leaves)]:
            if isinstance(op, ops.Carry):
                op = replace(op, initial=initials.get(op.out, op.initial))
            self.operators.append(moved(op))
        cut = slice(turns.start, turns.stop)
        layers, labels = (tuple(each[cut] for each in part) for part in (block.layers, block.ports))
        self.blocks.append(Block(len(turns), layers, labels))
        if turns.stop == block.turns:
            self.operators += map(moved, leaves)
            return {}
        leave = leaves[0]
        passed = {carry: Name(f"{carry}_at{turns.stop}") for carry in leave.carries}
        for (carry, name), following in zip(passed.items(), leave.nexts, strict=True):
            self.nodes[name] = replace(graph.nodes[carry], name=name)
            last = moved(replace(leave, out=name, x=following))
            maker = next((op for op in body if op.out == following), leave)
            layer = block.layer_names.get(maker.layer, [maker.layer] * block.turns)[turns.stop - 1]
            self.operators.append(replace(last, layer=layer))
        return passed


def _in(node: Node, name: Name, turns: range, block: int) -> Node:
    constant = node.constant and in_turns(node.constant, turns)
    return replace(node, name=name, constant=constant, block=None if node.block is None else block)
