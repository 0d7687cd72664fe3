"""Applies small rules to each operator of a graph, in order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from mlu_bridges.graph import Graph, Map, Node, Operator, row_major
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import Array, DType, Shape
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.notation import Name


class Rewriter:
    """What a rule sees: the nodes, and the operators that have been rewritten so far."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = dict(graph.nodes)
        self.producers: dict[Name, Operator] = {}

    def tensor(self, dtype: DType, shape: Shape) -> Name:
        """A new node, for an operator that the rule returns."""
        number = len(self.nodes)
        while (name := Name(f"n{number}")) in self.nodes:
            number *= 2
        self.nodes[name] = Node("tensor", name, dtype, shape, row_major(len(shape)))
        return name

    def const(self, array: Array) -> Name:
        name = self.tensor(array.dtype, array.shape)
        self.nodes[name] = replace(self.nodes[name], kind="const", constant=Constant.of(array))
        return name

    def variant_of(self, node: Node, constant: Constant) -> Name:
        """A new node for other values, which change from turn to turn as those of `node` do."""
        name = self.tensor(constant.dtype, constant.shape)
        fresh = self.nodes[name]
        self.nodes[name] = replace(fresh, kind="const", constant=constant, block=node.block)
        return name

    def values(self, name: Name) -> Array:
        constant = self.nodes[name].constant
        assert constant
        return constant.array()


# Gives the operators that take one's place, or a node that equals its result, or None.
Rule: TypeAlias = Callable[[Rewriter, Operator], Sequence[Operator] | Name | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """What a rule returns is offered to the rules again."""
    rewriter = Rewriter(graph)
    outputs = set(graph.outputs.values())
    twins: dict[Name, Name] = {}
    pending = list(reversed(graph.operators))
    while pending:
        operator = pending.pop()
        if not twins.keys().isdisjoint(operator.reads):
            operator = operator.renamed(lambda name: twins.get(name, name))
        match next(filter(None, (rule(rewriter, operator) for rule in rules)), None):
            case None:
                rewriter.producers[operator.out] = operator
            case Name() as twin if operator.out in outputs:  # which keeps its name
                rewriter.producers[operator.out] = Map(
                    operator.out, (twin,), IDENTITY, **operator.origin
                )
            case Name() as twin:
                twins[operator.out] = twin
            case replacements:
                pending += reversed(replacements)
    return replace(graph, nodes=rewriter.nodes).with_operators(rewriter.producers.values())
