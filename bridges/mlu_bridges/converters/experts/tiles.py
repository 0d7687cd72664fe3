"""The table of an expert product: its sorted rows in tiles, each of which meets one expert."""

from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.converters.experts.assumed import rows_by_expert
from mlu_bridges.converters.experts.sorting import column, total
from mlu_bridges.graph import Node, TileField
from mlu_sim.dtypes import Array
from mlu_sim.formula import Operand, Term, apply
from mlu_sim.isa.index import ceil_div

_MOST_ROWS = 1024  # of a tile; an expert with few would pay for the weights of a larger one
_CHEAP_ROWS = 64  # a tile has room for so many, in case the routing is less even than assumed


class Tiles(NamedTuple):
    """As the fields of the node."""

    table: Node
    rows: int
    assumed: tuple[int, ...]


def tiles_of(graph: Builder, ids: Node, experts: int, per_token: int, repeats: int) -> Tiles:
    """`ids` has each row's expert. A token meets `per_token` experts, with `repeats` rows each."""
    step = ids.size // (per_token * repeats), per_token, experts
    counts, even = (rows_by_expert(*step, skew) * repeats for skew in (graph.expert_skew, 0))
    rows = _rows_in_a_tile(int(even.max()), ids.size) if ids.size > per_token else 1
    met = min(len(counts), ids.size)
    room = max(met + (ids.size - met) // rows, 2)
    table = (
        _one_for_each(graph, ids, room)
        if rows == 1
        else _counted(graph, ids, len(counts), rows, room)
    )
    return Tiles(graph.reshape(table, (table.size,)), rows, _assumed(counts, rows, room))


def _rows_in_a_tile(busiest: int, all_rows: int) -> int:
    """Each tile reads its expert's weights, so it takes all the rows that an expert usually has."""
    even = ceil_div(busiest, ceil_div(busiest, _MOST_ROWS))
    return int(max(even, min(_CHEAP_ROWS, all_rows)))


def _chosen(field: Term, values: dict[TileField, Operand]) -> Term:
    chosen: Operand = values[TileField.TILES]
    for name in (TileField.EXPERT, TileField.ROWS, TileField.START):
        chosen = apply("select", field.equals(name.value), values[name], chosen)
    assert isinstance(chosen, Term)
    return chosen


def _one_for_each(graph: Builder, ids: Node, room: int) -> Node:
    shape = room, len(TileField)

    def entry(expert: Term, row: Term, field: Term) -> Term:
        return _chosen(field, dict(zip(TileField, (row, 1, expert, ids.size), strict=True)))

    experts = graph.broadcast(column(graph, ids), (room, 1))
    return graph.map(entry, experts, graph.iota(shape, 0), graph.iota(shape, 1))


def _counted(graph: Builder, ids: Node, experts: int, rows: int, room: int) -> Node:
    """An expert's rows are shared evenly among the fewest tiles that hold them."""

    def tiles_for(count: Term) -> Term:
        return (count + (rows - 1)) / rows

    def tiles_before(count: Term, own: Term, other: Term) -> Term:
        return apply("select", own < other, tiles_for(count), 0)

    def entry(
        count: Term, first_row: Term, first: Term, expert: Term, tile: Term, field: Term
    ) -> Term:
        tiles, number = tiles_for(count), tile - first
        each = (count + tiles - 1) / apply("max", tiles, 1)
        size = apply("min", each, count - number * each)
        values = first_row + number * each, size, expert, tiles
        counts_here = field.equals(TileField.TILES.value) | (number >= 0) & (number < tiles)
        return apply(
            "select", counts_here, _chosen(field, dict(zip(TileField, values, strict=True))), 0
        )

    numbers, others = graph.iota((experts,), 0), graph.iota((experts, 1), 0)
    counts = total(graph, graph.map(Term.equals, ids, others))
    first_rows = total(graph, graph.map(Term.__lt__, ids, others))
    first_tiles = total(graph, graph.map(tiles_before, counts, numbers, others))
    shape = room, len(TileField), experts
    places = graph.iota(shape, 0), graph.iota(shape, 1)
    return total(graph, graph.map(entry, counts, first_rows, first_tiles, numbers, *places))


def _assumed(counts: Array, rows: int, room: int) -> tuple[int, ...]:
    table = np.zeros((room, len(TileField)), int)
    tiles = ceil_div(counts, rows)
    experts = np.arange(len(counts)).repeat(tiles)
    numbers = np.arange(len(experts)) - (tiles.cumsum() - tiles)[experts]
    each = ceil_div(counts[experts], tiles[experts])
    sizes = np.minimum(each, counts[experts] - numbers * each)
    table[: len(experts), : TileField.TILES] = np.c_[sizes.cumsum() - sizes, sizes, experts]
    table[:, TileField.TILES] = len(experts)
    return tuple(table.ravel().tolist())
