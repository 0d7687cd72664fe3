"""Puts products on the matrix unit. Each gives raw sums, which `real` turns into values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.bind import as_floats, bind, check_format
from mlu_bridges.builder import Builder, along, broadcast_shapes, is_known
from mlu_bridges.factors import Factor
from mlu_bridges.graph import Layout, Node, channels_last, row_major
from mlu_bridges.graph.constants import Constant
from mlu_bridges.packed_filters import packed_by_channel, packed_matrix, recognized
from mlu_bridges.refusals import valid
from mlu_bridges.weights.packing import Packed
from mlu_bridges.window import Window
from mlu_sim.dtypes import (
    FLOAT32,
    INT32,
    INT64,
    UINT8,
    DType,
    Shape,
    sum_type,
    value_range,
)
from mlu_sim.formats import SPARSE_GROUP, SPARSE_KEPT, TERMS_IN_A_BYTE_OF_PLACES
from mlu_sim.formula import Term


def matmul(graph: Builder, x: Factor, w: Factor) -> Node:
    """x[..., M, K] by w[..., N, K]."""
    a, b = x.node.shape, w.node.shape
    return matrix_sums(graph, ops.MatMul, (*broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-2]), x, w)


def matrix_sums(
    graph: Builder, kind: type[ops.Product], shape: Shape, x: Factor, w: Factor, **fields: Any
) -> Node:
    """Along the last axis of both."""
    a = x.node
    b = w.node
    depth = a.shape[-1]
    valid(
        depth == b.shape[-1],
        f"The first operand has {depth} columns and the second {b.shape[-1]} rows.",
    )
    w = recognized(graph, w, b.rank - 1)
    stored = packed_matrix(graph, x, w)
    if stored is None:
        filters = _filter(graph, w, row_major(b.rank))
        return _sums(graph, kind, shape, (x, w), depth, w=filters, **fields)
    lacking = -depth % (stored.block or 1)
    # The filters side by side, as the array takes them and as their scales lie.
    layout = (*range(b.rank - 2), *range(b.rank - 1, len(stored.parts[0].shape)), b.rank - 2)
    return _sums(
        graph,
        kind,
        shape,
        (replace(x, node=_padded(graph, x, lacking)), w),
        depth,
        x_scales=x.by_block,
        useful_terms=_kept(depth) if w.is_sparse else depth if lacking else None,
        **_packed_fields(stored, w, lambda part: graph.const(part, layout)),
        **fields,
    )


def _padded(graph: Builder, x: Factor, count: int) -> Node:
    """With more terms, which add nothing."""
    rank = x.node.rank
    after = [*[0] * (rank - 1), count]
    return graph.pad(x.node, [0] * rank, after, x.zero if isinstance(x.zero, int) else 0)


def _kept(terms: int) -> int:
    return terms // SPARSE_GROUP * SPARSE_KEPT + min(terms % SPARSE_GROUP, SPARSE_KEPT)


def real_matmul(graph: Builder, x: Node, w: Node) -> Node:
    """A `matmul` of real operands, in float32."""
    factors = bind(graph, x, w, channel_axis=w.rank - 2)
    sums = matmul(graph, *factors)
    return real(graph, sums, factors, sums.rank - 1, None, FLOAT32)


def float_matmul(graph: Builder, x: Node, w: Node) -> Node:
    """The same, for a table of numbers that are not weights and so get no other format."""
    left, right = as_floats(graph, x, w)
    return matmul(graph, left, right)


def conv(graph: Builder, x: Factor, w: Factor, window: Window, groups: int) -> Node:
    """x[batch, channel, *pixels] by w[filter, channel of its group, *taps]."""
    a = x.node
    b = w.node
    fits = groups >= 1 and a.shape[1] == b.shape[1] * groups and b.shape[0] % groups == 0
    valid(fits, f"The input has {a.shape[1]} channels and the filter takes {b.shape[1] * groups}.")
    shape = (a.shape[0], b.shape[0], *window.outputs)
    terms = math.prod(b.shape[1:])
    geometry: dict[str, Any] = {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": window.before,
    }
    w = recognized(graph, w, 1) if b.shape[1] % TERMS_IN_A_BYTE_OF_PLACES == 0 else w
    stored = packed_by_channel(graph, x, w)
    if stored is None:
        filters = _filter(graph, w, channels_last(b.rank))
        return _sums(graph, ops.Conv, shape, (x, w), terms, w=filters, **geometry)

    def bound(part: Constant) -> Node:
        """From [filter, *taps, *channels] to [filter, block of channels, *taps, *the rest]."""
        taps, within = range(1, b.rank - 1), range(b.rank, len(part.shape))
        layout = (*range(2, b.rank), 1, *within, 0) if within else channels_last(b.rank)
        return graph.const(part.transposed((0, b.rank - 1, *taps, *within)), layout)

    useful = terms // 2 if w.is_sparse else None
    fields = _packed_fields(stored, w, bound) | geometry
    return _sums(graph, ops.Conv, shape, (x, w), terms, useful_terms=useful, **fields)


def _packed_fields(stored: Packed, w: Factor, bound: Callable[[Constant], Node]) -> dict[str, Any]:
    """Those of a product. `bound` makes a filter of each part."""
    codes, *extras = map(bound, stored.parts)
    return {
        "w": codes,
        "widen": stored.widen,
        "wide_type": w.node.dtype if stored.widen else None,
        "w_extras": tuple(extras),
        "depth_axes": stored.depth_axes,
        "w_scales": stored.scales and bound(stored.scales),
        "w_places": stored.places and bound(stored.places),
    }


def _sums(
    graph: Builder,
    kind: type[ops.Product],
    shape: Shape,
    factors: tuple[Factor, Factor],
    terms: int,
    result: DType | None = None,
    **fields: Any,
) -> Node:
    """The `result` is the type that an epilogue gives."""
    x, w = factors
    dtype = sum_type(x.node.dtype, w.node.dtype)
    if not terms:
        return graph.broadcast(graph.const(np.zeros((), dtype)), shape)
    check_format(graph, x.node.dtype, UINT8 if x.by_block else w.node.dtype)
    fields |= {"x": x.node, "x_zero": x.zero, "w_zero": w.zero}
    if dtype == INT32:
        safe_terms = int(value_range(INT32)[1] // (_largest(x) * _largest(w)))
        if terms > safe_terms:
            return graph.add(kind, result or INT64, shape, most_terms=safe_terms, **fields)
    return graph.add(kind, result or dtype, shape, **fields)


def _largest(factor: Factor) -> float:
    """The greatest magnitude that a code can have, less its zero point."""
    low, high = value_range(factor.node.dtype)
    if isinstance(factor.zero, Node):
        return high - low
    return max(high - factor.zero, factor.zero - low)


def real(
    graph: Builder,
    sums: Node,
    factors: Sequence[Factor],
    axis: int,
    bias: Node | None,
    dtype: DType,
) -> Node:
    """Apply the scales and the bias, both along the output-channel `axis`."""
    x, w = factors
    for scales in filter(None, (x.by_row, w.by_row and _by_channel(graph, w.by_row, sums, axis))):
        sums = graph.map(Term.__mul__, sums, scales, dtype=FLOAT32)
    scale = along(np.asarray(x.scale * w.scale), axis, sums.rank)
    if bias is None or is_known(bias):
        values = bias.constant.array() if bias and bias.constant else np.zeros(1, FLOAT32)
        return graph.affine(sums, scale, along(values, axis, sums.rank), dtype)
    scaled = graph.affine(sums, scale, np.zeros((), FLOAT32), FLOAT32)
    shift = graph.reshape(bias, along(np.empty(bias.size), axis, sums.rank).shape)
    return graph.map(lambda value, bias: value + bias, scaled, shift, dtype=dtype)


def _by_channel(graph: Builder, scales: Node, sums: Node, axis: int) -> Node:
    """Those of a filter's rows, so that they broadcast to the sums."""
    if axis == sums.rank - 1:
        return graph.reshape(scales, (*scales.shape[:-2], 1, scales.shape[-2]))
    return graph.reshape(scales, (scales.size, *[1] * (sums.rank - axis - 1)))


def _filter(graph: Builder, w: Factor, layout: Layout) -> Node:
    return graph.const(w.node.constant, layout) if w.node.constant else w.node
