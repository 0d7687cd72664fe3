"""A transposed convolution as plain ones, each for the outputs in some phases of its stride."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import bind
from mlu_bridges.builder import Builder
from mlu_bridges.converters.conv import operands_of
from mlu_bridges.factors import Factor
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, valid
from mlu_bridges.window import Window, split_padding, steps_of
from mlu_sim import limits
from mlu_sim.dtypes import INT32, Shape, sum_type
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.operands import window_span

# With more phases than this, their kernels take longer than to rearrange the results of one.
_MOST_KERNELS = 9


class _Phases(NamedTuple):
    """Neighbouring phases along one axis that have the same window."""

    taps: list[range]  # of the filter, for each
    dilation: int
    before: int


def _phases(taps: int, stride: int, dilation: int, cropped: int, joined: bool) -> list[_Phases]:
    runs: list[_Phases] = []
    common = math.gcd(stride, dilation)
    for phase in range(stride):
        # Output o takes input i through tap t where o + cropped = i*stride + t*dilation.
        used = [t for t in range(taps) if (phase + cropped - t * dilation) % stride == 0]
        last = used[-1] if used else -1
        before = (last * dilation - phase - cropped) // stride
        picks = range(last, -1, -stride // common)
        if joined and runs and (len(runs[-1].taps[0]), runs[-1].before) == (len(picks), before):
            runs[-1].taps.append(picks)
        else:
            runs.append(_Phases([picks], dilation // common, before))
    return runs


def _geometry(op: Op, pixels: Shape, taps: Shape) -> tuple[Sequence[int], Sequence[int]]:
    """The size of the result along each axis, and how much is cropped before it."""
    rank = len(pixels)
    strides, dilations = steps_of(op, rank)
    pads = op.get("pads") or [0] * 2 * rank
    mode = op.get("auto_pad", "NOTSET")
    extras = op.get("output_padding") or [0] * rank
    axes = zip(pixels, taps, strides, dilations, extras, strict=True)
    whole = [window_span(*axis) + extra for *axis, extra in axes]
    if op.get("output_shape") or mode.startswith("SAME"):
        sizes = op.get("output_shape") or [n * s for n, s in zip(pixels, strides, strict=True)]
        surplus = (max(n - size, 0) for n, size in zip(whole, sizes[-rank:], strict=True))
        return sizes[-rank:], [split_padding(total, mode)[0] for total in surplus]
    if mode == "VALID":
        return whole, [0] * rank
    return [n - pads[i] - pads[rank + i] for i, n in enumerate(whole)], pads[:rank]


def _filters_for(graph: Builder, w: Factor, phases: Sequence[_Phases], groups: int) -> Factor:
    """Each group has all its filters once for each combination of the phases."""
    filters, channels, *_ = w.node.shape
    node = graph.reshape(w.node, (groups, filters // groups, *w.node.shape[1:]))
    for axis, own in reversed(list(enumerate(phases, 3))):
        node = graph.take(node, np.array(own.taps, INT32), axis)
    by_phase, by_tap = range(3, node.rank, 2), range(4, node.rank, 2)
    node = graph.transpose(node, (0, *by_phase, 1, 2, *by_tap))
    count = math.prod(len(own.taps) for own in phases)
    node = graph.reshape(node, (filters * count, channels, *node.shape[-len(phases) :]))
    if not isinstance(w.zero, Node):
        return replace(w, node=node)
    numbers = np.arange(filters, dtype=INT32).reshape(groups, 1, -1).repeat(count, 1)
    return replace(w, node=node, zero=graph.take(w.zero, numbers.ravel(), 0))


def _part(
    graph: Builder, x: Factor, w: Factor, phases: Sequence[_Phases], outputs: Shape, groups: int
) -> Node:
    """[batch, filter, and for each axis the output and its phase]."""
    batch, filters, rank = x.node.shape[0], w.node.shape[0], len(phases)
    counts = [len(own.taps) for own in phases]
    shape = (batch, filters, *itertools.chain(*zip(outputs, counts, strict=True)))
    taps = tuple(len(own.taps[0]) for own in phases)
    if not all(taps):
        return graph.const(np.zeros(shape, sum_type(x.node.dtype, w.node.dtype)))
    _, dilations, before = zip(*phases, strict=True)
    window = Window(taps, (1,) * rank, dilations, before, before, outputs)
    sums = products.conv(graph, x, _filters_for(graph, w, phases, groups), window, groups)
    if max(counts) > 1:
        sums = graph.reshape(sums, (batch, groups, *counts, filters // groups, *outputs))
        pairs = ((rank + 3 + axis, 2 + axis) for axis in range(rank))
        sums = graph.transpose(sums, (0, 1, rank + 2, *itertools.chain(*pairs)))
    return graph.reshape(sums, shape)


def _transposed_sums(graph: Builder, op: Op, x: Factor, w: Factor) -> Node:
    batch, _, *pixels = x.node.shape
    filters, _, *taps = w.node.shape
    strides, dilations = steps_of(op, len(pixels))
    sizes, cropped = _geometry(op, tuple(pixels), tuple(taps))
    valid(min(sizes) >= 1, "The padding leaves no output.")
    limits.check_tensor("The result", (batch, filters, *sizes), op[0].dtype.itemsize)
    outputs = tuple(map(ceil_div, sizes, strides))
    joined = math.prod(strides) > _MOST_KERNELS
    runs = [_phases(*axis, joined) for axis in zip(taps, strides, dilations, cropped, strict=True)]
    groups = op.get("group", 1)
    parts = [_part(graph, x, w, phases, outputs, groups) for phases in itertools.product(*runs)]
    widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    parts = [graph.cast(part, widest) for part in parts]
    for axis, own in reversed(list(enumerate(runs))):
        starts = range(0, len(parts), len(own))
        parts = [graph.concat(parts[i : i + len(own)], 2 * axis + 3) for i in starts]
    whole = (count * stride for count, stride in zip(outputs, strides, strict=True))
    interleaved = graph.reshape(parts[0], (batch, filters, *whole))
    return graph.slice(interleaved, dict(enumerate(map(range, sizes), 2)))


@bridge("ConvTranspose")
def conv_transpose(graph: Builder, op: Op) -> Node:
    x, w = operands_of(op)
    groups = op.get("group", 1)
    inputs, outputs, *taps = w.shape
    valid(groups >= 1 and inputs % groups == 0, f"{inputs} channels do not form {groups} groups.")
    grouped = graph.reshape(w, (groups, inputs // groups, outputs, *taps))
    swapped = graph.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    factors = bind(graph, x, graph.reshape(swapped, (groups * outputs, inputs // groups, *taps)), 0)
    sums = _transposed_sums(graph, op, *factors)
    return products.real(graph, sums, factors, 1, op.optional(2), x.dtype)
