"""Kernels for the vector unit and for plain copies."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.schedule.axes import arranged, memory_order, merged, ranked
from mlu_bridges.schedule.placement import Placement
from mlu_bridges.schedule.workload import (
    Axis,
    Dim,
    Job,
    Role,
    Stream,
    Tiles,
    VectorCost,
    Workload,
    stream,
    temporary,
    window_dims,
)
from mlu_sim import isa
from mlu_sim.conversion import as_formula
from mlu_sim.dtypes import Shape, value_range
from mlu_sim.formula import IDENTITY, register_of
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import Tile, View, dense_strides

_GRANULE = 16


def domain_of(op: ops.Map | ops.Reduce, placement: Placement) -> Shape:
    """The positions that an operator visits."""
    names = [op.out, *op.inputs]
    return np.broadcast_shapes(*(placement.views[name].shape for name in names))


def _axes(sizes: Sequence[int], roles: Sequence[Role]) -> tuple[Axis, ...]:
    last = len(sizes) - 1
    return tuple(
        Axis(size, role, _GRANULE if i == last else 1)
        for i, (size, role) in enumerate(zip(sizes, roles, strict=True))
    )


def vector_job(
    group: Sequence[ops.Map | ops.Reduce], placement: Placement, stored: Collection[Name]
) -> Job:
    """Maps and reductions over one domain. Results that are not `stored` stay in NRAM."""
    domain = np.broadcast_shapes(*(domain_of(op, placement) for op in group))
    results = [op.out for op in group]
    loaded = list(dict.fromkeys(name for op in group for name in op.reads if name not in results))
    outputs, kept = ([name for name in results if (name in stored) == b] for b in (True, False))
    views = {name: ranked(placement.views[name], len(domain)) for name in loaded + results}
    order = memory_order(
        max((views[name] for name in outputs + loaded), key=lambda v: math.prod(v.shape))
    )
    views = {name: arranged(view, order) for name, view in views.items()}
    views |= {name: replace(views[name], strides=dense_strides(views[name].shape)) for name in kept}
    reduced = {axis for op in group if isinstance(op, ops.Reduce) for axis in op.axes}
    summed: Role = "k" if len(group) == 1 else "whole"
    roles: list[Role] = [summed if axis in reduced else "m" for axis in order]
    sizes, lasts, lined = merged(tuple(domain[axis] for axis in order), roles, list(views.values()))
    streams = {
        name: stream(view, range(len(sizes))) for name, view in zip(views, lined, strict=True)
    }

    def compute(tiles: Tiles) -> list[isa.Work]:
        everything = [*tiles.inputs, *tiles.outputs, *tiles.temporaries]
        tile = dict(zip(loaded + outputs + kept, everything, strict=True))
        return [_instruction(op, tile) for op in group]

    def sweep(op: ops.Map | ops.Reduce) -> tuple[Shape, int]:
        axes = tuple(sorted(set().union(*(streams[name].axes for name in (op.out, *op.inputs)))))
        if isinstance(op, ops.Reduce):
            return axes, op.formula.passes + 1
        return axes, max(
            as_formula(op.function, views[op.inputs[0]].dtype, views[op.out].dtype).passes, 1
        )

    main, sums = next((op for op in group if isinstance(op, ops.Reduce)), group[0]), None
    if isinstance(main, ops.Reduce) and len(group) == 1:
        dtype = main.formula.result_register([views[name].dtype for name in main.inputs])
        sums = temporary(dtype, streams[main.out])
    workload = Workload(
        _axes(sizes, [roles[axis] for axis in lasts]),
        tuple(streams[name] for name in loaded),
        tuple(streams[name] for name in outputs),
        VectorCost(tuple(map(sweep, group))),
        tuple(streams[name] for name in kept),
        sums,
    )
    return Job(
        workload, compute, main.layer, tuple(dict.fromkeys(t for op in group for t in op.ops))
    )


def _instruction(op: ops.Map | ops.Reduce, tile: dict[Name, Tile]) -> isa.Work:
    inputs = tuple(tile[name] for name in op.inputs)
    if isinstance(op, ops.Map):
        return isa.Map(tile[op.out], inputs, op.function)
    extras = tuple(tile[name] for name in op.extras)
    return isa.Reduce(
        tile[op.out], inputs, op.kind, op.formula, epilogue=op.epilogue, extras=extras
    )


def pool_job(op: ops.Pool, placement: Placement) -> Job:
    """The kernel's axes are the batch, the pixels, the channels and the taps."""
    rank, pixel_axes = len(placement.views[op.out].shape), len(op.taps)
    last = ops.channels_last(rank)
    x = arranged(placement.views[op.x], last)
    results = [ranked(placement.views[name], rank) for name in (op.out, *op.extras)]
    every = range(rank + pixel_axes)
    out, *extras = (stream(arranged(v, [*last, *[None] * pixel_axes]), every) for v in results)
    dims = (Dim(0), *window_dims(op, every[rank:]), Dim(rank - 1))

    def compute(tiles: Tiles) -> list[isa.Work]:
        source, *others = tiles.inputs
        first, *pixels, channel = source.strides
        slides, taps = (
            [a * b for a, b in zip(pixels, by, strict=True)] for by in (op.strides, op.dilations)
        )
        overlapping = replace(
            source, shape=tuple(tiles.extents), strides=(first, *slides, channel, *taps)
        )
        return [
            isa.Reduce(
                tiles.outputs[0],
                (overlapping,),
                op.kind,
                epilogue=op.epilogue,
                extras=tuple(others),
            )
        ]

    axes = _axes(out.view.shape[:rank], ["m"] * rank) + tuple(Axis(size, "k") for size in op.taps)
    fill = value_range(x.dtype)[0] if op.kind == "max" else 0
    inputs, cost = (Stream(x, dims, fill=fill), *extras), VectorCost(((tuple(every), 1),))
    workload = Workload(axes, inputs, (out,), cost, partial=temporary(register_of(x.dtype), out))
    return Job(workload, compute, op.layer, op.ops)


def pad_job(op: ops.Pad, placement: Placement) -> Job:
    order = memory_order(placement.views[op.out])
    x, out = (arranged(placement.views[name], order) for name in (op.x, op.out))
    dims = tuple(Dim(i, start=-op.before[axis]) for i, axis in enumerate(order))
    every = range(len(order))
    workload = Workload(
        _axes(out.shape, ["m"] * len(order)),
        (Stream(x, dims, fill=op.value),),
        (stream(out, every),),
        VectorCost(((tuple(every), 1),)),
    )

    def compute(tiles: Tiles) -> list[isa.Work]:
        return [isa.Map(tiles.outputs[0], (tiles.inputs[0],), IDENTITY)]

    return Job(workload, compute, op.layer, op.ops)


def gather_job(op: ops.Gather, placement: Placement) -> Job:
    x, indices, out = (placement.views[name] for name in (op.x, op.indices, op.out))
    count, stride, rank = x.shape[op.axis], x.strides[op.axis], len(x.shape)
    spread = 1 if op.along else len(indices.shape)
    source = arranged(x, [*range(op.axis), *[None] * spread, *range(op.axis + 1, rank)])
    if not op.along:
        indices = arranged(
            indices, [*[None] * op.axis, *range(spread), *[None] * (rank - op.axis - 1)]
        )
    order = memory_order(out)
    views: list[View] = [
        arranged(v, order) for v in (out, replace(source, shape=out.shape), indices)
    ]
    sizes, _, views = merged(views[0].shape, [None] * len(order), views)
    result, gathered, picks = (stream(view, range(len(sizes))) for view in views)

    def compute(tiles: Tiles) -> list[isa.Work]:
        assert tiles.gathered
        return [isa.Gather(tiles.outputs[0], tiles.gathered, tiles.inputs[0], count, stride)]

    axes, cost = _axes(sizes, ["m"] * len(sizes)), VectorCost(())
    return Job(
        Workload(axes, (picks,), (result,), cost, gathered=gathered), compute, op.layer, op.ops
    )
