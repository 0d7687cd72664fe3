"""Attention with a running softmax: each block of keys rescales what the earlier ones gave."""

from dataclasses import replace

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, memory_order
from mlu_bridges.select.draft import Draft
from mlu_bridges.tiling.stage_costs import macs_of
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import IDENTITY, Formula, apply
from mlu_sim.isa.index import Variable
from mlu_sim.isa.notation import Name

# Not minus infinity, which a block that is all masked would subtract from itself.
_LOWEST = Formula.of(lambda: float(np.finfo(FLOAT32).min), 0)
_ZERO = Formula.of(lambda: 0.0, 0)
_POWER = Formula.of(lambda score, peak: apply("exp", score - peak), 2)
_RESCALED = Formula.of(lambda block, earlier, shrink: block + earlier * shrink, 3)


def attention_kernel(op: ops.Attention, placement: Placement) -> Launch:
    views = placement.views
    draft = Draft(placement)
    *batch_sizes, queries, width = views[op.out].shape
    keys, depth = views[op.k].shape[-2:]
    batch = draft.numbered_axes("b", batch_sizes, "rows")
    m = draft.axis("m", queries, "rows")
    s = draft.axis("s", keys, "sum")
    d = draft.axis("d", depth, "whole")
    e = draft.axis("e", width, "whole")
    draft.axes[s] = _visited(draft.axes[s], op, Variable(m))

    def tensor(name: str, node: Name, *matrix: Name) -> Name:
        return draft.tensor(name, views[node], [*batch, *matrix])

    def filter_(name: str, node: Name, *matrix: Name) -> Name:
        order = memory_order(views[node])
        dims = [[*batch, *matrix][axis] for axis in order]
        return draft.tensor(name, arranged(views[node], order), dims)

    q = tensor("q", op.q, m, d)
    k = filter_("k", op.k, s, d)
    v = filter_("v", op.v, e, s)
    masks = tuple(tensor(f"mask{i}", node, m, s) for i, node in enumerate(op.masks))
    extras = tuple(tensor(f"e{i}", node, m, e) for i, node in enumerate(op.extras))
    y = tensor("y", op.out, m, e)

    rows = [*batch, m]
    scores = draft.buffer("scores", FLOAT32, [*rows, s])
    powers = draft.buffer("powers", views[op.v].dtype, [*rows, s])
    new_peak = draft.buffer("new_peak", FLOAT32, rows)
    shrink = draft.buffer("shrink", FLOAT32, rows)
    peak = draft.buffer("peak", FLOAT32, rows, carried=True)
    total = draft.buffer("total", FLOAT32, rows, carried=True)
    mixed = draft.buffer("mixed", FLOAT32, [*rows, e], carried=True)
    stages = [
        ir.Map(peak, (), _LOWEST),
        ir.Map(total, (), _ZERO),
        ir.Map(mixed, (), _ZERO),
        ir.MatMul(scores, q, k, columns=s, depth=d, epilogue=op.scores, extras=masks),
        ir.Reduce(new_peak, (scores,), "max", partial=peak),
        ir.Map(shrink, (peak, new_peak), _POWER),
        ir.Map(peak, (new_peak,), IDENTITY),
        ir.Map(powers, (scores, new_peak), _POWER),
        ir.Reduce(total, (powers,), "add", epilogue=_RESCALED, extras=(total, shrink)),
        ir.MatMul(mixed, powers, v, columns=e, depth=s, epilogue=_RESCALED, extras=(mixed, shrink)),
        ir.Map(y, (mixed, total, *extras), op.finish),
    ]
    launch = draft.launch(stages, op.layer, op.ops)
    shaping = tuple(own for own in placement.graph.parameters if own.name in op.parameters)
    launch = replace(launch, kernel=replace(launch.kernel, parameters=shaping))
    if op.pairs is None:
        return launch
    return replace(launch, useful_macs=op.pairs * (macs_of(launch.kernel) // (queries * keys)))


def _visited(keys: ir.Axis, op: ops.Attention, query: Variable) -> ir.Axis:
    start = None if op.lookbehind is None else query - op.lookbehind
    if op.lookahead is not None:
        return replace(keys, start=start, stop=query + op.lookahead)
    return replace(keys, start=start, stop=op.keys or (None if start is None else keys.size))
