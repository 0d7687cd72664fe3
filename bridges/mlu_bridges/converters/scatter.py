"""Operators that write elements to places that indices give."""

import math

import numpy as np

from mlu_bridges import scattering
from mlu_bridges.builder import Builder
from mlu_bridges.converters.movement import flat_indices
from mlu_bridges.graph import Broadcast, Node
from mlu_bridges.registry import Op, axis_of, bridge, constant, valid
from mlu_bridges.window import steps_of
from mlu_sim import limits
from mlu_sim.dtypes import INT32, INT64, is_float
from mlu_sim.formula import Term, apply
from mlu_sim.isa import Reduction
from mlu_sim.isa.operands import dense_strides, window_span


def _scattered(graph: Builder, op: Op, places: Node, width: int) -> Node:
    """Into rows of the data that are `width` long."""
    data = op[0]
    valid(op[2].size == places.size * width, "The updates do not fit the indices.")
    if not op[2].size:
        return data
    table = graph.reshape(data, (data.size // width, width))
    places = graph.reshape(places, (places.size,))
    updates = graph.reshape(op[2], (places.size, width))
    kind = op.get("reduction", "none")
    if kind == "none":
        return graph.reshape(scattering.replaced(graph, table, places, updates), data.shape)
    valid(kind in ("add", "mul", "min", "max", "mean"), f"There is no reduction {kind!r}.")
    step: Reduction = "add" if kind == "mean" else kind
    updates = updates if is_float(data.dtype) else graph.cast(updates, INT64)
    totals = scattering.combined(graph, step, table.shape[0], places, updates)
    result = graph.map(lambda total, old: apply(step, total, old), totals, table)
    if kind == "mean":
        ones = graph.const(np.ones((places.size, 1), INT32))
        counts = scattering.combined(graph, "add", table.shape[0], places, ones)
        result = graph.map(_mean if is_float(data.dtype) else _floored_mean, result, counts)
    return graph.reshape(graph.cast(result, data.dtype), data.shape)


def _mean(total: Term, updates: Term) -> Term:
    return total / (updates + 1)


def _floored_mean(total: Term, updates: Term) -> Term:
    return _mean(apply("select", total < 0, total - updates, total), updates)


@bridge("ScatterND")
def scatter_nd(graph: Builder, op: Op) -> Node:
    shape, depth = op[0].shape, op[1].shape[-1]
    return _scattered(
        graph, op, flat_indices(graph, op[1], shape[:depth]), math.prod(shape[depth:])
    )


@bridge("ScatterElements", "Scatter")
def scatter_elements(graph: Builder, op: Op) -> Node:
    data, indices = op[0], op[1]
    axis = axis_of(op.get("axis", 0), data.rank)
    valid(indices.rank == data.rank, "The indices and the data differ in their axes.")
    if indices.constant:
        tuples = np.indices(indices.shape)
        tuples[axis] = indices.constant.array()
        places = flat_indices(graph, graph.const(np.moveaxis(tuples, 0, -1)), data.shape)
    else:
        lead = _axes_that_vary(graph, indices, data, axis)
        if indices.size and lead < data.rank:
            first = graph.slice(indices, dict.fromkeys(range(lead, data.rank), range(1)))
            indices = graph.reshape(first, indices.shape[:lead])
        rows = data.shape[: indices.rank]
        limits.check_tensor("The table of places", rows, INT64.itemsize)
        numbers = graph.const(np.arange(math.prod(rows)).reshape(rows))
        places = graph.gather_along(numbers, indices, axis)
    return _scattered(graph, op, places, width=math.prod(data.shape[indices.rank :]))


def _axes_that_vary(graph: Builder, indices: Node, data: Node, axis: int) -> int:
    """After so many, the indices are only expanded over whole rows of the data."""
    source = graph.operators.get(indices.name)
    if not isinstance(source, Broadcast):
        return data.rank
    given = graph.nodes[source.x].shape
    given = (1,) * (data.rank - len(given)) + given
    varying = (i for i in range(data.rank) if given[i] > 1 or indices.shape[i] != data.shape[i])
    return max([axis, *varying]) + 1


@bridge("MaxUnpool", needs=[constant("The output's shape", 2)])
def max_unpool(graph: Builder, op: Op) -> Node:
    x, taps = op[0], op.get("kernel_shape")
    strides, _ = steps_of(op, len(taps))
    pads = op.get("pads") or [0] * 2 * len(taps)
    spans = map(window_span, x.shape[2:], taps, strides, [1] * len(taps))
    pixels = [span - pads[i] - pads[len(taps) + i] for i, span in enumerate(spans)]
    shape = op.ints("output_shape", 2) or [*x.shape[:2], *pixels]
    zeros = graph.broadcast(graph.const(np.zeros((), x.dtype)), (math.prod(shape), 1))
    places, values = graph.reshape(op[1], (x.size,)), graph.reshape(x, (x.size, 1))
    return graph.reshape(scattering.replaced(graph, zeros, places, values), shape)


@bridge("Col2Im", needs=[constant("The shapes", 1, 2)])
def columns_to_image(graph: Builder, op: Op) -> Node:
    x, pixels, taps = op[0], op.ints("image_shape", 1), op.ints("block_shape", 2)
    rank = len(pixels)
    strides, dilations = steps_of(op, rank)
    pads = op.get("pads") or [0] * 2 * rank
    padded = [size + pads[i] + pads[rank + i] for i, size in enumerate(pixels)]
    batch, channels = x.shape[0], x.shape[1] // math.prod(taps)
    limits.check_tensor("The result", [batch, channels, *padded], x.dtype.itemsize)
    windows = [
        (padded[i] - window_span(1, taps[i], 1, dilations[i])) // strides[i] + 1
        for i in range(rank)
    ]
    valid(math.prod(windows) == x.shape[2], f"The image has {windows} blocks.")
    steps = np.tile(dense_strides(padded), 2) * [*dilations, *strides]
    places = np.tensordot(steps, np.indices([*taps, *windows]), 1).ravel()
    updates = graph.transpose(graph.reshape(x, (batch * channels, len(places))), (1, 0))
    sums = scattering.combined(graph, "add", math.prod(padded), graph.const(places), updates)
    image = graph.reshape(
        graph.transpose(graph.cast(sums, x.dtype), (1, 0)), (batch, channels, *padded)
    )
    return graph.slice(image, {2 + i: range(pads[i], pads[i] + pixels[i]) for i in range(rank)})
