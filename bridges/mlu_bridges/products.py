"""Puts products on the matrix unit. Each gives raw sums, which `real` turns into values."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.bind import Factor, bind, check_format
from mlu_bridges.builder import Builder, along, broadcast_shapes, is_known
from mlu_bridges.graph import Layout, Node, channels_last, row_major
from mlu_bridges.narrow import Packed, packed
from mlu_bridges.refusals import valid
from mlu_bridges.window import Window
from mlu_sim.dtypes import FLOAT32, INT32, INT64, DType, Shape, is_float, sum_type, value_range


def matmul(graph: Builder, x: Factor, w: Factor) -> Node:
    """x[..., M, K] by w[..., N, K]."""
    a = x.node
    b = w.node
    fits = a.shape[-1] == b.shape[-1]
    valid(fits, f"The first operand has {a.shape[-1]} columns and the second {b.shape[-1]} rows.")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    if narrow := _packed(graph, x, w):
        # The filters side by side, as the array takes them and as their scales lie.
        rank = len(narrow.parts[0].shape)
        layout = (*range(b.rank - 2), *range(b.rank - 1, rank), b.rank - 2)
        depth = math.prod(broadcast_shapes(*(part.shape for part in narrow.parts))[b.rank - 1 :])
        padded = graph.pad(a, [0] * a.rank, [*[0] * (a.rank - 1), depth - a.shape[-1]])
        kind = partial(ops.MatMul, depth_axes=narrow.depth_axes, padding=depth - a.shape[-1])
        return _widened_sums(graph, kind, shape, padded, narrow, layout)
    return _sums(graph, ops.MatMul, shape, x, _filter(graph, w, row_major(b.rank)), b.shape[-1])


def real_matmul(graph: Builder, x: Node, w: Node) -> Node:
    """A `matmul` of real operands, in float32."""
    factors = bind(graph, x, w, channel_axis=w.rank - 2)
    sums = matmul(graph, *factors)
    return real(graph, sums, factors, sums.rank - 1, None, FLOAT32)


def conv(graph: Builder, x: Factor, w: Factor, window: Window, groups: int) -> Node:
    """x[batch, channel, *pixels] by w[filter, channel of its group, *taps]."""
    a = x.node
    b = w.node
    fits = groups >= 1 and a.shape[1] == b.shape[1] * groups and b.shape[0] % groups == 0
    valid(fits, f"The input has {a.shape[1]} channels and the filter takes {b.shape[1] * groups}.")
    shape = (a.shape[0], b.shape[0], *window.outputs)
    kind = partial(ops.Conv, strides=window.strides, dilations=window.dilations, pads=window.before)
    if (narrow := _packed(graph, x, w)) and narrow.depth_axes == 1:
        return _widened_sums(graph, kind, shape, a, narrow, channels_last(b.rank))
    terms = math.prod(b.shape[1:])
    return _sums(graph, kind, shape, x, _filter(graph, w, channels_last(b.rank)), terms)


def _packed(graph: Builder, x: Factor, w: Factor) -> Packed | None:
    narrow = w.node.constant and w.node.constant.narrow
    if not (narrow and is_float(w.node.dtype) and w.node.size):
        return None
    check_format(graph, x.node, w.node)
    return packed(narrow)


def _widened_sums(
    graph: Builder,
    kind: Callable[..., ops.Product],
    shape: Shape,
    x: Node,
    w: Packed,
    layout: Layout,
) -> Node:
    codes, *extras = (graph.const(part, layout) for part in w.parts)
    return graph.add(kind, FLOAT32, shape, x=x, w=codes, widen=w.widen, w_extras=tuple(extras))


def _sums(
    graph: Builder, kind: Callable[..., ops.Product], shape: Shape, x: Factor, w: Factor, terms: int
) -> Node:
    dtype = sum_type(x.node.dtype, w.node.dtype)
    if not terms:
        return graph.broadcast(graph.const(np.zeros((), dtype)), shape)
    check_format(graph, x.node, w.node)
    add = partial(graph.add, kind, x=x.node, w=w.node, x_zero=x.zero, w_zero=w.zero)
    if dtype == INT32:
        safe_terms = int(value_range(INT32)[1] // (_largest(x) * _largest(w)))
        if terms > safe_terms:
            return add(INT64, shape, most_terms=safe_terms)
    return add(dtype, shape)


def _largest(factor: Factor) -> float:
    """The greatest magnitude that a code can have, less its zero point."""
    low, high = value_range(factor.node.dtype)
    if isinstance(factor.zero, Node):
        return high - low
    return max(high - factor.zero, factor.zero - low)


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
    if bias is None or is_known(bias):
        values = bias.constant.array() if bias and bias.constant else np.zeros(1, FLOAT32)
        return graph.affine(sums, scale, along(values, axis, sums.rank), dtype)
    scaled = graph.affine(sums, scale, np.zeros((), FLOAT32), FLOAT32)
    shift = graph.reshape(bias, along(np.empty(bias.size), axis, sums.rank).shape)
    return graph.map(lambda value, bias: value + bias, scaled, shift, dtype=dtype)


def _filter(graph: Builder, w: Factor, layout: Layout) -> Factor:
    return replace(w, node=graph.const(w.node.constant, layout)) if w.node.constant else w
