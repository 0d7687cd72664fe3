"""Sorts rows by their experts, by counting. Rows of one expert keep their order."""

from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.converters.running import running_totals
from mlu_bridges.graph import Node
from mlu_sim.dtypes import INT32
from mlu_sim.formula import Term, apply
from mlu_sim.isa.index import ceil_div

_MOST_COMPARED = 1024  # rows, each with all others. More are counted in runs.
_RUN = 64


class Sorted(NamedTuple):
    sources: Node  # for each place, the row that comes there
    places: Node  # for each row, where it goes


def sorted_by_expert(graph: Builder, ids: Node, experts: int, per_token: int) -> Sorted:
    """The rows of a single token stay as they are, since no two meet the same expert."""
    if ids.size == per_token:
        rows = graph.const(np.arange(ids.size, dtype=INT32))
        return Sorted(rows, rows)
    if ids.size > _MOST_COMPARED:
        return _in_runs(graph, ids, experts)
    own, other = column(graph, ids), graph.reshape(ids, (1, ids.size))
    own_at, other_at = graph.iota(own.shape, 0), graph.iota(other.shape, 1)

    def is_ahead(other: Term, own: Term, other_at: Term, own_at: Term) -> Term:
        return (other < own) | other.equals(own) & (other_at < own_at)

    places = total(graph, graph.map(is_ahead, other, own, other_at, own_at))
    return Sorted(_found_in(graph, graph.reshape(places, other.shape), own_at), places)


def column(graph: Builder, x: Node) -> Node:
    return graph.reshape(x, (x.size, 1))


def total(graph: Builder, x: Node) -> Node:
    """Along the last axis, which goes."""
    return graph.reshape(graph.reduce("add", x, [x.rank - 1]), x.shape[:-1])


def _found_in(graph: Builder, rows: Node, wanted: Node) -> Node:
    """Where in its row each wanted number stands."""

    def where(own: Term, wanted: Term, at: Term) -> Term:
        return apply("select", own.equals(wanted), at, 0)

    return total(graph, graph.map(where, rows, wanted, graph.iota(rows.shape, 1)))


def _last_reached(graph: Builder, starts: Node, wanted: Node) -> Node:
    """For each wanted number, the last of the rising `starts` that is not beyond it."""
    if starts.size <= _RUN:
        return graph.map(
            lambda count: count - 1, total(graph, graph.map(Term.__le__, starts, wanted))
        )
    rows = ceil_div(starts.size, _RUN)
    padded = graph.pad(starts, [0], [rows * _RUN - starts.size], wanted.size)
    in_rows = graph.reshape(padded, (rows, _RUN))
    row = _last_reached(graph, graph.slice(padded, {0: range(0, padded.size, _RUN)}), wanted)
    reached = total(graph, graph.map(Term.__le__, graph.gather(in_rows, row, 0), wanted))
    return graph.map(lambda row, count: row * _RUN + count - 1, row, reached)


def _in_runs(graph: Builder, ids: Node, experts: int) -> Sorted:
    """A row's place is where its run's rows of its expert start, plus those ahead of it there."""
    length = _RUN
    runs = ceil_div(ids.size, length)
    padded = graph.pad(ids, [0], [runs * length - ids.size], experts)  # which sort last
    own, other = (graph.reshape(padded, (runs, *pair)) for pair in ((length, 1), (1, length)))
    positions = graph.iota(other.shape, 2), graph.iota(own.shape, 1)
    ahead = graph.map(lambda a, b, a_at, b_at: a.equals(b) & (a_at < b_at), other, own, *positions)
    by_run = graph.reshape(padded, (runs, length))
    hits = graph.map(Term.equals, by_run, graph.iota((experts + 1, 1, 1), 0))
    counts = graph.reshape(total(graph, hits), ((experts + 1) * runs,))
    starts = running_totals(graph, "add", counts, 0, exclusive=True)
    cells = graph.map(lambda expert, run: expert * runs + run, by_run, graph.iota(by_run.shape, 0))
    places = graph.map(Term.__add__, graph.gather(starts, cells, 0), total(graph, ahead))

    # The chip cannot scatter, so each place looks for its cell, and then for its row in that run.
    wanted = graph.iota((ids.size, 1), 0)
    run = graph.map(lambda cell: apply("rem", cell, runs), _last_reached(graph, starts, wanted))
    within = _found_in(graph, graph.gather(places, run, 0), wanted)
    sources = graph.map(lambda run, within: run * length + within, run, within)
    flat = graph.reshape(places, (places.size,))
    return Sorted(sources, graph.slice(flat, {0: range(ids.size)}))
