"""Running sums and products. A long axis is done in blocks, whose totals are run in turn."""

from mlu_bridges.builder import Builder, neutral
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, axis_of, bridge, constant
from mlu_sim.formula import Term, apply
from mlu_sim.isa import Reduction
from mlu_sim.isa.index import ceil_div

_BLOCK = 32


def running_totals(graph: Builder, kind: Reduction, x: Node, axis: int, exclusive: bool) -> Node:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if length <= _BLOCK:
        return graph.reshape(_by_pairs(graph, kind, x, axis, exclusive), x.shape)
    blocks = ceil_div(length, _BLOCK)
    padding = [(blocks * _BLOCK - length) * (i == axis) for i in range(x.rank)]
    padded = graph.pad(x, [0] * x.rank, padding, neutral(kind, x.dtype))
    in_blocks = graph.reshape(padded, (*before, blocks, _BLOCK, *after))
    totals = graph.reduce(kind, in_blocks, [axis + 1])
    earlier = running_totals(graph, kind, totals, axis, exclusive=True)
    within = _by_pairs(graph, kind, in_blocks, axis + 1, exclusive)
    earlier = graph.reshape(earlier, (*before, blocks, 1, 1, *after))
    joined = graph.map(lambda a, b: apply(kind, a, b), earlier, within)
    return graph.slice(graph.reshape(joined, padded.shape), {axis: range(length)})


def _by_pairs(graph: Builder, kind: Reduction, x: Node, axis: int, exclusive: bool) -> Node:
    """With one more axis, of size 1, ahead of that one."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    nothing = neutral(kind, x.dtype)

    def if_earlier(value: Term, own: Term, target: Term) -> Term:
        return apply("select", own < target if exclusive else own <= target, value, nothing)

    pairs = (*before, length, length, *after)
    terms = graph.reshape(x, (*before, length, 1, *after))
    places = graph.iota(pairs, axis), graph.iota(pairs, axis + 1)
    return graph.reduce(kind, graph.map(if_earlier, terms, *places), [axis])


@bridge("CumSum", "CumProd", needs=[constant("The axis", 1)])
def running(graph: Builder, op: Op) -> Node:
    x = op[0]
    if not x.size:
        return x
    axis = axis_of(int(op.constant(1).item()), x.rank)
    order = {axis: range(x.shape[axis])[:: -1 if op.get("reverse") else 1]}
    kind: Reduction = "add" if op.type == "CumSum" else "mul"
    totals = running_totals(graph, kind, graph.slice(x, order), axis, bool(op.get("exclusive")))
    return graph.slice(graph.cast(totals, x.dtype), order)
