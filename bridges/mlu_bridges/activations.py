"""Rounds activations by scales that are found at run time, so they need no calibration."""

from collections.abc import Sequence
from typing import NamedTuple

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_sim.dtypes import E2M1, E8M0, FLOAT32, DType, largest_finite
from mlu_sim.formats import MX_BLOCK, MX_HEADROOM
from mlu_sim.formula import Term
from mlu_sim.isa.index import ceil_div

LEAST_STEP = 1e-30  # for a row of zeros


class Rounded(NamedTuple):
    codes: Node
    scales: Node


def _peaks(graph: Builder, x: Node, axes: Sequence[int]) -> Node:
    return graph.reduce("max", graph.map(abs, x), axes)


def by_rows(
    graph: Builder,
    x: Node,
    axes: Sequence[int],
    element: DType,
    held_in: DType,
    scale_type: DType = FLOAT32,
) -> Rounded:
    """The largest magnitude along the axes gets the largest code of the type `element`."""
    top = largest_finite(element)
    peaks = _peaks(graph, x, axes)
    scales = graph.map(lambda peak: (peak / top).max(LEAST_STEP), peaks, dtype=scale_type)
    codes = graph.map(lambda x, scale: (x / scale).saturate(element), x, scales, dtype=held_in)
    return Rounded(codes, scales)


def _in_blocks(graph: Builder, x: Node) -> tuple[Node, Node]:
    """[..., block, term] with zeros at its end, and the scale of each block by OCP's rule."""
    *outer, length = x.shape
    padded = graph.pad(x, [0] * x.rank, [*[0] * len(outer), -length % MX_BLOCK])
    blocks = graph.reshape(padded, (*outer, ceil_div(length, MX_BLOCK), MX_BLOCK))
    peaks = _peaks(graph, blocks, [x.rank])
    return blocks, graph.map(lambda peak: peak * (1 / MX_HEADROOM), peaks, dtype=E8M0)


def _code(x: Term, scale: Term) -> Term:
    return (x / scale).saturate(E2M1)


def _as_rows(graph: Builder, blocks: Node, like: Node) -> Node:
    *outer, length = like.shape
    rows = graph.reshape(blocks, (*outer, blocks.shape[-2] * MX_BLOCK))
    return graph.slice(rows, {like.rank - 1: range(length)})


def in_mxfp4(graph: Builder, x: Node) -> Rounded:
    """Along the last axis. The scales are [..., block]."""
    blocks, scales = _in_blocks(graph, x)
    codes = graph.map(_code, blocks, scales, dtype=E2M1)
    return Rounded(_as_rows(graph, codes, x), graph.reshape(scales, scales.shape[:-1]))


def mxfp4_values(graph: Builder, x: Node, dtype: DType) -> Node:
    """The same, as floats."""
    blocks, scales = _in_blocks(graph, x)
    values = graph.map(lambda x, scale: _code(x, scale) * scale, blocks, scales, dtype=dtype)
    return _as_rows(graph, values, x)
