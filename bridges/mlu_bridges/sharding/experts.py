"""Deals whole experts to the cards. Every card has all the rows, and computes those of its own."""

from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node, TileField
from mlu_bridges.graph.varying import Dealt
from mlu_bridges.sharding.split import evenly
from mlu_sim.dtypes import BOOL, INT32, Array
from mlu_sim.formula import Term, apply


class OwnTiles(NamedTuple):
    """A card's part of a table."""

    picks: Array  # the experts that each card holds
    table: Node
    assumed: tuple[int, ...]  # on the busiest card
    rows: Node  # whether the card computes each


class _Owners(NamedTuple):
    """By card. One that holds an expert of an earlier card leaves it to that one."""

    first_held: Array
    first: Array
    stop: Array


def own_tiles(
    graph: Builder, op: ops.ExpertMatMul, table: Node, experts: int, rows: int, cards: int
) -> OwnTiles:
    picks = evenly(experts, cards)
    each = picks.shape[1]
    owners = _Owners(picks[:, 0], np.arange(cards) * each, np.arange(1, cards + 1) * each)
    tiles = table.size // len(TileField)
    room = max(min(tiles, each + rows // op.rows), 2)
    own = _kept(graph, graph.reshape(table, (tiles, len(TileField))), owners, room)
    starts, counts = (_column(graph, own, field) for field in (TileField.START, TileField.ROWS))
    hits = graph.map(
        lambda row, start, count: (start <= row) & (row < start + count),
        graph.iota((rows, room), 0),
        starts,
        counts,
    )
    is_own = graph.map(lambda count: count > 0, graph.reduce("add", hits, [1]), dtype=BOOL)
    assumed = _busiest(np.reshape(op.assumed, (-1, len(TileField))), owners, room)
    return OwnTiles(picks, graph.reshape(own, (own.size,)), assumed, graph.reshape(is_own, (rows,)))


def _column(graph: Builder, table: Node, field: TileField) -> Node:
    return graph.reshape(graph.slice(table, {1: range(field, field + 1)}), table.shape[:1])


def _kept(graph: Builder, table: Node, owners: _Owners, room: int) -> Node:
    """The card's tiles, moved up to the start, and with its own numbers for their experts."""
    tiles = table.shape[0]
    first_held, first, stop = (
        graph.const(Dealt.along_first_axis(own.astype(INT32))) for own in owners
    )
    numbers, in_use = graph.iota((tiles,), 0), _column(graph, table, TileField.TILES)
    is_own = graph.map(
        lambda expert, tile, in_use, first, stop: (
            (tile < in_use) & (first <= expert) & (expert < stop)
        ),
        *(_column(graph, table, TileField.EXPERT), numbers, in_use, first, stop),
    )
    earlier = graph.map(
        lambda is_own, other, own: is_own & (other < own),
        is_own,
        numbers,
        graph.iota((tiles, 1), 0),
    )
    ahead = graph.reshape(graph.reduce("add", earlier, [1]), (tiles,))

    def entry(old: Term, is_own: Term, ahead: Term, first: Term, place: Term, field: Term) -> Term:
        moved = old - apply("select", field.equals(TileField.EXPERT.value), first, 0)
        value = apply("select", ahead.equals(place), moved, 0)
        return apply("select", field.equals(TileField.TILES.value), 1, value) * is_own

    shape = room, len(TileField), tiles
    places = graph.iota(shape, 0), graph.iota(shape, 1)
    entries = graph.map(entry, graph.transpose(table, (1, 0)), is_own, ahead, first_held, *places)
    return graph.reshape(graph.reduce("add", entries, [2]), shape[:2])


def _busiest(table: Array, owners: _Owners, room: int) -> tuple[int, ...]:
    tiles = table[: table[0, TileField.TILES]]
    experts = tiles[:, TileField.EXPERT]
    by_card = [tiles[(a <= experts) & (experts < b)] for _, a, b in zip(*owners, strict=True)]
    loads = [(len(own), own[:, TileField.ROWS].sum()) for own in by_card]
    card = loads.index(max(loads))
    kept = np.zeros((room, len(TileField)), int)
    kept[: len(by_card[card])] = by_card[card]
    kept[: len(by_card[card]), TileField.EXPERT] -= owners.first_held[card]
    kept[:, TileField.TILES] = len(by_card[card])
    return tuple(kept.ravel().tolist())
