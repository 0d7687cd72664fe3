"""Puts products on the matrix unit. Each gives raw sums, which `real` turns into values."""

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.bind import Factor, check_format
from mlu_bridges.builder import Builder, along, broadcast_shapes
from mlu_bridges.graph import Layout, Node, channels_last, row_major
from mlu_bridges.registry import valid
from mlu_bridges.window import Window
from mlu_sim.dtypes import FLOAT32, DType, sum_type


def matmul(graph: Builder, x: Factor, w: Factor) -> Node:
    """x[..., M, K] by w[..., N, K]."""
    a, b = x.node, w.node
    fits = a.shape[-1] == b.shape[-1]
    valid(fits, f"The first operand has {a.shape[-1]} columns and the second {b.shape[-1]} rows.")
    check_format(graph, a, b)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    operands = a, _filter(graph, b, row_major(b.rank))
    dtype = sum_type(a.dtype, b.dtype)
    return graph.add(ops.MatMul, dtype, shape, *operands, x_zero=x.zero, w_zero=w.zero)


def conv(graph: Builder, x: Factor, w: Factor, window: Window, groups: int) -> Node:
    a, b = x.node, w.node
    fits = groups >= 1 and a.shape[1] == b.shape[1] * groups and b.shape[0] % groups == 0
    valid(fits, f"The input has {a.shape[1]} channels and the filter takes {b.shape[1] * groups}.")
    check_format(graph, a, b)
    shape = (a.shape[0], b.shape[0], *window.outputs)
    operands = a, _filter(graph, b, channels_last(b.rank))
    geometry, dtype = (window.strides, window.dilations, window.before), sum_type(a.dtype, b.dtype)
    return graph.add(ops.Conv, dtype, shape, *operands, *geometry, x_zero=x.zero, w_zero=w.zero)


def real(
    graph: Builder,
    sums: Node,
    factors: tuple[Factor, Factor],
    axis: int,
    bias: Node | None,
    dtype: DType,
) -> Node:
    """Apply the scales and the bias, both along the output-channel `axis`."""
    x, w = factors
    scale = along(np.asarray(x.scale * w.scale), axis, sums.rank)
    if bias is None or bias.constant:
        values = bias.constant.array() if bias and bias.constant else np.zeros(1, FLOAT32)
        return graph.affine(sums, scale, along(values, axis, sums.rank), dtype)
    scaled = graph.affine(sums, scale, np.zeros((), FLOAT32), FLOAT32)
    shift = graph.reshape(bias, along(np.empty(bias.size), axis, sums.rank).shape)
    return graph.map(lambda value, bias: value + bias, scaled, shift, dtype=dtype)


def _filter(graph: Builder, w: Node, layout: Layout) -> Node:
    return graph.const(w.constant, layout) if w.constant else w
