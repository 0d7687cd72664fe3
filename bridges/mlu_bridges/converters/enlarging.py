"""Linear resizing by a whole factor. Two neighbours give a few outputs, so none is gathered."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder, along
from mlu_bridges.factors import Factor
from mlu_bridges.graph import Conv, Node, channels_last
from mlu_sim.dtypes import FLOAT32, INT8, INT32, Array, DType
from mlu_sim.formats import FORMATS
from mlu_sim.formula import Term
from mlu_sim.timing import costs

_PASSES = 8  # of the vector unit for each output, with those that quantize it


class Period(NamedTuple):
    """Between the inputs with their edges repeated. The first outputs lie before the real ones."""

    weights: Array  # [neighbour, output between two]
    skipped: int


def period_of(indices: Array, weights: Array, length: int) -> Period | None:
    """From each output's neighbours and their weights, if they follow that form."""
    factor, rest = divmod(indices.shape[1], length)
    if len(indices) != 2 or rest or factor < 2 or length < 3:
        return None
    for skipped in range(factor + 1):
        gaps, phases = np.divmod(np.arange(indices.shape[1]) + skipped, factor)
        period = np.roll(weights[:, :factor], skipped, 1)
        neighbours = np.clip([gaps - 1, gaps], 0, length - 1)
        if (indices == neighbours).all() and np.allclose(weights, period[:, phases], 0, 1e-7):
            return Period(period, skipped)
    return None


def enlarged(graph: Builder, x: Node, periods: Mapping[int, Period]) -> Node:
    dtype, shape, coded = x.dtype, x.shape, graph.coded(x)
    scale, zero = (coded.scale, coded.zero) if coded else (1, 0)
    x = graph.codes(x, coded) if coded else x
    filters = _integer_filters(periods) if coded and _suits_the_array(graph, x, periods) else None
    for axis in periods:
        edged = np.pad(np.arange(shape[axis], dtype=INT32), 1, "edge")
        x = graph.gather(x, graph.const(edged), axis)
    if filters is not None:
        return _by_phases(
            graph, Factor(x, np.full(1, scale, FLOAT32), zero), periods, filters, dtype
        )
    for axis, period in periods.items():
        x = _between(graph, x, axis, period._replace(weights=period.weights * scale), -zero * scale)
        scale, zero = 1, 0  # the weights add up to 1, so the first step has dequantized
    return graph.cast(x, dtype)


def _between(graph: Builder, edged: Node, axis: int, period: Period, shift: float) -> Node:
    """An input's first outputs lie between it and the one before, and the rest after it."""
    before, length, after = edged.shape[:axis], edged.shape[axis] - 2, edged.shape[axis + 1 :]
    spaced = graph.reshape(edged, (*before, length + 2, 1, *after))

    def mixed(left: Term, right: Term, left_share: Term, right_share: Term) -> Term:
        value = left * left_share + right * right_share
        return value + float(shift) if shift else value

    def outputs(first: int, weights: Array) -> Node:
        neighbours = (graph.slice(spaced, {axis: range(n, n + length)}) for n in (first, first + 1))
        shares = (graph.const(along(row, axis + 1, spaced.rank)) for row in weights)
        return graph.map(mixed, *neighbours, *shares, dtype=FLOAT32)

    later, earlier = np.split(period.weights, [period.skipped], 1)
    parts = [outputs(first, own) for first, own in enumerate([earlier, later]) if own.size]
    joined = graph.concat(parts, axis + 1)
    return graph.reshape(joined, (*before, length * period.weights.shape[1], *after))


def _suits_the_array(graph: Builder, codes: Node, periods: Mapping[int, Period]) -> bool:
    """Whether a small depthwise filter for each phase beats the vector unit."""
    chip = graph.chip
    is_an_image = codes.rank == 4 and set(periods) == {2, 3}
    if not (is_an_image and codes.dtype.itemsize == 1 and chip.rate(FORMATS["int8"])):
        return False
    channels = codes.shape[1]
    gemm = costs.Gemm(codes.size // channels, 1, 4, groups=channels)
    on_the_array = costs.matrix_cycles(
        chip, FORMATS["int8"], gemm
    ) / chip.cores + costs.launch_cycles(chip)
    return bool(2 * on_the_array < costs.vector_cycles(chip, codes.size, _PASSES) / chip.cores)


def _integer_filters(periods: Mapping[int, Period]) -> Array | None:
    """[phase, phase, neighbour, neighbour], if the weights are small multiples of one number."""
    rows, columns = (periods[axis].weights for axis in (2, 3))
    weights = np.einsum("ia,jb->abij", rows, columns)
    for denominator in range(1, 256):
        filters = np.rint(weights * denominator)
        if np.allclose(filters / denominator, weights, 0, 1e-6):
            return np.asarray(filters, INT8) if filters.max() <= np.iinfo(INT8).max else None
    return None


def _by_phases(
    graph: Builder, edged: Factor, periods: Mapping[int, Period], filters: Array, dtype: DType
) -> Node:
    """The outputs of one phase lie alike between their four neighbours. The sums are exact."""
    batch, channels, height, width = (edged.node.shape - np.array([0, 0, 2, 2])).tolist()
    scale = edged.scale / filters[0, 0].sum(dtype=FLOAT32)

    def phase(row: int, column: int) -> Node:
        top, down = divmod(row + periods[2].skipped, filters.shape[0])
        left, across = divmod(column + periods[3].skipped, filters.shape[1])
        near = {2: range(top, top + height + 1), 3: range(left, left + width + 1)}
        taps = graph.const(np.tile(filters[down, across], (channels, 1, 1, 1)), channels_last(4))
        sums = graph.add(
            Conv,
            INT32,
            (batch, channels, height, width),
            graph.slice(edged.node, near),
            taps,
            strides=(1, 1),
            dilations=(1, 1),
            pads=(0, 0),
            x_zero=edged.zero,
            useful_terms=0,
        )
        values = graph.affine(sums, scale, np.zeros(1, FLOAT32), dtype)
        return graph.reshape(values, (batch, channels, height, 1, width, 1))

    rows, columns = filters.shape[:2]
    lines = [graph.concat([phase(i, j) for j in range(columns)], 5) for i in range(rows)]
    return graph.reshape(graph.concat(lines, 3), (batch, channels, height * rows, width * columns))
