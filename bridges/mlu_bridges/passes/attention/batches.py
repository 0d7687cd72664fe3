"""Exporters split and join the axes of batches and heads at will, and repeat shared heads."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from mlu_bridges.graph import Broadcast, Map, Operator, Reshape, Transpose
from mlu_bridges.passes.rewriting import Rewriter
from mlu_sim.dtypes import Shape
from mlu_sim.formula import Formula, Ref, Step
from mlu_sim.isa.notation import Name


class Framed(NamedTuple):
    """A tensor whose leading axes broadcast to `frame`. Its last two are those of a matrix."""

    name: Name
    frame: Shape


class Batch(NamedTuple):
    """Leading axes so fine that each of several frames is a way to join them."""

    shape: Shape

    @staticmethod
    def common_to(frames: Iterable[Shape]) -> Batch | None:
        edges = {1}.union(*(itertools.accumulate(frame, operator.mul) for frame in frames))
        steps = [divmod(outer, inner) for inner, outer in itertools.pairwise(sorted(edges))]
        return None if any(rest for _, rest in steps) else Batch(tuple(size for size, _ in steps))

    def refined(self, shape: Shape, frame: Shape) -> Shape:
        """The shape that a tensor in `frame` has along these axes."""
        *leading, rows, columns = (1,) * (len(frame) + 2 - len(shape)) + shape
        fine = list(self.shape)
        sizes = []
        for own, whole in zip(leading, frame, strict=True):
            while whole > 1:
                sizes.append(fine[0] if own > 1 else 1)
                whole //= fine.pop(0)
        return (*sizes, rows, columns)


class Source(NamedTuple):
    """An operand is this tensor times `scale`, with the last two axes perhaps swapped."""

    tensor: Framed
    swapped: bool = False
    scale: float = 1


def unexpanded(operand: Framed, graph: Rewriter, may_scale: bool) -> Source:
    """What an operand was made of, before it was scaled and its heads were repeated."""
    best = found = Source(operand)
    reshaped = False
    while op := graph.producers.get(found.tensor.name):
        out, x = graph.nodes[op.out], graph.nodes[op.reads[0]]
        same_matrix = x.shape[-2:] == out.shape[-2:]
        fills_frame = math.prod(out.shape[:-2]) == math.prod(found.tensor.frame)
        found = found._replace(tensor=Framed(x.name, found.tensor.frame))
        if isinstance(op, Broadcast) and same_matrix:
            return found
        if _swaps_last_two(op):
            found = found._replace(swapped=not found.swapped)
        elif may_scale and x.dtype == out.dtype and (factor := _factor(op)):
            found = found._replace(scale=found.scale * factor)
        elif isinstance(op, Reshape) and same_matrix and fills_frame:
            found = found._replace(tensor=Framed(x.name, x.shape[:-2]))
            reshaped = True
        else:
            break
        if not reshaped:  # looking through a reshape pays only if a broadcast lies behind it
            best = found
    return best


def _swaps_last_two(op: Operator) -> bool:
    if not isinstance(op, Transpose):
        return False
    rank = len(op.order)
    return op.order == (*range(rank - 2), rank - 1, rank - 2)


def _factor(op: Operator) -> float | None:
    """The number by which a map multiplies its input, if that is all it does."""
    match op:
        case Map(function=Formula(1, (Step("mul", (Ref(), float(by)) | (float(by), Ref())),))):
            return by
        case Map(function=Formula(1, (Step("div", (Ref(), float(by))),))) if by:
            return 1 / by
    return None
