"""What converters use to send rows to their experts, and to bring the results back."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges import products
from mlu_bridges.bind import bind
from mlu_bridges.builder import Builder
from mlu_bridges.converters.experts.sorting import sorted_by_expert
from mlu_bridges.converters.experts.tiles import tiles_of
from mlu_bridges.graph import Node
from mlu_sim.dtypes import FLOAT32, INT32
from mlu_sim.formula import Formula, Term


class Routing(NamedTuple):
    """The rows are in the order of their experts."""

    experts: Node  # of each row
    owners: Node  # the token of each row
    places: Node  # of each of a token's rows, as [token, pick]


def routed(graph: Builder, picks: Node, experts: int) -> Routing:
    """`picks` is [token, pick]."""
    per_token = picks.shape[1]
    ids = graph.reshape(graph.cast(picks, INT32), (picks.size,))
    sources, places = sorted_by_expert(graph, ids, experts, per_token)
    places = graph.reshape(places, picks.shape)
    if sources.constant:
        return Routing(ids, graph.const(np.zeros(ids.size, INT32)), places)
    owners = graph.map(lambda source: source / per_token, sources)
    return Routing(graph.gather(ids, sources, 0), owners, places)


def product(
    graph: Builder,
    x: Node,
    w: Node,
    ids: Node,
    per_token: int,
    bias: Node | None = None,
    repeats: int = 1,
) -> Node:
    """Of routed rows x[S, K] by w[E, N, K], plus bias[E, N], in float32.

    `ids` has each row's expert. A token meets `per_token` experts, each with so many `repeats`.
    """
    experts, width, _ = w.shape
    tiles = tiles_of(graph, ids, experts, per_token, repeats)
    if wanted := graph.precision.calibrated(graph.layer):
        graph.note(f"Experts stay in floats and not {wanted}, unless scales are found per token.")
    left, right = bind(graph, x, w, channel_axis=1)
    scale = np.asarray(left.scale * right.scale, FLOAT32)
    by_expert = right.by_row and graph.transpose(right.by_row, (0, 2, 1))
    known = graph.const(scale.reshape(1, -1)) if (scale != 1).any() else None
    factors = list(filter(None, (left.by_row, by_expert, known)))
    added = [graph.reshape(bias, (experts, 1, width))] if bias else []

    def finish(sums: Term, *extras: Term) -> Term:
        scaled = functools.reduce(operator.mul, extras[: len(factors)], sums)
        return sum(extras[len(factors) :], scaled)

    extras = (*factors, *added)
    ending = {"epilogue": Formula.of(finish, 1 + len(extras)), "extras": extras, "result": FLOAT32}
    shape = x.shape[0], width
    return products.matrix_sums(
        graph, ops.ExpertMatMul, shape, left, right, **tiles._asdict(), **ending
    )


def mixed(graph: Builder, rows: Node, places: Node, weights: Node) -> Node:
    """Each token's rows, summed with its weights [token, pick], in float32."""
    weights = graph.reshape(weights, (*places.shape, 1))
    terms = graph.map(Term.__mul__, picked(graph, rows, places), weights, dtype=FLOAT32)
    return graph.reshape(graph.reduce("add", terms, [1]), (places.shape[0], rows.shape[1]))


def picked(graph: Builder, rows: Node, indices: Node) -> Node:
    """A gather of rows, which takes no work for a single token."""
    shape = (*indices.shape, rows.shape[1])
    if rows.shape[0] == 1:
        return graph.broadcast(rows, shape)
    return graph.reshape(rows, shape) if indices.constant else graph.gather(rows, indices, 0)
