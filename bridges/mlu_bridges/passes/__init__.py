"""Rewrites of the MLU graph. Each takes a graph and returns one."""

from collections.abc import Callable

from mlu_bridges.graph import Graph
from mlu_bridges.passes.axpy import find_axpy
from mlu_bridges.passes.fusion import fuse
from mlu_bridges.passes.layouts import assign_layouts
from mlu_bridges.passes.repeats import merge_repeats

PIPELINE: tuple[Callable[[Graph], Graph], ...] = (merge_repeats, fuse, find_axpy, assign_layouts)


def optimize(graph: Graph) -> Graph:
    for rewrite in PIPELINE:
        graph = rewrite(graph)
    return graph
