"""Operators that copy elements to new places."""

import math

import numpy as np

from mlu_bridges.builder import Builder, scalar
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, axis_of, bridge, require, valid
from mlu_sim.formula import Operand, Term, apply
from mlu_sim.operands import dense_strides


@bridge("Concat")
def concat(graph: Builder, op: Op) -> Node:
    return graph.concat(op.given, axis_of(op.get("axis"), op[0].rank))


@bridge("Gather")
def gather(graph: Builder, op: Op) -> Node:
    x, indices, axis = op[0], op[1], axis_of(op.get("axis", 0), op[0].rank)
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
    x, indices, shared = op[0], op[1], op.get("batch_dims", 0)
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


@bridge("Pad")
def pad(graph: Builder, op: Op) -> Node:
    x, mode, rule = (
        op[0],
        op.get("mode", "constant"),
        "The pads, the value and the axes are constant.",
    )
    pads = op.ints("pads", 1, rule) or []
    axes = [axis_of(axis, x.rank) for axis in op.ints("axes", 3, rule) or range(x.rank)]
    valid(len(pads) == 2 * len(axes), f"There are {len(pads)} pads for {len(axes)} axes.")
    widths = np.zeros((2, x.rank), int)
    widths[:, axes] = np.reshape(pads, (2, -1))
    if mode == "constant":
        value = scalar(op[2]) if op.optional(2) and op[2].size else op.get("value", 0)
        require(value is not None, rule)
        return graph.pad(x, widths[0].tolist(), widths[1].tolist(), value or 0)
    require(mode in ("reflect", "edge", "wrap"), "The mode is constant, reflect, edge or wrap.")
    cuts, widths = np.maximum(-widths, 0), np.maximum(widths, 0)
    x = graph.slice(x, dict(enumerate(map(range, cuts[0], x.shape - cuts[1]))))
    for axis in np.flatnonzero(widths.any(0)).tolist():
        sources = np.pad(np.arange(x.shape[axis], dtype=np.int32), widths[:, axis], mode)
        x = graph.gather(x, graph.const(sources), axis)
    return x


@bridge("Trilu")
def trilu(graph: Builder, op: Op) -> Node:
    x, k = op[0], int(op.constant(1, "K is a constant.").item()) if op.optional(1) else 0
    ones = np.ones(x.shape[-2:], bool)
    kept = np.triu(ones, k) if op.get("upper", 1) else np.tril(ones, k)
    return graph.where(graph.const(kept), x, graph.const(np.zeros((), x.dtype)))
