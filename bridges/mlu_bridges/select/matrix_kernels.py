"""The kernels of products."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.dims import Dim
from mlu_bridges.kernel.launch import TABLE, Address, Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, ranked, split, split_last
from mlu_bridges.select.draft import Draft, windows
from mlu_sim.dtypes import Shape
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import View

Dims: TypeAlias = Sequence[Dim | Name | None]


class _Side(NamedTuple):
    """A factor or the result, with what is shaped like it: a zero point, or the extras."""

    main: View
    others: list[View]
    scales: View | None = None
    places: View | None = None

    def changed(self, change: Callable[[View], View]) -> "_Side":
        packing = (view and change(view) for view in (self.scales, self.places))
        return _Side(change(self.main), list(map(change, self.others)), *packing)


class _Sides(NamedTuple):
    x: _Side
    w: _Side
    out: _Side


class _Depth(NamedTuple):
    """The axes along which each operand follows the channels of the sum. All share the first."""

    x: list[Name]
    w: list[Name]
    places: list[Name | None]


def _sides(op: ops.Product, placement: Placement, rank: int | None = None) -> _Sides:
    views = placement.views
    out_rank = rank or len(views[op.out].shape)

    def side(*names: Name | int, more_axes: int = 0) -> _Side:
        rank = out_rank + more_axes
        main, *others = (ranked(views[name], rank) for name in names if isinstance(name, Name))
        return _Side(main, others)

    def optional(name: Name | None, more_axes: int = 0) -> View | None:
        return side(name, more_axes=more_axes).main if name else None

    more = op.depth_axes - 1
    x, w = side(op.x, op.x_zero), side(op.w, op.w_zero, *op.w_extras, more_axes=more)
    return _Sides(
        x._replace(scales=optional(op.x_scales)),
        w._replace(scales=optional(op.w_scales, more), places=optional(op.w_places, more)),
        side(op.out, *op.extras),
    )


def _depth_sizes(op: ops.Product, w: _Side) -> Shape:
    return np.broadcast_shapes(*(view.shape for view in (w.main, *w.others)))[-op.depth_axes :]


def _with_depth(op: ops.Product, sides: _Sides, draft: Draft) -> tuple[_Sides, _Depth]:
    """A packed filter has blocks, so the last axis of x is split likewise."""
    blocks, *within = _depth_sizes(op, sides.w)
    k = draft.axis("k", blocks, "sum")
    if not within:
        return sides, _Depth([k], [k], [])
    terms = math.prod(within) * op.terms_in_a_code
    x_axes = [k, draft.axis("term", terms, "whole")]
    w_axes = [k, *draft.numbered_axes("j", within, "whole")]
    places = sides.w.places
    place_axes = [k, draft.axis("place", places.shape[-2], "whole"), None] if places else []
    x = sides.x._replace(main=split_last(sides.x.main, (blocks, terms)))
    return sides._replace(x=x), _Depth(x_axes, w_axes, place_axes)


def matmul_kernel(op: ops.MatMul, placement: Placement) -> Launch:
    x, w, out = _sides(op, placement)
    batch = range(len(out.main.shape) - 2)
    w = w.changed(partial(arranged, axes=[*batch, None, *range(-op.depth_axes - 1, 0)]))
    return _matmul(op, _Sides(x, w, out), Draft(placement))


def _matmul(op: ops.Product, sides: _Sides, draft: Draft) -> Launch:
    """From x[*rows, K], w[*rows, N, K] and out[*rows, N]."""
    *row_sizes, width = sides.out.main.shape
    rows = draft.numbered_axes("m", row_sizes, "rows")
    columns = draft.axis("n", width, "columns")
    sides, depth = _with_depth(op, sides, draft)
    stage = partial(ir.MatMul, columns=columns, depth=depth.x[0])
    return _launch(op, sides, draft, stage, depth, rows, [*rows, columns], [*rows, columns])


def expert_kernel(op: ops.ExpertMatMul, placement: Placement) -> Launch:
    x, w, out = _sides(op, placement, rank=3)
    draft = Draft(placement)
    items = draft.axis("i", len(op.assumed) // len(ops.TileField), "rows")
    draft.axes[items] = replace(draft.axes[items], listed=op.assumed)
    rows = Dim(draft.axis("m", op.rows, "rows"), within=items)
    columns = draft.axis("n", out.main.shape[-1], "columns")
    sides, depth = _with_depth(op, _Sides(x, w, out), draft)
    stage = partial(ir.MatMul, columns=columns, depth=depth.x[0])
    expert = Dim(items, picked=True)
    dims: list[Dims] = [[None, rows], [expert, columns], [expert, rows, columns]]
    launch = _launch(op, sides, draft, stage, depth, *dims)
    table = placement.views[op.table]
    used_rows = sum(op.assumed[ops.TileField.ROWS :: len(ops.TileField)])
    macs = used_rows * out.main.shape[-1] * (op.useful_terms or x.main.shape[-1])
    addresses = {**launch.addresses, TABLE: Address(table.memory, table.offset)}
    return replace(launch, addresses=addresses, useful_macs=macs)


def conv_kernel(op: ops.Conv, placement: Placement) -> Launch:
    rank = len(op.strides) + 2
    draft = Draft(placement)
    x, w, out = _sides(op, placement)
    x, out = (side.changed(partial(arranged, axes=ops.channels_last(rank))) for side in (x, out))
    within = range(rank, rank + op.depth_axes - 1)
    w = w.changed(partial(arranged, axes=[*ops.channels_last(rank), *within]))
    channels = math.prod(_depth_sizes(op, w)) * op.terms_in_a_code
    group_count = x.main.shape[-1] // channels
    is_pointwise = group_count == 1 and set(w.main.shape[1 : rank - 1]) == {1}
    if is_pointwise and (pixels := _sampled(op, x.main, out.main)):
        w = w.changed(partial(arranged, axes=[*[None] * (rank - 1), 0, rank - 1, *within]))
        return _matmul(op, _Sides(x._replace(main=pixels), w, out), draft)
    x, out = (side.changed(partial(split, axis=rank - 1, groups=group_count)) for side in (x, out))
    w = w.changed(partial(split, axis=0, groups=group_count))
    return _conv(op, _Sides(x, w, out), draft)


def depthwise_kernels(op: ops.Depthwise, placement: Placement) -> Iterator[Launch]:
    """The shifts are the filters of a group. Outputs that are left over take a second kernel."""
    x, w, out = _sides(op, placement)
    pixel_axes = range(2, len(op.strides) + 2)
    x, out = (side.changed(partial(arranged, axes=[0, *pixel_axes, 1, None])) for side in (x, out))
    w = w.changed(partial(arranged, axes=[0, 1, *pixel_axes, None]))
    shifts, width, stride = w.main.shape[1], out.main.shape[-3], op.strides[-1]
    taps = math.prod(w.main.shape[2:-2]) * (w.main.shape[-2] - (shifts - 1) * stride)
    whole = width - width % shifts
    for first, stop in [(0, whole), (whole, width)][: 1 + (whole < width)]:
        count = min(shifts, stop - first)
        part = out.changed(partial(_abreast, outputs=range(first, stop), count=count))
        filters = w._replace(
            main=replace(w.main, shape=(w.main.shape[0], count, *w.main.shape[2:]))
        )
        strides = (*op.strides[:-1], stride * count)
        pads = (*op.pads[:-1], op.pads[-1] - first * stride)
        conv = replace(op, strides=strides, pads=pads)
        launch = _conv(conv, _Sides(x, filters, part), Draft(placement))
        yield replace(launch, useful_macs=math.prod(part.main.shape) * taps)


def _abreast(view: View, outputs: range, count: int) -> View:
    """[..., outputs, channels, 1] as [..., outputs / count, channels, count]."""
    *outer, width, channels, _ = view.shape
    *outer_strides, step, channel_step, _ = view.strides
    if width == 1:  # it broadcasts
        return view
    return replace(
        view,
        offset=view.offset + outputs.start * step * view.dtype.itemsize,
        shape=(*outer, len(outputs) // count, channels, count),
        strides=(*outer_strides, step * count, channel_step, step),
    )


def _conv(op: ops.Conv, sides: _Sides, draft: Draft) -> Launch:
    """From x[batch, *pixels, G, C], w[G, N, *taps, C] and out[batch, *pixels, G, N]."""
    out = sides.out
    tap_sizes = sides.w.main.shape[2 : -op.depth_axes]
    batch = draft.axis("b", out.main.shape[0], "rows")
    places = draft.numbered_axes("p", out.main.shape[1:-2], "rows")
    groups = draft.axis("g", out.main.shape[-2], "columns")
    filters = draft.axis("n", out.main.shape[-1], "columns")
    taps = draft.numbered_axes("t", tap_sizes, "sum")
    sides, depth = _with_depth(op, sides, draft)
    return _launch(
        op,
        sides,
        draft,
        partial(
            ir.Conv,
            columns=filters,
            depth=depth.x[0],
            batch=batch,
            pixels=tuple(places),
            groups=groups,
        ),
        depth,
        x_dims=[batch, *windows(op, places, taps), groups],
        w_dims=[groups, filters, *taps],
        out_dims=[batch, *places, groups, filters],
    )


def _sampled(op: ops.Conv, x: View, out: View) -> View | None:
    """The pixels that a window of one tap reads, unless some are padding."""
    axes = zip(out.shape[1:-1], op.strides, x.shape[1:-1], strict=True)
    if any(op.pads) or any((count - 1) * stride >= size for count, stride, size in axes):
        return None
    steps = zip(x.strides, (1, *op.strides, 1), strict=True)
    strides = tuple(stride * step for stride, step in steps)
    return replace(x, shape=(*out.shape[:-1], x.shape[-1]), strides=strides)


def _launch(
    op: ops.Product,
    sides: _Sides,
    draft: Draft,
    stage: Callable[..., ir.Product],
    depth: _Depth,
    x_dims: Dims,
    w_dims: Dims,
    out_dims: Dims,
) -> Launch:
    """The dims of the factors are those before their `depth`."""

    def zero(name: str, given: Name | int, side: _Side, dims: Dims) -> Name | int:
        if not isinstance(given, Name):
            return given
        return draft.tensor(
            name, side.others[0], [None if isinstance(d, Dim) and d.tap else d for d in dims]
        )

    def varying(view: View, dims: Dims) -> Dims:
        return [dim if size > 1 else None for dim, size in zip(dims, view.shape, strict=True)]

    def optional(name: str, view: View | None, dims: Dims) -> Name | None:
        return draft.as_in_memory(name, view, dims) if view else None

    whole_x, whole_w = [*x_dims, *depth.x], [*w_dims, *depth.w]
    w = draft.as_in_memory("w", sides.w.main, whole_w)
    stages: list[ir.Stage] = []
    if op.widen and op.wide_type:
        extras = (draft.as_in_memory(f"w{i}", own, whole_w) for i, own in enumerate(sides.w.others))
        codes = [w, *extras]
        axes = sorted(draft.axes_of(codes), key=lambda axis: draft.axes[axis].role == "columns")
        w = draft.buffer("wide", op.wide_type, axes, memory="wram")
        stages.append(ir.Map(w, tuple(codes), op.widen))
    fill = 0 if isinstance(op.x_zero, Name) else op.x_zero
    x = draft.as_in_memory("x", sides.x.main, whole_x, fill)
    operands = {
        "x_zero": zero("x_zero", op.x_zero, sides.x, whole_x),
        "w_zero": zero("w_zero", op.w_zero, sides.w, whole_w),
        "x_scales": optional("x_scales", sides.x.scales, [*x_dims, depth.x[0]]),
        "w_scales": optional("w_scales", sides.w.scales, whole_w),
        "w_places": optional("w_places", sides.w.places, [*w_dims, *depth.places]),
        "extras": tuple(
            draft.tensor(f"e{i}", own, varying(own, out_dims))
            for i, own in enumerate(sides.out.others)
        ),
    }
    y = draft.as_in_memory("y", sides.out.main, out_dims)
    product = stage(y, x, w, epilogue=op.epilogue, most_terms=op.most_terms, **operands)
    launch = draft.launch([*stages, product], op.layer, op.ops)
    if op.useful_terms is None:
        return launch
    return replace(launch, useful_macs=math.prod(sides.out.main.shape) * op.useful_terms)
