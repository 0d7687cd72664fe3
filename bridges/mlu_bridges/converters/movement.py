"""Operators that copy elements to new places."""

import math

import numpy as np

from mlu_bridges.builder import Builder, scalar
from mlu_bridges.graph import Node
from mlu_bridges.registry import (
    Op,
    axis_of,
    bridge,
    constant,
    valid,
)
from mlu_sim import limits
from mlu_sim.formula import Operand, Term, apply
from mlu_sim.isa.operands import dense_strides


@bridge("Concat")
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


@bridge("GatherND")
def gather_nd(graph: Builder, op: Op) -> Node:
    """Each tuple of indices becomes one index into the flattened leading axes."""
    x = op[0]
    indices = op[1]
    shared = op.get("batch_dims", 0)
    lead = x.shape[: shared + indices.shape[-1]]
    sizes, steps = np.array(lead[shared:]), np.array(dense_strides(lead)[shared:])
    total = math.prod(lead)

    def distance(index: Term, size: Operand, step: Operand) -> Term:
        inside = apply("select", index < 0, index + size, index)
        return apply("select", (inside < 0) | (inside >= size), 2 * total, inside * step)

    parts = graph.map(distance, indices, graph.const(sizes), graph.const(steps))
    flat = graph.reshape(graph.reduce("add", parts, [indices.rank - 1]), indices.shape[:-1])
    if shared:
        starts = np.arange(0, total, sizes.prod()).reshape(
            lead[:shared] + (1,) * (flat.rank - shared)
        )
        flat = graph.map(Term.__add__, flat, graph.const(starts))
    return graph.gather(graph.reshape(x, (total, *x.shape[len(lead) :])), flat, 0)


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
    ones = np.ones(x.shape[-2:], bool)
    kept = np.triu(ones, k) if op.get("upper", 1) else np.tril(ones, k)
    return graph.where(graph.const(kept), x, graph.const(np.zeros((), x.dtype)))
