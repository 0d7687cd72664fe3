"""Rewrites of the MLU graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlu_bridges.graph import Graph
from mlu_bridges.graph.hoisting import hoist_invariants
from mlu_bridges.graph.spec import fault_in
from mlu_bridges.passes.affine import fold_affine
from mlu_bridges.passes.attention import fuse_attention
from mlu_bridges.passes.attention.caches import read_narrow_caches
from mlu_bridges.passes.axpy import find_axpy
from mlu_bridges.passes.depthwise import shift_depthwise
from mlu_bridges.passes.epilogues import fuse_across_moves
from mlu_bridges.passes.fusion import fuse
from mlu_bridges.passes.layouts import assign_layouts
from mlu_bridges.passes.narrowing import narrow_early
from mlu_bridges.passes.overlap import overlap_exchanges
from mlu_bridges.passes.padding import fold_pads
from mlu_bridges.passes.panels import lay_in_panels
from mlu_bridges.passes.repeats import merge_repeats
from mlu_bridges.passes.scales import propagate_scales
from mlu_bridges.techniques import Techniques
from mlu_sim.chip import Chip


@dataclass(frozen=True)
class Pass:
    name: str
    apply: Callable[[Graph], Graph]


# Over all that the chip takes of a model, since they change what crosses to the host.
BEFORE_PARTITION = (
    Pass("propagate-scales", propagate_scales),
    Pass("fold-affine", fold_affine),
)


def pipeline_for(chip: Chip, techniques: Techniques) -> list[Pass]:
    """For one subgraph."""
    attention = Pass("fuse-attention", partial(fuse_attention, chip=chip))
    return [
        Pass("merge-repeats", merge_repeats),
        Pass("narrow-early", narrow_early),
        Pass("fold-pads", fold_pads),
        Pass("fuse", fuse),
        *([attention] if techniques.attention else []),
        Pass("read-narrow-caches", partial(read_narrow_caches, chip=chip)),
        Pass("fuse-across-moves", fuse_across_moves),
        Pass("shift-depthwise", partial(shift_depthwise, chip=chip)),
        Pass("find-axpy", find_axpy),
        Pass("overlap-exchanges", partial(overlap_exchanges, chip=chip)),
        Pass("assign-layouts", assign_layouts),
        Pass("lay-in-panels", partial(lay_in_panels, chip=chip)),
        Pass("hoist-invariants", hoist_invariants),
    ]


def simplify(graph: Graph) -> Graph:
    _check(graph, "The converters")
    return optimize(graph, BEFORE_PARTITION)


def optimize(graph: Graph, pipeline: Sequence[Pass]) -> Graph:
    """Each pass takes a legal graph and has to give one."""
    for step in pipeline:
        before, graph = graph, step.apply(graph)
        if (graph.operators, graph.nodes) != (before.operators, before.nodes):
            _check(graph, f"The pass {step.name}")
    return graph


def _check(graph: Graph, maker: str) -> None:
    if fault := fault_in(graph):
        raise AssertionError(f"{maker} made an illegal graph: {fault}")
