"""Computes once what several operators compute alike, such as one tensor's int8 form."""

from collections.abc import Hashable

from mlu_bridges.graph import Graph, Operator
from mlu_sim.formula import Formula
from mlu_sim.isa.notation import Name

_NO_PART_OF_THE_WORK = ("out", "layer", "ops")


def merge_repeats(graph: Graph) -> Graph:
    first: dict[Hashable, Name] = {}
    twins: dict[Name, Name] = {}
    kept = []
    outputs = set(graph.outputs.values())
    for operator in graph.operators:
        if not twins.keys().isdisjoint(operator.reads):
            operator = operator.renamed(lambda name: twins.get(name, name))
        out = graph.nodes[operator.out]
        key = _work_of(operator), out.dtype, out.shape
        if key in first and operator.out not in outputs:
            twins[operator.out] = first[key]
        else:
            first[key] = operator.out
            kept.append(operator)
    return graph.with_operators(kept)


def _work_of(operator: Operator) -> Hashable:
    """As text, since 0.0 equals -0.0 and 1 equals 1.0. Formulas tell those apart themselves."""
    values = (value for key, value in operator.settings.items() if key not in _NO_PART_OF_THE_WORK)
    fields = tuple(value if isinstance(value, Formula) else repr(value) for value in values)
    return type(operator).__name__, fields
