"""Joins scales and shifts in a row, which is how a batch norm is folded into a convolution."""

from dataclasses import replace

from mlu_bridges.graph import Affine, Graph, Map, Operator
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Formula, Operand, Term


def fold_affine(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _joined), _as_map)


def _joined(graph: Rewriter, op: Operator) -> list[Operator] | None:
    if not isinstance(op, Affine):
        return None
    first = graph.producers.get(op.x)
    if not isinstance(first, Affine) or graph.nodes[op.x].dtype != FLOAT32:  # or it would round
        return None
    scale = graph.values(first.scale) * graph.values(op.scale)
    bias = graph.values(first.bias) * graph.values(op.scale) + graph.values(op.bias)
    return [replace(op, x=first.x, scale=graph.const(scale), bias=graph.const(bias))]


def _as_map(graph: Rewriter, op: Operator) -> list[Operator] | None:
    """Without a step that changes nothing, and with a single number as a literal."""
    if not isinstance(op, Affine):
        return None
    steps = [
        (step, name)
        for step, name, neutral in ((Term.__mul__, op.scale, 1), (Term.__add__, op.bias, 0))
        if (graph.values(name) != neutral).any()
    ]
    tensors = [name for _, name in steps if graph.nodes[name].size > 1]

    def affine(x: Term, *terms: Term) -> Operand:
        rest = iter(terms)
        for step, name in steps:
            x = step(x, next(rest) if name in tensors else graph.values(name).item())
        return x

    return [Map(op.out, (op.x, *tensors), Formula.of(affine, 1 + len(tensors)), **op.origin)]
