"""TopK by comparing all pairs, once a long axis has been narrowed down.

The best k elements all lie in the k runs whose own best are best. A large k is sorted instead.
"""

import math

from mlu_bridges.builder import Builder
from mlu_bridges.converters.sorting import best_positions
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, axis_of, bridge, constant, valid
from mlu_sim.dtypes import INT32, INT64, is_float, value_range
from mlu_sim.formula import Term, apply
from mlu_sim.isa.index import ceil_div

_CHEAP_PAIRS = 1 << 13  # for each core; so few take less time than the kernels that narrow down
_MOST_PAIRS = 1 << 21  # beyond these, the many small kernels of a sorting network take less time


def _longest_ranked(k: int) -> int:
    return max(4 * k, 64)


def _are_few_pairs(graph: Builder, x: Node, axis: int) -> bool:
    return x.size * x.shape[axis] <= _CHEAP_PAIRS * graph.chip.cores


def _by_ranking(graph: Builder, x: Node, axis: int, k: int, largest: bool) -> Node:
    """The positions of the best k. An element's rank is the number of those that beat it."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    at, shift = graph.iota(x.shape, axis), -length if largest else length

    # A NaN is the largest: it counts as an infinity, but before or after the real ones.
    def key(x: Term) -> Term:
        return apply("select", x.equals(x), x, math.inf)

    def order(x: Term, at: Term) -> Term:
        return apply("select", x.equals(x), at, at + shift)

    def beats(a: Term, b: Term, a_order: Term, b_order: Term) -> Term:
        a, b = (a, b) if largest else (b, a)
        return apply("select", a_order < b_order, a >= b, a > b)

    def beats_with_nans(a: Term, b: Term, a_at: Term, b_at: Term) -> Term:
        return beats(key(a), key(b), order(a, a_at), order(b, b_at))

    def crossed(node: Node) -> list[Node]:
        """The rivals, and then the elements themselves."""
        outer, inner = node.shape[:axis], node.shape[axis + 1 :]
        return [graph.reshape(node, (*outer, *two, *inner)) for two in ((length, 1), (1, length))]

    compare = beats_with_nans if is_float(x.dtype) else beats
    if is_float(x.dtype) and not _are_few_pairs(graph, x, axis):  # then a kernel for the NaNs pays
        compare, x, at = beats, graph.map(key, x), graph.map(order, x, at, dtype=INT32)
    wins = graph.map(compare, *crossed(x), *crossed(at), dtype=INT32)
    ranks = graph.reduce("add", wins, [axis])
    own_at = graph.iota(ranks.shape, axis + 1)
    places = graph.iota((*before, k, 1, *after), axis)
    hits = graph.map(
        lambda rank, place, at: apply("select", rank.equals(place), at, 0), ranks, places, own_at
    )
    return graph.reshape(graph.reduce("add", hits, [axis + 1]), (*before, k, *after))


def _best_of_runs(graph: Builder, runs: Node, axis: int, largest: bool) -> Node:
    if largest or not is_float(runs.dtype):
        return graph.reduce("max" if largest else "min", runs, [axis])
    # A NaN is the largest, so it is the least of a run only if there is nothing else.
    numbers = graph.map(lambda x: apply("select", x.equals(x), x, math.inf), runs)
    counts = graph.reduce("add", graph.map(lambda x: x.equals(x), runs, dtype=INT32), [axis])
    least = graph.reduce("min", numbers, [axis])
    return graph.map(lambda x, count: apply("select", count > 0, x, math.nan), least, counts)


def ranked_positions(graph: Builder, x: Node, axis: int, k: int, largest: bool) -> Node:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if length <= _longest_ranked(k) or _are_few_pairs(graph, x, axis) or not k:
        return _by_ranking(graph, x, axis, k, largest)
    run = math.isqrt(length // k)
    runs = ceil_div(length, run)
    low, high = value_range(x.dtype)
    worst = low if largest else math.nan if is_float(x.dtype) else high
    padding = [(runs * run - length) * (i == axis) for i in range(x.rank)]
    x = graph.pad(x, [0] * x.rank, padding, worst)
    in_runs = graph.reshape(x, (*before, runs, run, *after))
    bests = graph.reshape(_best_of_runs(graph, in_runs, axis + 1, largest), (*before, runs, *after))
    chosen = ranked_positions(graph, bests, axis, k, largest)
    # In the order of the axis again, since that breaks ties.
    chosen = graph.gather_along(chosen, _by_ranking(graph, chosen, axis, k, largest=False), axis)
    members = graph.map(
        lambda number, at: number * run + at,
        graph.reshape(chosen, (*before, k, 1, *after)),
        graph.iota(in_runs.shape, axis + 1),
    )
    members = graph.reshape(members, (*before, k * run, *after))
    final = ranked_positions(graph, graph.gather_along(x, members, axis), axis, k, largest)
    return graph.gather_along(members, final, axis)


def _axis_and_k(op: Op) -> tuple[int, int]:
    k = op.get("k") if op.version < 10 else int(op.constant(1).item())
    return axis_of(op.get("axis", -1), op[0].rank), k


@bridge("TopK", needs=[constant("K", 1)])
def top_k(graph: Builder, op: Op) -> list[Node]:
    x = op[0]
    op.ignore("sorted")  # without it any order will do
    axis, k = _axis_and_k(op)
    valid(0 <= k <= x.shape[axis], f"K is {k}, and the axis has {x.shape[axis]} elements.")
    ranked = min(x.shape[axis], _longest_ranked(k))
    pairs = x.size // max(x.shape[axis], 1) * ranked**2
    find = best_positions if k and ranked > 64 and pairs > _MOST_PAIRS else ranked_positions
    positions = find(graph, x, axis, k, bool(op.get("largest", 1)))
    return [graph.gather_along(x, positions, axis), graph.cast(positions, INT64)]
