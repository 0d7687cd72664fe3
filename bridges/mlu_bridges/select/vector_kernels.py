"""The kernels of the vector unit, and of plain copies."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.dims import Dim
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, memory_order, ranked
from mlu_bridges.select.draft import Draft, windows
from mlu_sim.dtypes import Shape, value_range
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.notation import Name


def domain_of(op: ops.Map | ops.Reduce, placement: Placement) -> Shape:
    """The positions that an operator visits."""
    return np.broadcast_shapes(*(placement.views[name].shape for name in (op.out, *op.inputs)))


def vector_kernel(
    run: Sequence[ops.Map | ops.Reduce], placement: Placement, stored: Collection[Name]
) -> Launch:
    """Maps and reductions over one domain. Results that are not `stored` stay in buffers."""
    domain = np.broadcast_shapes(*(domain_of(op, placement) for op in run))
    results = [op.out for op in run]
    loaded = list(dict.fromkeys(name for op in run for name in op.reads if name not in results))
    outputs = [name for name in results if name in stored]
    views = {name: ranked(placement.views[name], len(domain)) for name in loaded + results}
    largest = max((views[name] for name in outputs + loaded), key=lambda v: math.prod(v.shape))
    order = memory_order(largest)
    views = {name: arranged(view, order) for name, view in views.items()}

    draft = Draft(placement)
    reduced = {axis for op in run if isinstance(op, ops.Reduce) for axis in op.axes}
    along_rows: ir.Role = "sum" if len(run) == 1 else "whole"
    axes = [
        draft.axis(f"a{number}", domain[axis], along_rows if axis in reduced else "rows")
        for number, axis in enumerate(order)
    ]
    names = {name: draft.tensor(f"x{i}", views[name], axes) for i, name in enumerate(loaded)}
    names |= {name: draft.tensor(f"y{i}", views[name], axes) for i, name in enumerate(outputs)}
    for i, name in enumerate([name for name in results if name not in stored]):
        followed = [axis for axis, size in zip(axes, views[name].shape, strict=True) if size > 1]
        names[name] = draft.buffer(f"v{i}", views[name].dtype, followed)

    main = min(run, key=lambda op: (not isinstance(op, ops.Reduce), ops.converts(op)))
    types = dict.fromkeys(type_ for op in run for type_ in op.ops)
    return draft.launch([_stage(op, names) for op in run], main.layer, list(types))


def _stage(op: ops.Map | ops.Reduce, names: Mapping[Name, Name]) -> ir.Stage:
    out = names[op.out]
    inputs = tuple(names[name] for name in op.inputs)
    if isinstance(op, ops.Map):
        return ir.Map(out, inputs, op.function)
    extras = tuple(names[name] for name in op.extras)
    return ir.Reduce(out, inputs, op.kind, op.formula, epilogue=op.epilogue, extras=extras)


def pool_kernel(op: ops.Pool, placement: Placement) -> Launch:
    rank = len(op.taps) + 2
    draft = Draft(placement)
    x, out, *extras = (
        arranged(ranked(placement.views[name], rank), ops.channels_last(rank))
        for name in (op.x, op.out, *op.extras)
    )
    batch = draft.axis("b", out.shape[0], "rows")
    pixels = draft.numbered_axes("p", out.shape[1:-1], "rows")
    channels = draft.axis("c", out.shape[-1], "rows")
    taps = draft.numbered_axes("t", op.taps, "sum")
    axes = [batch, *pixels, channels]
    fill = value_range(x.dtype)[0] if op.kind == "max" else 0
    source = draft.tensor("x", x, [batch, *windows(op, pixels, taps), channels], fill)
    others = tuple(draft.tensor(f"e{i}", view, axes) for i, view in enumerate(extras))
    result = draft.tensor("y", out, axes)
    stage = ir.Reduce(result, (source,), op.kind, epilogue=op.epilogue, extras=others)
    return draft.launch([stage], op.layer, op.ops)


def pad_kernel(op: ops.Pad, placement: Placement) -> Launch:
    order = memory_order(placement.views[op.out])
    draft = Draft(placement)
    x, out = (arranged(placement.views[name], order) for name in (op.x, op.out))
    axes = draft.numbered_axes("a", out.shape, "rows")
    shifted = [Dim(name, start=-op.before[axis]) for name, axis in zip(axes, order, strict=True)]
    source = draft.tensor("x", x, shifted, op.value)
    stage = ir.Map(draft.tensor("y", out, list(map(Dim, axes))), (source,), IDENTITY)
    return draft.launch([stage], op.layer, op.ops)


def gather_kernel(op: ops.Gather, placement: Placement) -> Launch:
    x, indices, out = (placement.views[name] for name in (op.x, op.indices, op.out))
    before, after = range(op.axis), range(op.axis + 1, len(x.shape))
    indexed = range(1 if op.along else len(indices.shape))
    # Along the axes that the indices decide, the source stands still.
    source = replace(arranged(x, [*before, *(None for _ in indexed), *after]), shape=out.shape)
    if not op.along:
        indices = arranged(indices, [*(None for _ in before), *indexed, *(None for _ in after)])
    order = memory_order(out)
    draft = Draft(placement)
    axes = draft.numbered_axes("a", arranged(out, order).shape, "rows")
    picks, table, result = (
        draft.tensor(name, arranged(view, order), axes)
        for name, view in (("indices", indices), ("x", source), ("y", out))
    )
    stage = ir.Gather(result, table, picks, count=x.shape[op.axis], stride=x.strides[op.axis])
    return draft.launch([stage], op.layer, op.ops)
