"""Keeps quantized tensors as integers for as long as their operators allow."""

import math
import operator
from dataclasses import replace

from mlu_bridges.graph import Codes, Concat, Dequantize, Graph, Map, Operator, Pool, keeps_scale
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.conversion import Conversion
from mlu_sim.dtypes import FLOAT32, INT32
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import window_span

_MOST_TAPS = 1 << 16  # float32 holds such sums exactly


def propagate_scales(graph: Graph) -> Graph:
    rules = _dequantize_later, _find_codes, _pool_codes, _quantize_parts, _same_codes_again
    return rewrite(rewrite(graph, *rules), _as_conversion)


def _dequantize_later(graph: Rewriter, op: Operator) -> list[Operator] | None:
    source = graph.producers.get(op.reads[0])
    if not (isinstance(source, Dequantize) and keeps_scale(op, source.scale)):
        return None
    codes = graph.tensor(graph.nodes[source.x].dtype, graph.nodes[op.out].shape)
    names = {op.out: codes, source.out: source.x}
    on_codes = op.renamed(lambda name: names.get(name, name))
    return [on_codes, replace(source, out=op.out, x=codes, **op.origin)]


def _pool_codes(graph: Rewriter, op: Operator) -> list[Operator] | None:
    """An average sums the codes, and scales afterwards. Padding is the code 0."""
    source = graph.producers.get(op.reads[0])
    if not (isinstance(op, Pool) and op.kind == "add" and isinstance(source, Dequantize)):
        return None
    codes, out = graph.nodes[source.x], graph.nodes[op.out]
    spans = map(window_span, out.shape[2:], op.taps, op.strides, op.dilations)
    padded = any(op.pads) or any(map(operator.gt, spans, codes.shape[2:]))
    taps = math.prod(op.taps)
    if (source.zero and padded) or codes.dtype.itemsize > 1 or taps > _MOST_TAPS:
        return None
    sums = graph.tensor(INT32, out.shape)
    real = Conversion(source.scale, in_zero=source.zero * taps)
    return [replace(op, out=sums, x=source.x), Map(op.out, (sums,), real, **op.origin)]


def _quantize_parts(graph: Rewriter, op: Operator) -> list[Operator] | None:
    """A concat between quantizers joins codes."""
    concat = graph.producers.get(op.reads[0])
    if not (isinstance(op, Map) and _quantizes(op, graph) and isinstance(concat, Concat)):
        return None
    if not any(isinstance(graph.producers.get(name), Dequantize) for name in concat.inputs):
        return None
    dtype = graph.nodes[op.out].dtype
    parts = [
        replace(op, out=graph.tensor(dtype, graph.nodes[name].shape), inputs=(name,))
        for name in concat.inputs
    ]
    return [
        *parts,
        replace(concat, out=op.out, inputs=tuple(part.out for part in parts), **op.origin),
    ]


def _quantizes(op: Map, graph: Rewriter) -> bool:
    one_input = isinstance(op.function, Conversion) and len(op.inputs) == 1
    return one_input and graph.nodes[op.out].dtype.itemsize == 1


def _same_codes_again(graph: Rewriter, op: Operator) -> Name | None:
    source = graph.producers.get(op.reads[0])
    if not (isinstance(op, Map) and _quantizes(op, graph) and isinstance(source, Dequantize)):
        return None
    inverse = op.function == Conversion(source.scale, out_zero=source.zero, divide=True)
    exact = graph.nodes[source.out].dtype == FLOAT32 and 1e-30 < abs(source.scale) < 1e30
    same_type = graph.nodes[source.x].dtype == graph.nodes[op.out].dtype
    return source.x if inverse and exact and same_type else None


def _find_codes(graph: Rewriter, op: Operator) -> Name | None:
    if not isinstance(op, Codes):
        return None
    source = graph.producers[op.x]
    assert isinstance(source, Dequantize)
    return source.x


def _as_conversion(graph: Rewriter, op: Operator) -> list[Operator] | None:
    if not isinstance(op, Dequantize):
        return None
    return [Map(op.out, (op.x,), Conversion(op.scale, in_zero=op.zero), **op.origin)]
