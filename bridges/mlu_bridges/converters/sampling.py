"""Operators that read an image between its pixels, at places that the data gives."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder, along
from mlu_bridges.converters.conv import operands_of
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, attribute, bridge, constant, constraint, valid
from mlu_bridges.window import Window
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, INT32, is_float
from mlu_sim.formula import Term, apply


class _Filter(NamedTuple):
    start: Literal["floor", "round"]
    offsets: Sequence[int]  # of the pixels that count, from the start
    weight: Callable[[Term], Term]  # by distance


def _cubic(d: Term) -> Term:
    near = (1.25 * d - 2.25) * d * d + 1.0
    return apply("select", d <= 1, near, (((d - 5.0) * d + 8.0) * d - 4.0) * -0.75)


_FILTERS = {
    "nearest": _Filter("round", [0], lambda d: d.literal(1.0)),
    "linear": _Filter("floor", [0, 1], lambda d: 1.0 - d),
    "cubic": _Filter("floor", [-1, 0, 1, 2], _cubic),
}
# Gives the pixel that stands for one that may be outside an axis of some size.
Edges = Callable[[Term, int], Term]


def _zeros(pixel: Term, _: int) -> Term:
    return pixel


def _border(pixel: Term, size: int) -> Term:
    return pixel.max(0.0).min(size - 1.0)


def _mirror(at_centres: bool) -> Edges:
    def reflected(pixel: Term, size: int) -> Term:
        margin = 0.0 if at_centres else 0.5
        period = max(2.0 * (size - at_centres), 1.0)
        rest = apply("rem", abs(pixel + margin), period)
        return rest.min(period - rest) - margin

    return reflected


def _sampled(
    graph: Builder, x: Node, items: Node, points: Sequence[Node], filter_: _Filter, edges: Edges
) -> Node:
    """[..., channel] from x[item, channel, *pixels]. `points` has a coordinate for each axis."""
    rank = len(points)
    limits.check_tensor("The image", x.shape, INT32.itemsize)
    rows = graph.reshape(items, (*items.shape, *[1] * rank))
    weights = graph.const(np.ones((), FLOAT32))
    for axis, (at, size) in enumerate(zip(points, x.shape[2:], strict=True)):
        at = graph.reshape(at, (*at.shape, *[1] * rank))
        offsets = graph.const(along(np.array(filter_.offsets, FLOAT32), axis, rank))
        rows, weights = _along_one_axis(graph, rows, weights, at, offsets, size, filter_, edges)
    table = graph.transpose(x, (0, *range(2, x.rank), 1))
    values = graph.gather(graph.reshape(table, (x.size // x.shape[1], x.shape[1])), rows, 0)
    weights = graph.reshape(weights, (*weights.shape, 1))
    terms = graph.map(lambda w, v: apply("select", w.equals(0), 0.0, w * v), weights, values)
    first_tap = terms.rank - rank - 1
    sums = graph.reduce("add", terms, range(first_tap, first_tap + rank))
    return graph.reshape(sums, (*terms.shape[:first_tap], x.shape[1]))


def _along_one_axis(
    graph: Builder,
    rows: Node,
    weights: Node,
    at: Node,
    offsets: Node,
    size: int,
    filter_: _Filter,
    edges: Edges,
) -> tuple[Node, Node]:
    def pixel(at: Term, offset: Term) -> Term:
        return apply(filter_.start, at) + offset

    def if_inside(own: Term, value: Term) -> Term:
        return apply("select", (own >= 0) & (own < size), value, 0.0)

    def row(at: Term, offset: Term, outer: Term) -> Term:
        own = edges(pixel(at, offset), size)
        return outer * size + if_inside(own, own).cast(INT32)

    def weight(at: Term, offset: Term, outer: Term) -> Term:
        own = pixel(at, offset)
        return if_inside(edges(own, size), outer * filter_.weight(abs(at - own)))

    return graph.map(row, at, offsets, rows, dtype=INT32), graph.map(weight, at, offsets, weights)


def _part(graph: Builder, x: Node, axis: int, position: int) -> Node:
    """Without the axis."""
    part = graph.slice(x, {axis: range(position, position + 1)})
    return graph.reshape(part, x.shape[:axis] + x.shape[axis + 1 :])


def _channels_second(graph: Builder, x: Node) -> Node:
    return graph.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


@constraint("The image must be of floats.")
def _float_image(op: Op) -> str | None:
    return None if is_float(op[0].dtype) else f"it is {op[0].dtype}"


@bridge("GridSample", needs=[_float_image])
def grid_sample(graph: Builder, op: Op) -> Node:
    x, grid = op[0], op[1]
    fits = x.rank == grid.rank == grid.shape[-1] + 2 and x.shape[0] == grid.shape[0]
    valid(fits, f"A grid of shape {list(grid.shape)} does not fit {list(x.shape)}.")
    corners = bool(op.get("align_corners"))

    def coordinates(position: int, size: int) -> Node:
        def in_pixels(share: Term) -> Term:
            return (
                (share + 1.0) / 2.0 * (size - 1) if corners else ((share + 1.0) * size - 1.0) / 2.0
            )

        return graph.map(in_pixels, _part(graph, grid, grid.rank - 1, position), dtype=FLOAT32)

    points = [coordinates(x.rank - 1 - axis, x.shape[axis]) for axis in range(2, x.rank)]
    filter_ = _FILTERS[op.get("mode", "linear").removeprefix("bi")]
    edges = {"zeros": _zeros, "border": _border, "reflection": _mirror(corners)}
    items = graph.iota(grid.shape[:-1], 0)
    values = _sampled(graph, x, items, points, filter_, edges[op.get("padding_mode", "zeros")])
    return _channels_second(graph, graph.cast(values, x.dtype))


@bridge("AffineGrid", needs=[constant("The size", 1)])
def affine_grid(graph: Builder, op: Op) -> Node:
    batch, _, *pixels = op.ints("size", 1)
    rank = len(pixels)
    limits.check_tensor("The result", [batch, *pixels, rank], FLOAT32.itemsize)
    reach = (1 if op.get("align_corners") else 1 - 1 / size for size in pixels)
    lines = [np.linspace(-end, end, size) for end, size in zip(reach, pixels, strict=True)]
    base = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(pixels)], -1)
    theta = graph.reshape(op[0], (batch, *[1] * rank, rank, rank + 1))
    terms = graph.map(operator.mul, graph.const(base[..., None, :].astype(FLOAT32)), theta)
    sums = graph.reduce("add", terms, [terms.rank - 1])
    return graph.cast(graph.reshape(sums, terms.shape[:-1]), op[0].dtype)


@constraint("The sampling ratio must be given, and not follow from each box.")
def _fixed_samples(op: Op) -> str | None:
    return None if op.get("sampling_ratio", 0) > 0 else "it is 0"


@bridge(
    "RoiAlign",
    needs=[_fixed_samples, attribute("mode", "It must average.", lambda mode: mode == "avg")],
)
def roi_align(graph: Builder, op: Op) -> Node:
    """Its points are [box, row, column, sample's row, sample's column]."""
    x, boxes = op[0], graph.cast(op[1], FLOAT32)
    samples: int = op.get("sampling_ratio")
    scale: float = op.get("spatial_scale", 1.0)
    usual = "half_pixel" if op.version >= 16 else "output_half_pixel"
    centred = op.get("coordinate_transformation_mode", usual) == "half_pixel"
    spaced = (boxes.shape[0], 1, 1, 1, 1)

    def coordinates(axis: int, bins: int) -> Node:
        def at(low: Term, high: Term, steps: Term) -> Term:
            start: Term = low * scale - 0.5 * centred
            stop: Term = high * scale - 0.5 * centred
            return start + (stop - start if centred else (stop - start).max(1.0)) / bins * steps

        corners = (graph.reshape(_part(graph, boxes, 1, 1 - axis + i), spaced) for i in (0, 2))
        steps = (
            along(np.arange(bins), axis, 4) + along(np.arange(samples) + 0.5, 2 + axis, 4) / samples
        )
        return graph.map(at, *corners, graph.const(steps.astype(FLOAT32)))

    def near_the_image(value: Term, y: Term, x_: Term) -> Term:
        inside = (y >= -1) & (y <= x.shape[2]) & (x_ >= -1) & (x_ <= x.shape[3])
        return apply("select", inside, value, 0.0)

    points = [
        coordinates(i, op.get(f"output_{side}", 1)) for i, side in enumerate(("height", "width"))
    ]
    items = graph.reshape(graph.gather(graph.iota(x.shape[:1], 0), op[2], 0), spaced)
    values = _sampled(graph, x, items, points, _FILTERS["linear"], _border)
    values = graph.map(
        near_the_image, values, *(graph.reshape(own, (*own.shape, 1)) for own in points)
    )
    means = graph.reshape(graph.mean(values, [3, 4]), (*values.shape[:3], x.shape[1]))
    return _channels_second(graph, graph.cast(means, x.dtype))


@bridge("DeformConv")
def deformable_conv(graph: Builder, op: Op) -> Node:
    """Its points are [item and group of offsets, tap, output]."""
    x, w = operands_of(op)
    window = Window.of(op, w.shape[2:])
    batch, channels, *pixels = x.shape
    groups, sets = op.get("group", 1), op.get("offset_group", 1)
    taps, outputs = math.prod(window.taps), math.prod(window.outputs)
    offsets = graph.reshape(op[2], (batch * sets, taps, len(pixels), outputs))

    images = graph.reshape(x, (batch * sets, channels // sets, *pixels))
    items = graph.iota((batch * sets, taps, outputs), 0)
    plain = (graph.const(own.astype(FLOAT32)) for own in window.pixels())
    points = [
        graph.map(operator.add, own, _part(graph, offsets, 2, i)) for i, own in enumerate(plain)
    ]
    values = _sampled(graph, images, items, points, _FILTERS["linear"], _zeros)
    if mask := op.optional(4):
        values = graph.map(operator.mul, values, graph.reshape(mask, (*values.shape[:3], 1)))
    values = graph.reshape(
        graph.cast(values, x.dtype), (batch, sets, taps, outputs, channels // sets)
    )
    by_output = graph.reshape(
        graph.transpose(values, (0, 3, 2, 1, 4)), (batch, outputs, taps, groups, w.shape[1])
    )
    depth = taps * w.shape[1]
    rows = graph.reshape(
        graph.transpose(by_output, (0, 3, 1, 2, 4)), (batch, groups, outputs, depth)
    )
    filters = graph.reshape(
        graph.transpose(w, (0, *range(2, w.rank), 1)), (groups, w.shape[0] // groups, depth)
    )
    sums = graph.transpose(products.real_matmul(graph, rows, filters), (0, 1, 3, 2))
    sums = graph.reshape(sums, (batch, w.shape[0], *window.outputs))
    if bias := op.optional(3):
        sums = graph.map(operator.add, sums, graph.reshape(bias, (bias.size, *[1] * len(pixels))))
    return graph.cast(sums, x.dtype)
