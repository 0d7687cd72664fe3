"""The best of a long axis by a bitonic network: sort blocks, then keep the better half of pairs."""

import math
from typing import NamedTuple

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_sim.dtypes import BOOL, INT32, is_float, value_range
from mlu_sim.formula import Term, apply
from mlu_sim.isa.index import round_up


class _Entries(NamedTuple):
    values: Node  # without any NaN
    ranks: Node  # which decide between equal values, the lowest first


def best_positions(graph: Builder, x: Node, axis: int, k: int, largest: bool) -> Node:
    """The best first. A NaN is the largest, and of equals the earlier is better."""
    network = _Network(graph, x, axis, k, largest)
    entries = network.entries(x)
    for level in range(network.block.bit_length() - 1):
        entries = network.merged(network.exchanged(entries, 1 << level, mirrored=True), 1 << level)
    while entries.values.shape[axis] > network.block:
        entries = network.merged(network.halved(entries), network.block)
    ranks = graph.slice(entries.ranks, {axis: range(k)})
    return graph.map(lambda rank: apply("rem", rank, network.length), ranks)


class _Network:
    def __init__(self, graph: Builder, x: Node, axis: int, k: int, largest: bool) -> None:
        self.graph, self.axis, self.largest = graph, axis, largest
        self.before, self.length, self.after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        self.block = 1 << (k - 1).bit_length()
        self.worst = value_range(x.dtype)[not largest]

    def entries(self, x: Node) -> _Entries:
        """A NaN becomes infinity, with a rank that keeps it apart."""
        graph, places = self.graph, self.graph.iota(x.shape, self.axis)
        if not is_float(x.dtype):
            return self._padded(_Entries(x, graph.broadcast(places, x.shape)), self.block)
        later = (self.length, 0) if self.largest else (0, self.length)
        values = graph.map(lambda x: apply("select", x.equals(x), x, math.inf), x)
        ranks = graph.map(
            lambda at, x: at + apply("select", x.equals(x), *later), places, x, dtype=INT32
        )
        return self._padded(_Entries(values, ranks), self.block)

    def _padded(self, entries: _Entries, multiple: int) -> _Entries:
        size, rank = entries.values.shape[self.axis], entries.values.rank
        after = [(round_up(size, multiple) - size) * (axis == self.axis) for axis in range(rank)]
        fills = zip(entries, (self.worst, 2 * self.length), strict=True)
        return _Entries(*(self.graph.pad(own, [0] * rank, after, fill) for own, fill in fills))

    def merged(self, entries: _Entries, length: int) -> _Entries:
        """Each stretch of this length rises and then falls, and comes out sorted."""
        for shift in reversed(range(length.bit_length() - 1)):
            entries = self.exchanged(entries, 1 << shift, mirrored=False)
        return entries

    def exchanged(self, entries: _Entries, distance: int, mirrored: bool) -> _Entries:
        """Of each two partners, the better goes first."""
        own = self._in_pairs(entries, distance)
        partners = self._picked(own, range(1, -1, -1), range(distance)[:: -1 if mirrored else 1])
        sides = self.graph.iota(own.values.shape, self.axis + 1)
        return self._chosen(own, partners, sides)

    def halved(self, entries: _Entries) -> _Entries:
        """The better half of each two sorted blocks."""
        pairs = self._in_pairs(self._padded(entries, 2 * self.block), self.block)
        places = range(self.block)
        first, second = (
            self._picked(pairs, range(1), places),
            self._picked(pairs, range(1, 2), places[::-1]),
        )
        return self._chosen(first, second, self.graph.iota(first.values.shape, self.axis + 1))

    def _in_pairs(self, entries: _Entries, distance: int) -> _Entries:
        pairs = entries.values.shape[self.axis] // (2 * distance)
        shape = (*self.before, pairs, 2, distance, *self.after)
        return _Entries(*(self.graph.reshape(own, shape) for own in entries))

    def _picked(self, pairs: _Entries, sides: range, places: range) -> _Entries:
        ranges = {self.axis + 1: sides, self.axis + 2: places}
        return _Entries(*(self.graph.slice(own, ranges) for own in pairs))

    def _chosen(self, own: _Entries, other: _Entries, sides: Node) -> _Entries:
        """The better on side 0, and the worse on side 1."""

        def stays(side: Term, value: Term, rank: Term, rival: Term, rivals_rank: Term) -> Term:
            beats = value > rival if self.largest else value < rival
            return apply("select", value.equals(rival), rank < rivals_rank, beats).equals(
                side.equals(0)
            )

        graph = self.graph
        keeps = graph.map(stays, sides, *own, *other, dtype=BOOL)
        chosen = (graph.where(keeps, mine, theirs) for mine, theirs in zip(own, other, strict=True))
        length = math.prod(keeps.shape[self.axis : self.axis + 3])
        return _Entries(*(graph.reshape(x, (*self.before, length, *self.after)) for x in chosen))
