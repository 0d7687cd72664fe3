"""Convolutions, with any number of pixel axes."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import Factor, bind, integer_factor
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, constraint, valid
from mlu_bridges.window import Window, split_padding, steps_of
from mlu_sim import limits
from mlu_sim.dtypes import INT32, sum_type
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.operands import window_span


def _operands(op: Op) -> tuple[Node, Node]:
    x, w = op[0], op[1]
    valid(x.rank == w.rank >= 3, f"The input has {x.rank} axes and the filter {w.rank}.")
    return x, w


@bridge("Conv")
def conv(graph: Builder, op: Op) -> Node:
    x, w = _operands(op)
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
    x, w = _operands(op)
    window = Window.of(op, w.shape[2:])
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


class _Phase(NamedTuple):
    """Every stride-th output along one axis of a transposed convolution, as a plain one."""

    taps: range
    dilation: int
    before: int


def _phases(taps: int, stride: int, dilation: int, cropped: int) -> list[_Phase]:
    phases = []
    common = math.gcd(stride, dilation)
    for phase in range(stride):
        # Output o takes input i through tap t where o + cropped = i*stride + t*dilation.
        used = [t for t in range(taps) if (phase + cropped - t * dilation) % stride == 0]
        last = used[-1] if used else -1
        before = (last * dilation - phase - cropped) // stride
        phases.append(_Phase(range(last, -1, -stride // common), dilation // common, before))
    return phases


def _transposed_sums(graph: Builder, op: Op, x: Factor, w: Factor) -> Node:
    pixels = x.node.shape[2:]
    taps = w.node.shape[2:]
    rank = len(pixels)
    (strides, dilations) = steps_of(op, len(pixels))
    pads = op.get("pads") or [0] * 2 * rank
    mode = op.get("auto_pad", "NOTSET")
    axes = zip(
        pixels, taps, strides, dilations, op.get("output_padding") or [0] * rank, strict=True
    )
    whole = [window_span(*axis) + extra for *axis, extra in axes]
    cropped = [0] * rank if mode == "VALID" else pads[:rank]
    sizes = (
        whole if mode == "VALID" else [n - pads[i] - pads[rank + i] for i, n in enumerate(whole)]
    )
    if op.get("output_shape") or mode.startswith("SAME"):
        sizes = op.get("output_shape") or [n * s for n, s in zip(pixels, strides, strict=True)]
        sizes = sizes[-rank:]
        cropped = [split_padding(max(n - m, 0), mode)[0] for n, m in zip(whole, sizes, strict=True)]
    valid(min(sizes) >= 1, "The padding leaves no output.")
    limits.check_tensor(
        "The result", (x.node.shape[0], w.node.shape[0], *sizes), op[0].dtype.itemsize
    )
    outputs = tuple(map(ceil_div, sizes, strides))
    lead = (x.node.shape[0], w.node.shape[0])
    parts = []
    for phase in itertools.product(*map(_phases, taps, strides, dilations, cropped)):
        picks, steps, before = zip(*phase, strict=True)
        if all(picks):
            window = Window(tuple(map(len, picks)), (1,) * rank, steps, before, before, outputs)
            part = replace(w, node=graph.slice(w.node, dict(enumerate(picks, 2))))
            sums = products.conv(graph, x, part, window, op.get("group", 1))
        else:
            sums = graph.const(np.zeros(lead + outputs, sum_type(x.node.dtype, w.node.dtype)))
        parts.append(sums)
    widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    parts = [graph.cast(part, widest) for part in parts]
    return graph.slice(_interleave(graph, parts, strides), dict(enumerate(map(range, sizes), 2)))


def _interleave(graph: Builder, parts: list[Node], strides: tuple[int, ...]) -> Node:
    for axis, stride in reversed(list(enumerate(strides, 2))):
        shape = parts[0].shape
        apart = [graph.reshape(part, (*shape[: axis + 1], 1, *shape[axis + 1 :])) for part in parts]
        joined = [
            graph.concat(apart[i : i + stride], axis + 1) for i in range(0, len(parts), stride)
        ]
        merged = (*shape[:axis], shape[axis] * stride, *shape[axis + 1 :])
        parts = [graph.reshape(part, merged) for part in joined]
    return parts[0]


@bridge("ConvTranspose")
def conv_transpose(graph: Builder, op: Op) -> Node:
    (x, w) = _operands(op)
    groups = op.get("group", 1)
    inputs, outputs, *taps = w.shape
    valid(groups >= 1 and inputs % groups == 0, f"{inputs} channels do not form {groups} groups.")
    grouped = graph.reshape(w, (groups, inputs // groups, outputs, *taps))
    swapped = graph.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    factors = bind(graph, x, graph.reshape(swapped, (groups * outputs, inputs // groups, *taps)), 0)
    sums = _transposed_sums(graph, op, *factors)
    return products.real(graph, sums, factors, 1, op.optional(2), x.dtype)
