"""Narrows a value before it is moved, so that the operator that made it stores fewer bytes."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mlu_bridges.graph import (
    Concat,
    Gather,
    Graph,
    Map,
    Node,
    Operator,
    Pad,
    Pool,
    Reshape,
    Slice,
    Transpose,
    keeps_scale,
)
from mlu_bridges.graph.fillers import holding_fillers
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.conversion import Conversion
from mlu_sim.dtypes import FLOAT16, FLOAT32, Array
from mlu_sim.formula import Formula
from mlu_sim.isa.notation import Name

_PRODUCT = Formula.of(operator.mul, 2)
_NEARLY_ALL = 0.8
_ONE = np.ones((), FLOAT32)


def narrow_early(graph: Graph) -> Graph:
    users = graph.users()
    filled = functools.cache(lambda: holding_fillers(graph))

    def rule(rewriter: Rewriter, op: Operator) -> list[Operator] | None:
        if not (isinstance(op, Map) and narrows(rewriter.nodes, op)):
            return None
        mover = rewriter.producers.get(op.inputs[0])
        factors = _ONE
        if isinstance(mover, Map) and _scales(rewriter, mover) and len(users[mover.out]) <= 1:
            factors = rewriter.values(mover.inputs[1])
            mover = rewriter.producers.get(mover.inputs[0])
        if mover is None or len(users[mover.out]) > 1:
            return None
        sources = _sources(rewriter, mover, op, factors)
        can_overflow = rewriter.nodes[op.out].dtype == FLOAT16
        if sources and can_overflow and not filled().isdisjoint(sources):
            return None
        early = []
        names = {}
        for name, own in sources.items():
            shape = rewriter.nodes[name].shape
            scaled = name if factors is _ONE else rewriter.tensor(FLOAT32, shape)
            if factors is not _ONE:
                early.append(Map(scaled, (name, rewriter.const(own)), _PRODUCT, **op.origin))
            names[name] = rewriter.tensor(rewriter.nodes[op.out].dtype, shape)
            early.append(replace(op, out=names[name], inputs=(scaled,)))
        moved = replace(mover.renamed(lambda name: names.get(name, name)), out=op.out)
        if isinstance(moved, Pad) and isinstance(op.function, Conversion):
            moved = replace(moved, value=op.function.out_zero)
        return [*early, moved] if sources else None

    return rewrite(graph, rule)


def narrows(nodes: Mapping[Name, Node], op: Map) -> bool:
    source, target = nodes[op.inputs[0]].dtype, nodes[op.out].dtype
    keeps_order = isinstance(op.function, Conversion) and op.function.alpha > 0
    shrinks = source == FLOAT32 and target.itemsize < source.itemsize
    return keeps_order and shrinks and len(op.inputs) == 1


def _scales(graph: Rewriter, op: Map) -> bool:
    """Whether it multiplies by positive constants, as for each channel."""
    if op.function != _PRODUCT:
        return False
    x, factors = (graph.nodes[name] for name in op.inputs)
    fits = x.dtype == FLOAT32 and x.shape == graph.nodes[op.out].shape and x.rank == factors.rank
    known = factors.constant
    return bool(fits and known and not known.varies and (known.array() > 0).all())


def _sources(graph: Rewriter, mover: Operator, op: Map, factors: Array) -> dict[Name, Array]:
    """What to narrow in the place of the mover's result, with its factors. Nothing if no gain."""
    varying = {axis for axis, size in enumerate(factors.shape) if size > 1}
    if isinstance(mover, Concat):
        if mover.axis not in varying:
            return dict.fromkeys(mover.inputs, factors)
        ends = np.cumsum([graph.nodes[name].shape[mover.axis] for name in mover.inputs])
        parts = dict(zip(mover.inputs, np.split(factors, ends[:-1], mover.axis), strict=True))
        return parts if len(parts) == len(mover.inputs) else {}
    if isinstance(mover, Pad):
        before, after = (graph.nodes[name].shape for name in (mover.x, mover.out))
        keeps_factors = all(before[axis] == after[axis] for axis in varying)
        return {mover.x: factors} if keeps_factors and _pads_with_zero(mover, op) else {}
    if not isinstance(mover, Transpose | Reshape | Slice | Gather | Pool):
        return {}
    x, out = graph.nodes[mover.x], graph.nodes[op.out]
    if isinstance(mover, Gather):
        keeps_axes = x.rank == out.rank and not mover.along and mover.axis not in varying
        allowed = out.size >= x.size and (factors is _ONE or keeps_axes)
    elif isinstance(mover, Slice):
        allowed = factors is _ONE and out.size >= _NEARLY_ALL * x.size
    else:
        allowed = varying <= {1} if isinstance(mover, Pool) else factors is _ONE
    gains = allowed and keeps_scale(mover, 1) and _is_computed(graph, mover.x)
    return {mover.x: factors} if gains else {}


def _pads_with_zero(pad: Pad, op: Map) -> bool:
    """Before the conversion, and so with its zero point after it."""
    conversion = op.function
    assert isinstance(conversion, Conversion)
    is_plain = not (conversion.shift or conversion.in_zero)
    keeps_zero = conversion.low is None and conversion.high is None
    return pad.value == 0 and is_plain and keeps_zero


def _is_computed(graph: Rewriter, name: Name) -> bool:
    while isinstance(source := graph.producers.get(name), Transpose | Reshape):
        name = source.x
    return source is not None
