"""Lets a convolution do the padding that stands before it, which its loads do for nothing."""

from dataclasses import replace

from mlu_bridges.graph import Conv, Graph, Operator, Pad
from mlu_bridges.passes.rewriting import Rewriter, rewrite


def fold_pads(graph: Graph) -> Graph:
    return rewrite(graph, _pad_into_conv)


def _pad_into_conv(graph: Rewriter, op: Operator) -> list[Operator] | None:
    pad = graph.producers.get(op.x) if isinstance(op, Conv) else None
    if not (isinstance(op, Conv) and isinstance(pad, Pad) and pad.value == op.x_zero):
        return None
    x, padded = graph.nodes[pad.x], graph.nodes[pad.out]
    spans = zip(pad.before, x.shape, padded.shape, strict=True)
    crops = any(before < 0 or before + size > total for before, size, total in spans)
    if crops or x.shape[:2] != padded.shape[:2]:
        return None
    pads = tuple(own + more for own, more in zip(op.pads, pad.before[2:], strict=True))
    return [replace(op, x=pad.x, pads=pads)]
