"""Puts the operators of each block side by side, with what no turn changes ahead of them."""

from dataclasses import replace

from mlu_bridges.graph.ir import Graph
from mlu_bridges.graph.operators import Carry, Leave
from mlu_sim.isa.notation import Name

# A block's operators come in this order.
_BEFORE, _CARRIES, _BODY, _LEAVES = range(4)


def hoist_invariants(graph: Graph) -> Graph:
    if not graph.blocks:
        return graph
    places: dict[Name, tuple[int, int]] = {}
    following = 0  # the first block that has not been left
    for op in graph.operators:
        if isinstance(op, Leave):
            places[op.out] = op.block, _LEAVES
            following = op.block + 1
        elif op.out in graph.in_blocks:
            places[op.out] = graph.in_blocks[op.out], _CARRIES if isinstance(op, Carry) else _BODY
        else:
            places[op.out] = following, _BEFORE
    return replace(graph, operators=tuple(sorted(graph.operators, key=lambda op: places[op.out])))
