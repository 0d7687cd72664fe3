"""Operators that copy elements to new places."""

import math

import numpy as np

from mlu_bridges.builder import Builder, scalar
from mlu_bridges.graph import Node
from mlu_bridges.graph.diagonals import Diagonals
from mlu_bridges.registry import (
    Op,
    axis_of,
    bridge,
    constant,
    valid,
)
from mlu_sim import limits
from mlu_sim.dtypes import BOOL, INT64, Shape
from mlu_sim.formula import Operand, Term, apply
from mlu_sim.isa.operands import dense_strides


@bridge("Concat", "lite.Concat")
def concat(graph: Builder, op: Op) -> Node:
    return graph.concat(op.given, axis_of(op.get("axis"), op[0].rank))


@bridge("Gather")
def gather(graph: Builder, op: Op) -> Node:
    x = op[0]
    indices = op[1]
    axis = axis_of(op.get("axis", 0), op[0].rank)
    index = scalar(indices)
    if index is None:
        return graph.gather(x, indices, axis)
    length = x.shape[axis]
    valid(-length <= index < length, f"The index {index} is out of range for {length} elements.")
    start = int(index) % length
    picked = graph.slice(x, {axis: range(start, start + 1)})
    return graph.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@bridge("GatherElements")
def gather_elements(graph: Builder, op: Op) -> Node:
    return graph.gather_along(op[0], op[1], axis_of(op.get("axis", 0), op[0].rank))


def flat_indices(graph: Builder, indices: Node, lead: Shape, shared: int = 0) -> Node:
    """Each tuple of indices as one index into the `lead` axes, of which the first are `shared`."""
    sizes, steps = np.array(lead[shared:]), np.array(dense_strides(lead)[shared:])
    total = math.prod(lead)
    if indices.constant and not shared:
        given = indices.constant.array()
        valid(((given >= -sizes) & (given < sizes)).all(), "An index is out of range.")
        return graph.const((given % sizes * steps).sum(-1, dtype=np.int64))

    def distance(index: Term, size: Operand, step: Operand) -> Term:
        inside = apply("select", index < 0, index + size, index)
        return apply("select", (inside < 0) | (inside >= size), 2 * total, inside * step)

    parts = graph.map(distance, indices, graph.const(sizes), graph.const(steps), dtype=INT64)
    flat = graph.reshape(graph.reduce("add", parts, [indices.rank - 1]), indices.shape[:-1])
    if not shared:
        return flat
    starts = np.arange(0, total, sizes.prod()).reshape(lead[:shared] + (1,) * (flat.rank - shared))
    return graph.map(Term.__add__, flat, graph.const(starts))


@bridge("GatherND")
def gather_nd(graph: Builder, op: Op) -> Node:
    x = op[0]
    shared = op.get("batch_dims", 0)
    lead = x.shape[: shared + op[1].shape[-1]]
    rows = graph.reshape(x, (math.prod(lead), *x.shape[len(lead) :]))
    return graph.gather(rows, flat_indices(graph, op[1], lead, shared), 0)


@bridge("ReverseSequence")
def reverse_sequence(graph: Builder, op: Op) -> Node:
    x = op[0]
    time, batch = op.get("time_axis", 0), op.get("batch_axis", 1)
    lengths = graph.reshape(op[1], [size if i == batch else 1 for i, size in enumerate(x.shape)])

    def source(length: Term, step: Term) -> Term:
        return apply("select", step < length, length - 1 - step, step)

    sources = graph.map(source, lengths, graph.iota(x.shape, time))
    return graph.gather_along(x, graph.broadcast(sources, x.shape), time)


@bridge("OneHot", needs=[constant("The depth", 1)])
def one_hot(graph: Builder, op: Op) -> Node:
    depth = int(op.constant(1).item())
    valid(depth > 0, "The depth is not positive.")
    shape = list(op[0].shape)
    axis = axis_of(op.get("axis", -1), len(shape) + 1)
    limits.check_tensor("The result", [*shape, depth], op[2].dtype.itemsize)
    indices = graph.reshape(graph.cast(op[0], INT64), [*shape[:axis], 1, *shape[axis:]])
    places = graph.iota((*shape[:axis], depth, *shape[axis:]), axis)
    hits = graph.map(lambda i, at: i.equals(at) | i.equals(at - depth), indices, places, dtype=BOOL)
    off, on = (graph.reshape(graph.slice(op[2], {0: range(i, i + 1)}), ()) for i in (0, 1))
    return graph.where(hits, on, off)


@bridge("Pad", needs=[constant("The pads, the value and the axes", 1, 2, 3)])
def pad(graph: Builder, op: Op) -> Node:
    x = op[0]
    mode = op.get("mode", "constant")
    pads = op.ints("pads", 1)
    axes = [axis_of(axis, x.rank) for axis in op.ints("axes", 3) or range(x.rank)]
    valid(len(pads) == 2 * len(axes), f"There are {len(pads)} pads for {len(axes)} axes.")
    valid(mode in ("constant", "reflect", "edge", "wrap"), f"There is no mode {mode!r}.")
    before = [0] * x.rank
    after = [0] * x.rank
    for i, axis in enumerate(axes):
        before[axis], after[axis] = pads[i], pads[len(axes) + i]
    if mode == "constant":
        value = op.constant(2).item() if op.optional(2) and op[2].size else op.get("value", 0)
        return graph.pad(x, before, after, value)
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    limits.check_tensor("The result", shape, x.dtype.itemsize)
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        x = graph.slice(x, {axis: range(max(-first, 0), x.shape[axis] - max(-last, 0))})
        if first > 0 or last > 0:
            widths = max(first, 0), max(last, 0)
            sources = np.pad(np.arange(x.shape[axis], dtype=np.int32), widths, mode)
            x = graph.gather(x, graph.const(sources), axis)
    return x


@bridge("Trilu", needs=[constant("K", 1)])
def trilu(graph: Builder, op: Op) -> Node:
    x = op[0]
    k = int(op.constant(1).item()) if op.optional(1) else 0
    is_upper = op.get("upper", 1)
    if not x.size:
        return x
    rows, columns = x.shape[-2:]
    offsets = np.arange(1 - rows, columns)
    kept, zero = offsets >= k if is_upper else offsets <= k, np.zeros((), x.dtype)
    if isinstance(x.constant, Diagonals):
        return graph.const(Diagonals.along(np.where(kept, x.constant.line, zero), x.shape))
    return graph.where(graph.const(Diagonals.along(kept, (rows, columns))), x, graph.const(zero))
