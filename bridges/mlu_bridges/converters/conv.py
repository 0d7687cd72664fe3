"""Convolutions, with any number of pixel axes."""

from dataclasses import replace

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import bind
from mlu_bridges.builder import Builder
from mlu_bridges.factors import check_zero_point, integer_factor
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, constraint, valid
from mlu_bridges.window import Window
from mlu_sim.dtypes import INT32


def operands_of(op: Op) -> tuple[Node, Node]:
    x, w = op[0], op[1]
    valid(x.rank == w.rank >= 3, f"The input has {x.rank} axes and the filter {w.rank}.")
    taps = op.get("kernel_shape") or w.shape[2:]
    valid(tuple(taps) == w.shape[2:], f"Its kernel_shape is {taps}, but the filter has other taps.")
    return x, w


@bridge("Conv")
def conv(graph: Builder, op: Op) -> Node:
    x, w = operands_of(op)
    factors = bind(graph, x, w, channel_axis=0)
    window = Window.of(op, w.shape[2:])
    sums = products.conv(graph, *factors, window, op.get("group", 1))
    return products.real(graph, sums, factors, 1, op.optional(2), x.dtype)


@constraint("The input must have one zero point.")
def _one_zero_point(op: Op) -> str | None:
    zero = op.optional(2)
    return f"it has {zero.size}" if zero and zero.size > 1 else None


@bridge("ConvInteger", needs=[_one_zero_point])
def conv_integer(graph: Builder, op: Op) -> Node:
    x, w = operands_of(op)
    window = Window.of(op, w.shape[2:])
    check_zero_point(op.optional(3), w.shape[0])
    left, right = integer_factor(x, op.optional(2)), integer_factor(w, op.optional(3))
    if isinstance(right.zero, Node):
        right = replace(
            right, zero=graph.reshape(right.zero, (right.zero.size,) + (1,) * (w.rank - 1))
        )
    if isinstance(left.zero, Node):
        # A load pads with a number that stands in the program, and this one is not known yet.
        pads = (0, 0, *window.before), (0, 0, *window.after)
        inside = np.pad(np.ones(x.shape[2:], bool), np.transpose(pads)[2:])
        if not inside.all():
            left = replace(
                left, node=graph.where(graph.const(inside), graph.pad(x, *pads), left.zero)
            )
            window = replace(window, before=(0,) * inside.ndim)
    return graph.cast(products.conv(graph, left, right, window, op.get("group", 1)), INT32)
