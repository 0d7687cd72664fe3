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
    sources = _found_in(graph, graph.reshape(places, other.shape), own_at)
    return Sorted(graph.reshape(sources, ids.shape), places)


def column(graph: Builder, x: Node) -> Node:
    return graph.reshape(x, (x.size, 1))


def total(graph: Builder, x: Node) -> Node:
    """Along the last axis, which goes."""
    return graph.reshape(_across(graph, x), x.shape[:-1])


def _across(graph: Builder, x: Node) -> Node:
    """A total whose axis stays, so that a map of it becomes its epilogue."""
    return graph.reduce("add", x, [x.rank - 1])


def _found_in(graph: Builder, rows: Node, wanted: Node) -> Node:
    """Where in its row each wanted number stands, as a column."""

    def where(own: Term, wanted: Term, at: Term) -> Term:
        return apply("select", own.equals(wanted), at, 0)

    return _across(graph, graph.map(where, rows, wanted, graph.iota(rows.shape, 1)))


def _rows_of(graph: Builder, x: Node, numbers: Node) -> Node:
    """x is cut into runs, and a column of numbers picks among them."""
    runs = graph.reshape(x, (x.size // _RUN, _RUN))
    return graph.gather(runs, graph.reshape(numbers, (numbers.size,)), 0)


def _last_reached(graph: Builder, starts: Node, wanted: Node) -> Node:
    """For a column of numbers, the last of the rising `starts` that is not beyond each."""
    if starts.size <= _RUN:
        reached = _across(graph, graph.map(Term.__le__, starts, wanted))
        return graph.map(lambda count: count - 1, reached)
    padded = graph.pad(starts, [0], [-starts.size % _RUN], wanted.size)
    run = _last_reached(graph, graph.slice(padded, {0: range(0, padded.size, _RUN)}), wanted)
    reached = _across(graph, graph.map(Term.__le__, _rows_of(graph, padded, run), wanted))
    return graph.map(lambda run, count: run * _RUN + count - 1, run, reached)


def _in_runs(graph: Builder, ids: Node, experts: int) -> Sorted:
    """A row's place is where its run's rows of its expert start, plus those ahead of it there."""
    runs = ceil_div(ids.size, _RUN)
    padded = graph.pad(ids, [0], [runs * _RUN - ids.size], experts)  # which sort last
    own, other = (graph.reshape(padded, (runs, *pair)) for pair in ((_RUN, 1), (1, _RUN)))
    by_run = graph.reshape(padded, (runs, _RUN))
    hits = graph.map(Term.equals, by_run, graph.iota((experts + 1, 1, 1), 0))
    counts = graph.reshape(total(graph, hits), ((experts + 1) * runs,))
    starts = running_totals(graph, "add", counts, 0, exclusive=True)
    cells = graph.map(lambda expert, run: expert * runs + run, own, graph.iota(own.shape, 0))
    firsts = graph.gather(starts, cells, 0)
    positions = graph.iota(other.shape, 2), graph.iota(own.shape, 1)
    ahead = graph.map(lambda a, b, a_at, b_at: a.equals(b) & (a_at < b_at), other, own, *positions)
    places = graph.reshape(graph.map(Term.__add__, firsts, _across(graph, ahead)), padded.shape)

    # The chip cannot scatter, so each place looks for its cell, and then for its row in that run.
    wanted = graph.iota((ids.size, 1), 0)
    run = graph.map(lambda cell: apply("rem", cell, runs), _last_reached(graph, starts, wanted))
    within = _found_in(graph, _rows_of(graph, places, run), wanted)
    sources = graph.map(lambda run, within: run * _RUN + within, run, within)
    return Sorted(graph.reshape(sources, ids.shape), graph.slice(places, {0: range(ids.size)}))
