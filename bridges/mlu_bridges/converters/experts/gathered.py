"""Exports gather a copy of an expert's weights for each token. The copies need not be made."""

import math

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges import products
from mlu_bridges.builder import Builder, Lookup, broadcast_shapes
from mlu_bridges.converters.experts import routing
from mlu_bridges.converters.experts.sorting import sorted_by_expert
from mlu_bridges.graph import Node
from mlu_bridges.graph.reshaping import reshaped_strides
from mlu_sim.dtypes import INT32, Shape
from mlu_sim.isa.operands import dense_strides

_SMALLEST_EXPERT = 1024  # weights; a smaller matrix is sooner copied than sorted for


def real_matmul(graph: Builder, x: Node, w: Node) -> Node:
    """As that of `products`, of x[..., M, K] by w[..., N, K]."""
    lookup = _behind(graph, w) if x.size and w.size else None
    if lookup and x.shape[-1] == w.shape[-1]:
        return _routed(graph, x, w, lookup)
    return _side_by_side(graph, x, w) or products.real_matmul(graph, x, w)


def _side_by_side(graph: Builder, x: Node, w: Node) -> Node | None:
    """An Einsum joins the columns of all of a token's experts."""
    joining = graph.operators.get(w.name)
    if not (isinstance(joining, ops.Reshape) and graph.lookups and x.size):
        return None
    apart = graph.nodes[joining.x]
    if (
        apart.rank < 2
        or apart.shape[-1] != x.shape[-1]
        or w.shape[-1] != x.shape[-1]
        or w.shape[-2] % apart.shape[-2]
    ):
        return None
    apart = graph.reshape(apart, (*w.shape[:-2], w.shape[-2] // apart.shape[-2], *apart.shape[-2:]))
    if (lookup := _behind(graph, apart)) is None:
        return None
    sums = _routed(graph, graph.reshape(x, (*x.shape[:-2], 1, *x.shape[-2:])), apart, lookup)
    *batch, experts, rows, columns = range(sums.rank)
    turned = graph.transpose(sums, (*batch, rows, experts, columns))
    return graph.reshape(turned, (*turned.shape[:-2], w.shape[-2]))


def _routed(graph: Builder, x: Node, w: Node, lookup: Lookup) -> Node:
    matrices, indices = lookup
    experts, width, depth = matrices.shape
    batch, rows = broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2]
    # This gather also checks the indices, and counts negative ones from the end.
    picks = graph.gather(graph.iota((experts,), 0), indices, 0)
    picks = graph.reshape(graph.broadcast(picks, (*batch, rows)), (math.prod(batch) * rows,))
    per_token = batch[-1] if len(batch) > 1 and batch[-1] <= experts else 1
    sources, places = sorted_by_expert(graph, picks, experts, per_token)
    numbers = np.arange(x.size // depth, dtype=INT32).reshape(x.shape[:-1])
    owners = graph.const(np.broadcast_to(numbers, (*batch, rows)).ravel())
    flat = graph.reshape(x, (numbers.size, depth))
    sent = graph.gather(flat, graph.gather(owners, sources, 0), 0)
    ids = graph.gather(picks, sources, 0)
    sums = routing.product(graph, sent, matrices, ids, per_token, repeats=rows)
    return graph.reshape(routing.picked(graph, sums, places), (*batch, rows, width))


def _behind(graph: Builder, w: Node) -> Lookup | None:
    """The matrices as [E, N, K], and for each of w's own the index of it, as [..., 1]."""
    moves: list[ops.Operator] = []
    name = w.name
    while name not in graph.lookups:
        move = graph.operators.get(name)
        if not isinstance(move, ops.Reshape | ops.Transpose):
            return None
        moves.append(move)
        name = move.x
    matrices, indices = graph.lookups[name]
    strides = _strides_after(graph, graph.nodes[name].shape, moves[::-1])
    _, height, width = matrices.shape
    if strides is None or height * width < _SMALLEST_EXPERT or min(height, width) == 1:
        return None
    ways: dict[tuple[Shape, Shape], Shape] = {
        ((height, width), (width, 1)): (0, 1, 2),
        ((width, height), (1, width)): (0, 2, 1),
    }
    order = ways.get((w.shape[-2:], strides[-2:]))
    if order is None:
        return None
    steps = zip(np.indices(w.shape[:-2], INT32), strides, strict=False)
    positions = sum((own * (stride // (height * width)) for own, stride in steps), np.int32(0))
    flat = graph.reshape(indices, (indices.size,))
    taken = graph.take(flat, np.asarray(positions, INT32)[..., None], 0)
    return Lookup(graph.transpose(matrices, order), taken)


def _strides_after(graph: Builder, shape: Shape, moves: list[ops.Operator]) -> Shape | None:
    """In a dense tensor of this shape. None if a move takes a copy."""
    strides: Shape | None = dense_strides(shape)
    for move in moves:
        moved = graph.nodes[move.out].shape
        if strides is not None and isinstance(move, ops.Transpose):
            strides = tuple(strides[axis] for axis in move.order)
        elif strides is not None:
            strides = reshaped_strides(shape, strides, moved)
        shape = moved
    return strides
