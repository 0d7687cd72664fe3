"""Makes a depthwise filter compute several neighbouring outputs at once.

Alone, such a filter uses one column of the array. Shifted copies, padded with zeros, use more, and
share most of their rows. That is exact only for integers, since 0 times infinity is NaN.
"""

import math
from dataclasses import replace

import numpy as np

from mlu_bridges.graph import Conv, Depthwise, Graph, Node, Operator
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, is_float
from mlu_sim.formats import product_format
from mlu_sim.isa.operands import window_span
from mlu_sim.timing import costs

_MOST_SHIFTS = 8
_WORTH_IT = 0.8


def shift_depthwise(graph: Graph, chip: Chip) -> Graph:
    def rule(rewriter: Rewriter, op: Operator) -> list[Operator] | None:
        if type(op) is not Conv or not _can_shift(op, rewriter):
            return None
        counts = range(1, min(_MOST_SHIFTS, rewriter.nodes[op.out].shape[-1]) + 1)
        cycles = {count: _cycles(op, count, rewriter, chip) for count in counts}
        shifts = min(counts, key=cycles.__getitem__)
        if cycles[shifts] > _WORTH_IT * cycles[1]:
            return None
        w = _shifted(op, shifts, rewriter)
        return [replace(Depthwise(**op.settings), w=w.name)]

    return rewrite(graph, rule)


def _can_shift(op: Conv, graph: Rewriter) -> bool:
    x, w = graph.nodes[op.x], graph.nodes[op.w]
    is_depthwise = w.shape[:2] == (x.shape[1], 1) and x.shape[1] > 1
    one_zero = isinstance(op.w_zero, int) and isinstance(op.x_zero, int)
    plain = op.dilations[-1] == 1 and op.most_terms is None and w.constant is not None
    plain &= not op.is_packed and op.useful_terms is None
    return is_depthwise and one_zero and plain and not is_float(x.dtype)


def _cycles(op: Conv, shifts: int, graph: Rewriter, chip: Chip) -> float:
    x, w, out = (graph.nodes[name] for name in (op.x, op.w, op.out))
    number_format = product_format(x.dtype, w.dtype)
    assert number_format
    batch, channels, *pixels, width = out.shape
    rows = batch * math.prod(pixels)
    taps = math.prod(w.shape[2:-1]) * window_span(shifts, w.shape[-1], op.strides[-1], 1)

    def kernel(count: int) -> float:
        gemm = costs.Gemm(count, shifts, taps, groups=channels)
        busy = max(costs.matrix_cycles(chip, number_format, gemm) / chip.cores, chip.matrix.rows)
        loading = channels * shifts * taps * w.dtype.itemsize / chip.dram.streamed_per_cycle
        return float(busy + loading + chip.dram.latency + chip.matrix.rows + chip.matrix.cols)

    whole, rest = divmod(width, shifts)
    return kernel(rows * whole) + (kernel(rows) if rest else 0)


def _shifted(op: Conv, shifts: int, graph: Rewriter) -> Node:
    w, stride = graph.nodes[op.w], op.strides[-1]
    assert w.constant
    channels, _, *taps, width = w.shape
    shape = (channels, shifts, *taps, window_span(shifts, width, stride, 1))

    def copies(filters: Array) -> Array:
        shifted = np.full(shape, op.w_zero, filters.dtype)
        for shift in range(shifts):
            shifted[:, shift, ..., shift * stride : shift * stride + width] = filters[:, 0]
        return shifted

    constant = w.constant.derived(("shifted", shifts, stride, op.w_zero), w.dtype, shape, copies)
    name = graph.tensor(w.dtype, shape)
    layout = (*range(1, len(shape)), 0)
    graph.nodes[name] = replace(w, name=name, shape=shape, layout=layout, constant=constant)
    return graph.nodes[name]
