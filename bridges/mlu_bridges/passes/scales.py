"""Keeps quantized tensors as integers for as long as their operators allow."""

from dataclasses import replace

from mlu_bridges.graph import Codes, Dequantize, Graph, Map, Operator, keeps_scale
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.conversion import Conversion
from mlu_sim.isa.notation import Name


def propagate_scales(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _dequantize_later, _find_codes), _as_conversion)


def _dequantize_later(graph: Rewriter, op: Operator) -> list[Operator] | None:
    source = graph.producers.get(op.reads[0])
    if not (isinstance(source, Dequantize) and keeps_scale(op, source.scale)):
        return None
    codes = graph.tensor(graph.nodes[source.x].dtype, graph.nodes[op.out].shape)
    names = {op.out: codes, source.out: source.x}
    on_codes = op.renamed(lambda name: names.get(name, name))
    return [on_codes, replace(source, out=op.out, x=codes, **op.origin)]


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
