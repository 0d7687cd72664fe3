"""`lite_mlu.explain`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lite_mlu.language.generation.estimate import planned_step
from lite_mlu.model import Model
from lite_mlu.planning.build import Build
from lite_mlu.reports.layers import Layer
from lite_mlu.reports.report import REPORT_VERSION, Report
from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.passes.apart import why_apart
from mlu_bridges.tiling.candidates import CUT_ROLES
from mlu_bridges.tiling.search import Tiler, scheduled
from mlu_sim.errors import Error, suggestion
from mlu_sim.isa.notation import Name

_RUNNERS_UP = 5


@dataclass(frozen=True)
class Candidate:
    tiles: dict[str, int]  # by role, as `tilings` takes them
    cores: str  # how they share the tiles
    estimated_cycles: int
    timed_cycles: int | None  # alone on an idle chip; None if it is too long to be timed
    is_chosen: bool


@dataclass(frozen=True)
class KernelAccount:
    stages: list[str]
    sizes: dict[str, int]  # by role
    runs: int
    candidates: list[Candidate]  # the fastest first


@dataclass(frozen=True)
class Explanation:
    layer: Layer
    array_fill: float | None  # its MACs as a share of those that the array could do while busy
    fusion: str
    grouping: str
    kernels: list[KernelAccount]

    def to_dict(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **asdict(self)}


def explain(
    model: Model,
    layer: str,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    context: int | None = None,
    new_tokens: int = 1,
    batch: int = 1,
) -> Explanation:
    """How a layer was compiled: for some shapes, or with a `context` for a decoder's step."""
    if context is None:
        plan, complete = model.plan(shapes), model.shapes(shapes)
    else:
        plan, complete = planned_step(model, context, new_tokens, batch)
    report = model.report_of([plan], complete)
    row = _row(report, layer)
    build, launches = next(
        (build, found)
        for build in plan.builds
        if (found := [own for own in build.untiled if layer in own.layers])
    )
    tiler = build.compiler.tiler_for(build.source)
    at_peak = row.cycles_at_peak(report.chip)
    busy = row.matrix_cycles * row.cores / report.chip.cores
    return Explanation(
        row,
        array_fill=at_peak / busy if busy else None,
        fusion=_fusion(build, launches[0], layer),
        grouping=_grouping(row, launches, report),
        kernels=[_account(own, tiler) for own in launches if not own.kernel.exchanges],
    )


def _row(report: Report, name: str) -> Layer:
    rows = {layer.name: layer for layer in report.layers}
    for op in (op for op in report.host_ops if op.name == name and name not in rows):
        raise Error(f"{name!r} runs on the host. {op.reason}")
    if name not in rows:
        raise Error(
            f"The report has no layer {name!r}. An operator that is fused or folded has no row "
            f"of its own. {suggestion(name, rows)}"
        )
    return rows[name]


def _fusion(build: Build, launch: Launch, layer: str) -> str:
    # A block's body has the names of its first turn.
    graph, turn = build.graph, launch.layers.index(layer)
    names = {name: own[turn] for name, own in graph.layers_by_turn.items() if turn < len(own)}
    for both in (own for own in build.untiled if own.merged):
        if launch.layer in (members := (both.layer, *both.merged)):
            others = ", ".join(names.get(name, name) for name in members if name != launch.layer)
            return f"It shares a kernel with {others}, since the tensors between them are large."
    operators = [op for op in graph.operators if op.layer == launch.layer]
    if not operators:
        return "It only copies."
    last = ([op for op in operators if not isinstance(op, ops.Alias)] or operators)[-1]
    return why_apart(last, graph, names)


def _grouping(row: Layer, launches: Sequence[Launch], report: Report) -> str:
    if not row.group:
        reasons = dict.fromkeys(own.why_alone.value for own in launches if own.why_alone)
        return " ".join(reasons)
    others = [own.name for own in report.layers if own.group == row.group and own.name != row.name]
    return f"It runs in chunks with {', '.join(others) or 'a copy of its rows into SRAM'}."


def _account(launch: Launch, tiler: Tiler) -> KernelAccount:
    kernel = launch.kernel
    rivals = tiler.rivals(kernel, _RUNNERS_UP)
    chosen = tiler.best_choice(kernel)
    candidates = [
        Candidate(
            _by_role(kernel, choice.tiling.tile),
            _sharing(scheduled(kernel, choice.tiling)),
            round(choice.cycles),
            timed,
            choice == chosen,
        )
        for choice, timed in rivals
    ]
    return KernelAccount(
        stages=[type(stage).__name__.lower() for stage in kernel.stages],
        sizes=_by_role(kernel, {axis.name: axis.size for axis in kernel.axes}),
        runs=math.prod(turns.times for turns in launch.repeats),
        candidates=sorted(candidates, key=lambda own: own.timed_cycles or own.estimated_cycles),
    )


def _by_role(kernel: ir.Kernel, extents: Mapping[Name, int]) -> dict[str, int]:
    by_role = ((role, kernel.axes_with(role)) for role in CUT_ROLES)
    return {role: math.prod(extents[axis.name] for axis in axes) for role, axes in by_role if axes}


def _sharing(tiled: ir.Kernel) -> str:
    loops = (own for own in ir.walk(tiled.body) if isinstance(own, ir.Loop) and own.cores > 1)
    ways = [f"{loop.cores} on {loop.name}{', through SRAM' * loop.shared}" for loop in loops]
    return "; ".join(ways) or "1"
