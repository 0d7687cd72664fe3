"""Reductions, and the searches that are made of them."""

from collections.abc import Callable
from typing import NamedTuple

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, axis_of, bridge, require, valid
from mlu_sim.dtypes import BOOL, INT32, INT64, is_float
from mlu_sim.formula import Term, apply, register_of
from mlu_sim.isa import Reduction


class _Recipe(NamedTuple):
    kind: Reduction
    before: Callable[[Term], Term] | None = None
    after: Callable[[Term], Term] | None = None


_REDUCTIONS = {
    "ReduceSum": _Recipe("add"),
    "ReduceMean": _Recipe("add"),
    "ReduceProd": _Recipe("mul"),
    "ReduceMax": _Recipe("max"),
    "ReduceMin": _Recipe("min"),
    "ReduceL1": _Recipe("add", abs),
    "ReduceL2": _Recipe("add", lambda x: x * x, lambda total: apply("sqrt", total)),
    "ReduceSumSquare": _Recipe("add", lambda x: x * x),
    "ReduceLogSum": _Recipe("add", None, lambda total: apply("log", total)),
}


def _without(graph: Builder, op: Op, x: Node, axes: list[int]) -> Node:
    if op.get("keepdims", 1):
        return x
    return graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@bridge(*_REDUCTIONS)
def reduce(graph: Builder, op: Op) -> Node:
    x, (kind, before, after) = op[0], _REDUCTIONS[op.type]
    everything = [] if op.get("noop_with_empty_axes") else range(x.rank)
    axes = [axis_of(a, x.rank) for a in op.ints("axes", 1, "The axes are constant.") or everything]
    y = graph.cast(x, INT32) if x.dtype == BOOL else x
    y = graph.map(before, y, dtype=register_of(y.dtype)) if before else y
    y = graph.mean(y, axes) if op.type == "ReduceMean" else graph.reduce(kind, y, axes)
    y = graph.map(after, y, dtype=x.dtype) if after else graph.cast(y, x.dtype)
    return _without(graph, op, y, axes)


@bridge("ArgMax", "ArgMin")
def arg_extreme(graph: Builder, op: Op) -> Node:
    x, axis, last = op[0], axis_of(op.get("axis", 0), op[0].rank), op.get("select_last_index")
    best = graph.reduce("max" if op.type == "ArgMax" else "min", x, [axis])

    def candidate(x: Term, best: Term, position: Term) -> Term:
        found = x.equals(best) | ~x.equals(x)  # a NaN wins, as in NumPy
        return apply("select", found, position, -1 if last else op[0].shape[axis])

    positions = graph.map(candidate, x, best, graph.iota(x.shape, axis), dtype=INT32)
    chosen = graph.reduce("max" if last else "min", positions, [axis])
    return _without(graph, op, graph.cast(chosen, INT64), [axis])


@bridge("TopK")
def top_k(graph: Builder, op: Op) -> list[Node]:
    """Ranks each element by counting those that beat it."""
    x, axis = op[0], axis_of(op.get("axis", -1), op[0].rank)
    k = op.get("k") if op.version < 10 else int(op.constant(1, "K is a constant.").item())
    length, (before, after) = x.shape[axis], (x.shape[:axis], x.shape[axis + 1 :])
    valid(0 <= k <= length, f"K is {k}, and the axis has {length} elements.")
    require(x.size * length <= 1 << 28, "The input's size times the axis's length is at most 2^28.")
    rivals, own = (
        graph.reshape(x, (*before, *pair, *after)) for pair in ((length, 1), (1, length))
    )
    rival_at, own_at = graph.iota(rivals.shape, axis), graph.iota(own.shape, axis + 1)

    def beats(a: Term, b: Term, a_at: Term, b_at: Term) -> Term:
        if not op.get("largest", 1):
            a, b = b, a
        wins, ties = a > b, a.equals(b)
        if is_float(x.dtype):  # a NaN is the largest
            wins, ties = wins | ~a.equals(a) & b.equals(b), ties | ~(a.equals(a) | b.equals(b))
        return wins | ties & (a_at < b_at)

    ranks = graph.reduce(
        "add", graph.map(beats, rivals, own, rival_at, own_at, dtype=INT32), [axis]
    )
    places = graph.iota((*before, k, 1, *after), axis)
    hits = graph.map(
        lambda rank, place, at: apply("select", rank.equals(place), at, 0), ranks, places, own_at
    )
    indices = graph.reshape(graph.reduce("add", hits, [axis + 1]), (*before, k, *after))
    return [graph.gather_along(x, indices, axis), graph.cast(indices, INT64)]
