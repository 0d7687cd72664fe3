"""Lets attention read a narrow cache as it lies, and widen each tile of it on the way."""

import math
from dataclasses import replace
from typing import NamedTuple

from mlu_bridges.graph import Attention, Graph, Map, Operator, Reshape, Transpose
from mlu_bridges.passes.fusion import formula_of
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Shape
from mlu_sim.formula import Formula
from mlu_sim.isa.notation import Name

# In heights of the array. More queries take several tiles, and each would widen the cache again.
_MOST_QUERIES = 4


class _Narrow(NamedTuple):
    """widen(*parts) is a tensor."""

    parts: list[Name]
    widen: Formula
    moves: list[Operator]  # that give the parts


def read_narrow_caches(graph: Graph, chip: Chip) -> Graph:
    def rule(rewriter: Rewriter, op: Operator) -> list[Operator] | None:
        if not isinstance(op, Attention) or op.rounding or op.k_widen or op.v_widen:
            return None
        q, k, v = (rewriter.nodes[name] for name in (op.q, op.k, op.v))
        queries = math.prod(q.shape[:-1]) // math.prod(k.shape[:-2])
        if queries > _MOST_QUERIES * chip.matrix.rows or not q.dtype == k.dtype == v.dtype:
            return None
        keys, values = (_behind(rewriter, graph, name) for name in (op.k, op.v))
        if not (keys and values):
            return None
        (codes, *k_scales), (more_codes, *v_scales) = keys.parts, values.parts
        op = replace(op, k=codes, k_widen=keys.widen, k_scales=tuple(k_scales))
        op = replace(op, v=more_codes, v_widen=values.widen, v_scales=tuple(v_scales))
        return [*keys.moves, *values.moves, op]

    has_attention = any(isinstance(op, Attention) for op in graph.operators)
    return rewrite(graph, rule) if has_attention else graph


def _behind(rewriter: Rewriter, graph: Graph, name: Name) -> _Narrow | None:
    """If it is made from bytes and their scales, and has only been moved since."""
    op, out = rewriter.producers.get(name), rewriter.nodes[name]
    if isinstance(op, Map):
        codes, *scales = (rewriter.nodes[own] for own in op.inputs)
        is_narrow = codes.dtype.itemsize == 1 and codes.shape == out.shape
        are_scales = all(own.rank == out.rank and own.size < out.size for own in scales)
        return (
            _Narrow(list(op.inputs), formula_of(graph, op), [])
            if is_narrow and are_scales
            else None
        )
    if not isinstance(op, Reshape | Transpose) or not (found := _behind(rewriter, graph, op.x)):
        return None
    parts, moves = [], list(found.moves)
    for part in (rewriter.nodes[own] for own in found.parts):
        shape = _moved_shape(op, part.shape, rewriter.nodes[op.x].shape, out.shape)
        if shape is None:
            return None
        parts.append(rewriter.tensor(part.dtype, shape))
        moves.append(replace(op, out=parts[-1], x=part.name))
    return _Narrow(parts, found.widen, moves)


def _moved_shape(op: Reshape | Transpose, own: Shape, before: Shape, after: Shape) -> Shape | None:
    """That of a tensor which broadcasts to the one that is moved."""
    if isinstance(op, Transpose):
        return tuple(own[axis] for axis in op.order)
    keeps_the_matrix = before[-2:] == after[-2:] and own[:-2] == before[:-2]
    return (*after[:-2], *own[-2:]) if keeps_the_matrix else None
