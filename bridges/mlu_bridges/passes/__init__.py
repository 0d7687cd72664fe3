"""Rewrites of the MLU graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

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
from mlu_sim.chip import DEFAULT_CHIP, Chip, load_chip
from mlu_sim.errors import Error

Rewrite: TypeAlias = Callable[[Graph], Graph]


@dataclass(frozen=True)
class Pass:
    name: str
    apply: Rewrite
    follows: str | None = None  # of a user's: the built-in pass before it


# Over all that the chip takes of a model, since they change what crosses to the host.
BEFORE_PARTITION = (
    Pass("propagate-scales", propagate_scales),
    Pass("fold-affine", fold_affine),
)


_users: dict[str, Pass] = {}  # the same name again is a notebook's cell that has been run again


def graph_pass(after: str = "merge-repeats") -> Callable[[Rewrite], Rewrite]:
    """Register a rewrite of the MLU graph. It runs after the built-in pass with that name."""
    names = [own.name for own in _built_in(load_chip(DEFAULT_CHIP))]
    if after not in names:
        raise Error(f"There is no pass {after!r}. They are {', '.join(names)}.")

    def register(apply: Rewrite) -> Rewrite:
        name = f"{apply.__module__}.{apply.__qualname__}"
        _users[name] = Pass(name, apply, follows=after)
        return apply

    return register


def users_passes() -> list[Pass]:
    return list(_users.values())


def pipeline_for(chip: Chip, techniques: Techniques) -> list[Pass]:
    """For one subgraph."""
    pipeline = []
    for own in _built_in(chip):
        if techniques.attention or own.name != "fuse-attention":
            pipeline.append(own)
        pipeline += [other for other in users_passes() if other.follows == own.name]
    return pipeline


def _built_in(chip: Chip) -> list[Pass]:
    return [
        Pass("merge-repeats", merge_repeats),
        Pass("narrow-early", narrow_early),
        Pass("fold-pads", fold_pads),
        Pass("fuse", fuse),
        Pass("fuse-attention", partial(fuse_attention, chip=chip)),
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
        if step.follows:
            _check_a_users(graph, before, step.name)
        elif (graph.operators, graph.nodes) != (before.operators, before.nodes):
            _check(graph, f"The pass {step.name}")
    return graph


def _check(graph: Graph, maker: str) -> None:
    if fault := fault_in(graph):
        raise AssertionError(f"{maker} made an illegal graph: {fault}")


def _check_a_users(graph: Graph, before: Graph, name: str) -> None:
    def ports(own: Graph) -> list[object]:
        nodes = (
            (label, own.nodes.get(n)) for label, n in (*own.inputs.items(), *own.outputs.items())
        )
        return [node and (label, node.dtype, node.shape) for label, node in nodes]

    if not isinstance(graph, Graph):
        raise Error(f"The pass {name} has to return a graph.")
    if fault := fault_in(graph):
        raise Error(f"The pass {name} made an illegal graph: {fault}")
    if ports(graph) != ports(before):
        raise Error(f"The pass {name} changed the inputs or the outputs of the graph.")
