"""Where a pipeline's stages begin: at places that few tensors cross, with even weights between."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph, Operator
from mlu_bridges.sharding.blocks import block_of
from mlu_bridges.sharding.flow import Flow, constant_bytes, has_weights, in_loops
from mlu_sim.isa.notation import Name

_NEARLY_AS_EVEN = 1.25  # a stage's weights, where fewer tensors have to cross


class Cut(NamedTuple):
    weights: int  # the bytes that products multiply by before it
    tensors: int  # that cross it, as do the bytes
    crossing_bytes: int
    graph: int
    position: int  # of the first operator after it, or of the block that it cuts
    turn: int = 0  # of that block


def pinned(graph: Graph) -> set[Name]:
    """What one stage computes. Any stage that needs something else computes that for itself."""
    found = Flow(graph).after_weights | graph.in_blocks.keys()
    loops = {op.out: loop for loop in in_loops(graph.operators) for op in loop}
    for op in graph.operators:
        if op.out in found or not found.isdisjoint(op.reads):
            found.update(own.out for own in loops.get(op.out, [op]))
    return found & {op.out for op in graph.operators}


def possible_cuts(graphs: Sequence[Graph]) -> tuple[list[Cut], int]:
    """With the weights of all. The graphs run one after another, and the host is between them."""
    cuts: list[Cut] = []
    total = 0
    for number, graph in enumerate(graphs):
        *own, end = _cuts_in(graph, number)
        cuts += [cut._replace(weights=cut.weights + total) for cut in own]
        total += end.weights
    return [cut for cut in cuts if 0 < cut.weights < total], total


def _cuts_in(graph: Graph, number: int) -> Iterator[Cut]:
    """The last is at its end."""
    nodes, own = graph.nodes, pinned(graph)
    last_reads = {name: at for at, op in enumerate(graph.operators) for name in op.reads}
    live: set[Name] = set()
    caches: set[Name] = set()
    weights = position = 0

    def cut(names: set[Name], weights: int, turn: int = 0) -> Iterator[Cut]:
        if caches.isdisjoint(names):
            size = sum(nodes[name].size * nodes[name].dtype.itemsize for name in names)
            yield Cut(weights, len(names), size, number, position, turn)

    for unit in _units(graph):
        yield from cut(live, weights)
        products = (op for op in unit if isinstance(op, ops.Product) and has_weights(op, nodes))
        added = sum(constant_bytes(nodes[name]) for op in products for name in op.w_parts)
        if isinstance(leave := unit[-1], ops.Leave):
            initials = {op.initial for op in unit if isinstance(op, ops.Carry)}
            turns = graph.blocks[leave.block].turns
            for turn in range(1, turns):
                crossing = live - initials | set(leave.carries)
                yield from cut(crossing, weights + added * turn // turns, turn)
        for op in unit:
            if isinstance(op, ops.Append) or (isinstance(op, ops.Alias) and op.x in caches):
                caches.add(op.out)
        weights, position = weights + added, position + len(unit)
        made = (op.out for op in unit if op.out in own)
        live = {name for name in (*live, *made) if last_reads.get(name, -1) >= position}
    yield from cut(set(), weights)


def _units(graph: Graph) -> Iterator[list[Operator]]:
    """A block, a loop, or else one operator."""
    loops = {op.out: loop[0].out for loop in in_loops(graph.operators) for op in loop}

    def unit_of(op: Operator) -> int | Name:
        block = block_of(op, graph)
        return loops.get(op.out, op.out) if block is None else block

    return (list(unit) for _, unit in itertools.groupby(graph.operators, unit_of))


def most_stages(cuts: Sequence[Cut]) -> int:
    return len({cut.weights for cut in cuts}) + 1


def best_cuts(cuts: Sequence[Cut], total: int, stages: int) -> list[Cut]:
    """There have to be enough."""
    narrowest = {cut.weights: cut for cut in sorted(cuts, key=_width, reverse=True)}
    options = []
    for most in sorted({cut.tensors for cut in narrowest.values()}):
        allowed = sorted(cut for cut in narrowest.values() if cut.tensors <= most)
        if len(allowed) >= stages - 1:
            chosen = _evenest(allowed, total, stages)
            options.append((np.diff([0, *(cut.weights for cut in chosen), total]).max(), chosen))
    return next(own for largest, own in options if largest <= _NEARLY_AS_EVEN * options[-1][0])


def _width(cut: Cut) -> tuple[int, ...]:
    """Of two that are alike, the later one leaves an activation with its product."""
    return cut.tensors, cut.crossing_bytes, -cut.graph, -cut.position


def _evenest(cuts: Sequence[Cut], total: int, stages: int) -> list[Cut]:
    """By the least sum of a high power of the stages' shares."""
    places = np.array([0, *(cut.weights for cut in cuts), total]) / total
    shares = places[:, None] - places  # [end, start]
    costs = np.where(shares > 0, shares**4, np.inf)
    least, starts = costs[:, 0], []
    for _ in range(stages - 1):
        starts.append((least + costs).argmin(1))
        least = (least + costs).min(1)
    chosen = [len(places) - 1]
    for earlier in reversed(starts):
        chosen.append(earlier[chosen[-1]])
    return [cuts[place - 1] for place in chosen[:0:-1]]
