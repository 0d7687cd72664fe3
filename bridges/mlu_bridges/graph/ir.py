"""The MLU graph: the operators of one subgraph, which run as one fused op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mlu_bridges.graph.operators import Carry, Leave, Node, Operator, Pool, Product, Reduce
from mlu_sim.dtypes import INT64, DType, sum_type
from mlu_sim.formula import register_of
from mlu_sim.isa.notation import Name


@dataclass(frozen=True)
class Parameter:
    """A number that each run of the program gives, from `low` to `high`."""

    name: Name
    low: int
    high: int


@dataclass(frozen=True)
class Block:
    """Layers that repeat. The graph has the first turn's, and this has all their names."""

    turns: int
    # Each entry has a name for each turn.
    layers: tuple[tuple[str, ...], ...] = ()
    ports: tuple[tuple[str, ...], ...] = ()  # the labels of inputs and outputs

    @cached_property
    def layer_names(self) -> dict[str, tuple[str, ...]]:
        return {names[0]: names for names in self.layers}

    @cached_property
    def labels(self) -> dict[str, tuple[str, ...]]:
        return {labels[0]: labels for labels in self.ports}


@dataclass(frozen=True)
class Graph:
    """Operators are in an order in which they can run. Inputs and outputs are row-major."""

    nodes: Mapping[Name, Node]
    inputs: Mapping[str, Name]  # by the user's name for them, as are the outputs
    outputs: Mapping[str, Name]
    operators: tuple[Operator, ...]
    blocks: tuple[Block, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    cards: int = 1  # that run it together

    @cached_property
    def in_blocks(self) -> dict[Name, int]:
        """The block of each node that differs from turn to turn."""
        if not self.blocks:
            return {}
        found = {name: node.block for name, node in self.nodes.items() if node.block is not None}
        for operator in self.operators:
            if isinstance(operator, Carry):
                found[operator.out] = operator.block
            elif not isinstance(operator, Leave):
                for name in found.keys() & operator.reads:
                    found[operator.out] = found[name]
        return found

    @cached_property
    def layers_by_turn(self) -> dict[str, tuple[str, ...]]:
        """For each layer in the body of a block, its name in each turn."""
        return {name: own for block in self.blocks for name, own in block.layer_names.items()}

    def labels_by_turn(self, label: str) -> tuple[str, ...]:
        """What an input or an output is called in each turn of its block, or just its label."""
        return next((own.labels[label] for own in self.blocks if label in own.labels), (label,))

    def __hash__(self) -> int:
        return hash((tuple(self.nodes.values()), self.operators))

    def users(self) -> defaultdict[Name, set[Name | None]]:
        """For each node, the results of the operators that read it, and None if it is an output."""
        found: defaultdict[Name, set[Name | None]] = defaultdict(set)
        for operator in self.operators:
            for name in operator.reads:
                found[name].add(operator.out)
        for name in self.outputs.values():
            found[name].add(None)
        return found

    def sum_type(self, operator: Operator) -> DType:
        """The type in which an operator accumulates."""
        if isinstance(operator, Product) and operator.most_terms:
            return INT64
        if isinstance(operator, Product):
            w = operator.wide_type or self.nodes[operator.w].dtype
            return sum_type(self.nodes[operator.x].dtype, w)
        if isinstance(operator, Reduce):
            return operator.formula.result_register([self.nodes[n].dtype for n in operator.inputs])
        assert isinstance(operator, Pool)
        return register_of(self.nodes[operator.x].dtype)

    def with_operators(self, operators: Iterable[Operator]) -> Graph:
        """With only the operators and nodes that the outputs need."""
        kept = live(list(operators), self.outputs.values())
        used = {name for op in kept for name in (op.out, *op.reads)} | set(self.inputs.values())
        nodes = {name: node for name, node in self.nodes.items() if name in used}
        return replace(self, nodes=nodes, operators=tuple(kept))


def live(operators: Sequence[Operator], needed: Iterable[Name]) -> list[Operator]:
    wanted = set(needed)
    kept = []
    for operator in reversed(operators):
        if operator.out in wanted:
            wanted.update(operator.reads)
            kept.append(operator)
    return kept[::-1]


def extract(
    nodes: Mapping[Name, Node],
    operators: Sequence[Operator],
    inputs: Mapping[str, Name],
    outputs: Mapping[str, Name],
) -> Graph:
    """Some operators as a graph of their own. Names are given afresh, so equal parts are equal."""
    names: dict[Name, Name] = {}

    def rename(name: Name) -> Name:
        return names.setdefault(name, Name(f"{nodes[name].kind[0]}{len(names)}"))

    inputs = {label: rename(name) for label, name in inputs.items()}
    renamed = tuple(operator.renamed(rename) for operator in operators)
    outputs = {label: rename(name) for label, name in outputs.items()}
    own = {new: replace(nodes[old], name=new) for old, new in names.items()}
    return Graph(own, inputs, outputs, renamed)
