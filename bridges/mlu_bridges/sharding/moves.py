"""Brings a tensor from one split into another."""

import math

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.graph.varying import Dealt
from mlu_bridges.sharding.split import Split
from mlu_sim.dtypes import INT32, Array
from mlu_sim.formula import apply


def picked(graph: Builder, part: Node, held: Split, wanted: Split) -> Node:
    """Each card holds all that it wants."""
    for axis, places in wanted.picks.items():
        if axis in held.picks:
            places = np.stack(list(map(np.searchsorted, held.picks[axis], places)))
        part = _taken(graph, part, places, axis)
    return part


def _taken(graph: Builder, x: Node, places: Array, axis: int) -> Node:
    stretch = range(int(places[0, 0]), int(places[0, 0]) + places.shape[1])
    if (places == stretch).all():
        return graph.slice(x, {axis: stretch})
    if (places == places[0]).all():
        return graph.gather(x, graph.const(places[0].astype(INT32)), axis)
    return graph.gather(x, graph.const(Dealt.along_first_axis(places.astype(INT32))), axis)


def gathered(graph: Builder, part: Node, split: Split) -> Node:
    """The whole tensor, on every card."""
    axes = list(split.picks)
    before = range(axes[0])
    after = [axis for axis in range(axes[0], part.rank) if axis not in axes]
    order = [*before, *axes, *after]
    parts = graph.add(ops.AllGather, part.dtype, (split.cards, *part.shape), part)
    moved = [axis + 1 for axis in order]
    parts = graph.transpose(parts, [*moved[: len(before)], 0, *moved[len(before) :]])
    flat = split.flat(axes)
    outer, inner = ([split.shape[axis] for axis in side] for side in (before, after))
    in_a_row = graph.reshape(parts, (*outer, flat.size, *inner))
    _, firsts = np.unique(flat, return_index=True)
    assert len(firsts) == math.prod(split.shape[axis] for axis in axes)
    whole = _taken(graph, in_a_row, firsts[None], len(before))
    whole = graph.reshape(whole, [split.shape[axis] for axis in order])
    return graph.transpose(whole, np.argsort(order).tolist())


def once(graph: Builder, part: Node, split: Split, zero: Node | int = 0) -> Node:
    """With `zero` in the place of what an earlier card holds too, so that a sum counts it once."""
    firsts = split.firsts
    if firsts.all():
        return part
    return only_where(graph, graph.const(Dealt.along_first_axis(firsts)), part, zero)


def only_where(graph: Builder, mask: Node, x: Node, zero: Node | int = 0) -> Node:
    if isinstance(zero, Node):
        return graph.where(mask, x, zero)
    return graph.map(lambda x, mask: apply("select", mask, x, zero), x, mask)
