"""Normalizations and softmax. Statistics are kept in float32."""

import math
from collections.abc import Sequence

import numpy as np

from mlu_bridges.builder import Builder, along
from mlu_bridges.graph import Node
from mlu_bridges.magnitudes import scaled_norm
from mlu_bridges.registry import (
    Op,
    attribute,
    axis_of,
    bridge,
    constant,
    only_first_output,
    require,
    valid,
)
from mlu_bridges.window import Window
from mlu_sim.dtypes import FLOAT32, FLOAT64, DType
from mlu_sim.formula import Term, apply

_ONNX_FLOAT32 = 1


def _inverse_rms(graph: Builder, x: Node, axes: Sequence[int], op: Op) -> Node:
    if op.outputs > 1:
        stash_type = op.get("stash_type", _ONNX_FLOAT32)
        require(stash_type == _ONNX_FLOAT32, "Statistics that are read must be in float32.")
    op.ignore("stash_type")
    power = graph.mean(graph.map(lambda x: x * x, x, dtype=FLOAT32), axes)
    return graph.map(lambda power: 1.0 / apply("sqrt", power + op.get("epsilon", 1e-5)), power)


def _standardized(graph: Builder, x: Node, axes: Sequence[int], op: Op) -> tuple[Node, Node, Node]:
    """With mean 0 and variance 1, then the mean and the inverse of the standard deviation."""
    mean = graph.mean(x, axes)
    centred = graph.map(Term.__sub__, x, mean, dtype=FLOAT32)
    inverse = _inverse_rms(graph, centred, axes, op)
    return graph.map(Term.__mul__, centred, inverse), mean, inverse


def _scaled(graph: Builder, x: Node, scale: Node, bias: Node | None, like: Node) -> Node:
    if bias is None:
        return graph.map(Term.__mul__, x, scale, dtype=like.dtype)
    return graph.map(lambda x, scale, bias: x * scale + bias, x, scale, bias, dtype=like.dtype)


def _by_channel(graph: Builder, vector: Node, rank: int) -> Node:
    return graph.reshape(vector, (vector.size,) + (1,) * (rank - 2))


@bridge(
    "BatchNormalization",
    needs=[
        attribute("training_mode", "Training mode must be off.", lambda on: not on),
        only_first_output("the running statistics"),
        attribute("spatial", "The statistics must be by channel.", bool),
        constant("The scale, the bias and the statistics", 1, 2, 3, 4),
    ],
)
def batch_norm(graph: Builder, op: Op) -> Node:
    op.ignore("momentum")  # it is for training
    x = op[0]
    scale, bias, mean, variance = (op.constant(i).astype(FLOAT64) for i in range(1, 5))
    scale = scale / np.sqrt(variance + op.get("epsilon", 1e-5))
    factors = (along(vector, 1, x.rank) for vector in (scale, bias - mean * scale))
    return graph.affine(x, next(factors), next(factors), x.dtype)


@bridge("LayerNormalization")
def layer_norm(graph: Builder, op: Op) -> list[Node]:
    x = op[0]
    y, *statistics = _standardized(graph, x, range(axis_of(op.get("axis", -1), x.rank), x.rank), op)
    return [_scaled(graph, y, op[1], op.optional(2), x), *statistics]


@bridge("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(graph: Builder, op: Op) -> list[Node]:
    x = op[0]
    inverse = _inverse_rms(graph, x, range(axis_of(op.get("axis", -1), x.rank), x.rank), op)
    return [_scaled(graph, graph.map(Term.__mul__, x, inverse), op[1], None, op[1]), inverse]


@bridge("InstanceNormalization")
def instance_norm(graph: Builder, op: Op) -> Node:
    x = op[0]
    y, _, _ = _standardized(graph, x, range(2, x.rank), op)
    return _scaled(
        graph, y, _by_channel(graph, op[1], x.rank), _by_channel(graph, op[2], x.rank), x
    )


@bridge("GroupNormalization")
def group_norm(graph: Builder, op: Op) -> Node:
    x = op[0]
    groups = op.get("num_groups", 0)
    valid(groups > 0 and x.shape[1] % groups == 0, f"The channels do not form {groups} groups.")
    grouped = graph.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y, _, _ = _standardized(graph, grouped, range(2, grouped.rank), op)
    # The scale and the bias are by group in opset 18, and by channel since.
    scale, bias = (
        graph.reshape(op[i], (groups, op[i].size // groups) + (1,) * (x.rank - 2)) for i in (1, 2)
    )
    return graph.reshape(_scaled(graph, y, scale, bias, x), x.shape)


@bridge("LpNormalization")
def lp_norm(graph: Builder, op: Op) -> Node:
    x = op[0]
    order = op.get("p", 2)
    valid(order in (1, 2), f"p is {order}, not 1 or 2.")
    norm = scaled_norm(graph, x, [axis_of(op.get("axis", -1), x.rank)], order)

    def normalized(x: Term, unit: Term, length: Term) -> Term:
        return apply("select", length.equals(0), 0.0, x / unit / length)

    return graph.map(normalized, x, norm.unit, norm.length)


@bridge("LRN")
def lrn(graph: Builder, op: Op) -> Node:
    x = op[0]
    size = op.get("size", 0)
    valid(size > 0 and x.rank >= 3, "It needs a size and an input with pixel axes.")
    squares = graph.map(lambda x: x * x, x, dtype=FLOAT32)
    # With the channels as the only pixel axis, the sum over neighbours is a pool.
    rows = graph.transpose(
        graph.reshape(squares, (*x.shape[:2], math.prod(x.shape[2:]))), (0, 2, 1)
    )
    window = Window((size,), (1,), (1,), ((size - 1) // 2,), (size // 2,), (x.shape[1],))
    sums = graph.reshape(graph.transpose(graph.pool("add", rows, window), (0, 2, 1)), x.shape)
    alpha = op.get("alpha", 1e-4) / size
    beta = op.get("beta", 0.75)
    bias = op.get("bias", 1.0)
    return graph.map(lambda x, sums: x / apply("pow", sums * alpha + bias, beta), x, sums)


def _shifted_powers(graph: Builder, x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """x less its greatest, their powers, and the sum of those."""
    shifted = graph.map(Term.__sub__, x, graph.reduce("max", x, axes), dtype=FLOAT32)
    powers = graph.map(lambda x: apply("exp", x), shifted)
    return shifted, powers, graph.reduce("add", powers, axes)


def softmax_along(graph: Builder, x: Node, axes: Sequence[int], dtype: DType) -> Node:
    _, powers, total = _shifted_powers(graph, x, axes)
    return graph.map(Term.__truediv__, powers, total, dtype=dtype)


@bridge("Softmax", "LogSoftmax")
def softmax(graph: Builder, op: Op) -> Node:
    x = op[0]
    flattens = op.version < 13
    axis = axis_of(op.get("axis", 1 if flattens else -1), x.rank)
    axes = range(axis, x.rank) if flattens else [axis]
    if op.type == "Softmax":
        return softmax_along(graph, x, axes, x.dtype)
    shifted, _, total = _shifted_powers(graph, x, axes)
    logarithm = graph.map(lambda total: apply("log", total), total)
    return graph.map(Term.__sub__, shifted, logarithm, dtype=x.dtype)
