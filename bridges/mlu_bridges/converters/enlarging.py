"""Linear resizing by a whole factor. Two neighbours give a few outputs, so none is gathered."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder, along
from mlu_bridges.graph import Node
from mlu_sim.dtypes import FLOAT32, INT32, Array
from mlu_sim.formula import Term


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
    for axis in periods:
        edged = np.pad(np.arange(shape[axis], dtype=INT32), 1, "edge")
        x = graph.gather(x, graph.const(edged), axis)
    for axis, period in periods.items():
        x = _between(graph, x, axis, period.weights * np.float32(scale), -zero * scale)
        scale, zero = 1, 0  # the weights add up to 1, so the first step has dequantized
    real = {
        axis: range(period.skipped, period.skipped + shape[axis] * period.weights.shape[1])
        for axis, period in periods.items()
    }
    return graph.slice(graph.cast(x, dtype), real)


def _between(graph: Builder, x: Node, axis: int, weights: Array, shift: float) -> Node:
    before, gaps, after = x.shape[:axis], x.shape[axis] - 1, x.shape[axis + 1 :]
    spaced = graph.reshape(x, (*before, gaps + 1, 1, *after))
    neighbours = (graph.slice(spaced, {axis: range(first, first + gaps)}) for first in (0, 1))
    shares = (graph.const(along(row, axis + 1, spaced.rank)) for row in weights)

    def mixed(left: Term, right: Term, left_share: Term, right_share: Term) -> Term:
        value = left * left_share + right * right_share
        return value + float(shift) if shift else value

    outputs = graph.map(mixed, *neighbours, *shares, dtype=FLOAT32)
    return graph.reshape(outputs, (*before, gaps * weights.shape[1], *after))
