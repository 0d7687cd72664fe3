"""Gives a scale followed by an add the instruction that the chip has for it."""

from dataclasses import replace

from mlu_bridges.graph import Graph, Map, Operator
from mlu_sim.conversion import Axpy
from mlu_sim.dtypes import is_float
from mlu_sim.formula import Formula, Ref, Step


def find_axpy(graph: Graph) -> Graph:
    def rewrite(op: Operator) -> Operator:
        if not (
            isinstance(op, Map) and all(is_float(graph.nodes[name].dtype) for name in op.inputs)
        ):
            return op
        match op.function:
            case Formula(2, (Step("mul", (Ref(x), float(alpha))), Step("add", addends))) if set(
                addends
            ) == {Ref(2), Ref(1 - x)}:
                return replace(op, inputs=(op.inputs[x], op.inputs[1 - x]), function=Axpy(alpha))
        return op

    return replace(graph, operators=tuple(map(rewrite, graph.operators)))
