"""Moves a map ahead of transposes, reshapes and concats, where it can become an epilogue."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mlu_bridges.graph import Accumulating, Concat, Graph, Map, Node, Operator, Reshape, Transpose
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.reshaping import runs_of_axes
from mlu_bridges.passes.fusion import fuse
from mlu_bridges.passes.layouts import LOOK_BACK
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.dtypes import Shape
from mlu_sim.isa.notation import Name

Move = Transpose | Reshape | Concat
_LARGEST_SPREAD = 4096  # elements of a constant that has to be repeated to follow a reshape


def fuse_across_moves(graph: Graph) -> Graph:
    users = graph.users()

    def rule(rewriter: Rewriter, op: Operator) -> list[Operator] | None:
        if not isinstance(op, Map):
            return None
        x, *others = (rewriter.nodes[name] for name in op.inputs)
        move, out = rewriter.producers.get(x.name), rewriter.nodes[op.out]
        if not (isinstance(move, Move) and _follows_sums(rewriter, users, x.name)):
            return None
        if x.shape != out.shape or out.dtype.itemsize > x.dtype.itemsize:
            return None
        before = rewriter.nodes[move.reads[0]].shape
        constants = [_moved_back(other, move, out.shape, before) for other in others]
        if not all(constants):
            return None
        extras = tuple(map(rewriter.variant_of, others, filter(None, constants)))
        names = {
            name: rewriter.tensor(out.dtype, rewriter.nodes[name].shape) for name in move.reads
        }
        early = [replace(op, out=names[name], inputs=(name, *extras)) for name in names]
        return [*early, replace(move.renamed(lambda name: names.get(name, name)), out=op.out)]

    moved = rewrite(graph, rule)
    return graph if moved.operators == graph.operators else fuse(moved)


def _follows_sums(
    graph: Rewriter, users: Mapping[Name, set[Name | None]], name: Name, depth: int = 0
) -> bool:
    """Whether it holds nothing but results of sums, which nothing else reads."""
    source = graph.producers.get(name)
    if len(users[name]) > 1 or depth > LOOK_BACK:
        return False
    if isinstance(source, Move):
        return all(_follows_sums(graph, users, own, depth + 1) for own in source.reads)
    return isinstance(source, Accumulating)


def _moved_back(operand: Node, move: Move, after: Shape, before: Shape) -> Constant | None:
    """A constant that broadcasts to the shape `after` the move, for the shape `before` it."""
    if operand.constant is None or operand.size > _LARGEST_SPREAD:
        return None
    sizes = [1] * (len(after) - operand.rank) + list(operand.shape)
    ranked = operand.constant.reshaped(tuple(sizes))
    if isinstance(move, Concat):
        return ranked if sizes[move.axis] == 1 else None
    if isinstance(move, Transpose):
        return ranked.transposed(tuple(np.argsort(move.order).tolist()))
    earlier = [1] * len(before)
    for old, new in runs_of_axes(before, after):
        if any(sizes[axis] > 1 for axis in new):
            sizes = [after[axis] if axis in new else size for axis, size in enumerate(sizes)]
            earlier = [before[axis] if axis in old else size for axis, size in enumerate(earlier)]
    if math.prod(sizes) > _LARGEST_SPREAD:
        return None
    spread = tuple(sizes)
    repeated = ranked.viewed(("spread", spread), spread, lambda own: np.broadcast_to(own, spread))
    return repeated.reshaped(tuple(earlier))
