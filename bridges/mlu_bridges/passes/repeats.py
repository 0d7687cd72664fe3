"""Computes once what several operators compute alike, such as one tensor's int8 form."""

from dataclasses import replace

from mlu_bridges.graph import Graph
from mlu_sim.isa.notation import Name


def merge_repeats(graph: Graph) -> Graph:
    first: dict[str, Name] = {}
    twins: dict[Name, Name] = {}
    kept = []
    outputs = set(graph.outputs.values())
    for original in graph.operators:
        operator = original.renamed(lambda name: twins.get(name, name))
        out = graph.nodes[operator.out]
        # As text, since 0.0 equals -0.0 and 1 equals 1.0.
        key = f"{replace(operator, out=Name(), layer='', ops=())}{out.dtype.char}{out.shape}"
        if key in first and operator.out not in outputs:
            twins[operator.out] = first[key]
        else:
            first[key] = operator.out
            kept.append(operator)
    return graph.with_operators(kept)
