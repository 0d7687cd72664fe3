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
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, memory_order, ranked, split, split_last
from mlu_bridges.select.draft import Draft, windows
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import View

Dims: TypeAlias = Sequence[Dim | Name | None]


class _Side(NamedTuple):
    """A factor or the result, with what is shaped like it: a zero point, or the extras."""

    main: View
    others: list[View]

    def changed(self, change: Callable[[View], View]) -> "_Side":
        return _Side(change(self.main), list(map(change, self.others)))


class _Sides(NamedTuple):
    x: _Side
    w: _Side
    out: _Side


def _depth_axes(op: ops.Product) -> int:
    return op.depth_axes if isinstance(op, ops.MatMul) else 1


def _sides(op: ops.Product, placement: Placement) -> _Sides:
    out_rank = len(placement.views[op.out].shape)

    def side(*names: Name | int, more_axes: int = 0) -> _Side:
        rank = out_rank + more_axes
        main, *others = (ranked(placement.views[n], rank) for n in names if isinstance(n, Name))
        return _Side(main, others)

    return _Sides(
        side(op.x, op.x_zero),
        side(op.w, op.w_zero, *op.w_extras, more_axes=_depth_axes(op) - 1),
        side(op.out, *op.extras),
    )


def matmul_kernel(op: ops.MatMul, placement: Placement) -> Launch:
    x, w, out = _sides(op, placement)
    batch = range(len(out.main.shape) - 2)
    w = w.changed(partial(arranged, axes=[*batch, None, *range(-op.depth_axes - 1, 0)]))
    launch = _matmul(op, _Sides(x, w, out), Draft(placement))
    if not op.padding:
        return launch
    return replace(launch, useful_macs=math.prod(out.main.shape) * (x.main.shape[-1] - op.padding))


def _matmul(op: ops.Product, sides: _Sides, draft: Draft) -> Launch:
    """From x[*rows, K], w[*rows, N, K] and out[*rows, N]."""
    *row_sizes, width = sides.out.main.shape
    rows = draft.numbered_axes("m", row_sizes, "rows")
    columns = draft.axis("n", width, "columns")
    shapes = (view.shape for view in (sides.w.main, *sides.w.others))
    blocks, *within = np.broadcast_shapes(*shapes)[-_depth_axes(op) :]
    depth = [draft.axis("k", blocks, "sum"), *draft.numbered_axes("j", within, "whole")]
    sides = sides._replace(x=sides.x.changed(partial(split_last, sizes=(blocks, *within))))
    stage = partial(ir.MatMul, columns=columns, depth=depth[0])
    return _launch(
        op, sides, draft, stage, [*rows, *depth], [*rows, columns, *depth], [*rows, columns]
    )


def conv_kernel(op: ops.Conv, placement: Placement) -> Launch:
    rank = len(op.strides) + 2
    draft = Draft(placement)
    channels_last = partial(arranged, axes=ops.channels_last(rank))
    x, w, out = (side.changed(channels_last) for side in _sides(op, placement))
    _, *tap_sizes, channels = w.main.shape
    group_count = x.main.shape[-1] // channels
    if group_count == 1 and set(tap_sizes) == {1} and (pixels := _sampled(op, x.main, out.main)):
        w = w.changed(partial(arranged, axes=[*[None] * (rank - 1), 0, -1]))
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
    _, _, *tap_sizes, channels = sides.w.main.shape
    batch = draft.axis("b", out.main.shape[0], "rows")
    places = draft.numbered_axes("p", out.main.shape[1:-2], "rows")
    groups = draft.axis("g", out.main.shape[-2], "columns")
    filters = draft.axis("n", out.main.shape[-1], "columns")
    taps = draft.numbered_axes("t", tap_sizes, "sum")
    depth = draft.axis("k", channels, "sum")
    return _launch(
        op,
        sides,
        draft,
        partial(
            ir.Conv, columns=filters, depth=depth, batch=batch, pixels=tuple(places), groups=groups
        ),
        x_dims=[batch, *windows(op, places, taps), groups, depth],
        w_dims=[groups, filters, *taps, depth],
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
    x_dims: Dims,
    w_dims: Dims,
    out_dims: Dims,
) -> Launch:
    def zero(name: str, given: Name | int, side: _Side, dims: Dims) -> Name | int:
        if not isinstance(given, Name):
            return given
        return draft.tensor(
            name, side.others[0], [d if isinstance(d, Name) else None for d in dims]
        )

    def as_in_memory(name: str, view: View, dims: Dims, fill: float = 0) -> Name:
        """The array takes its operands either way round, so copies need not transpose them."""
        order = memory_order(view)
        return draft.tensor(name, arranged(view, order), [dims[axis] for axis in order], fill)

    w = as_in_memory("w", sides.w.main, w_dims)
    stages: list[ir.Stage] = []
    if op.widen:
        codes = [w, *(as_in_memory(f"w{i}", own, w_dims) for i, own in enumerate(sides.w.others))]
        axes = sorted(draft.axes_of(codes), key=lambda axis: draft.axes[axis].role == "columns")
        w = draft.buffer("wide", sides.x.main.dtype, axes, memory="wram")
        stages.append(ir.Map(w, tuple(codes), op.widen))
    x = as_in_memory("x", sides.x.main, x_dims, 0 if isinstance(op.x_zero, Name) else op.x_zero)
    x_zero = zero("x_zero", op.x_zero, sides.x, x_dims)
    w_zero = zero("w_zero", op.w_zero, sides.w, w_dims)
    extras = [draft.tensor(f"e{i}", view, out_dims) for i, view in enumerate(sides.out.others)]
    product = stage(
        as_in_memory("y", sides.out.main, out_dims),
        x,
        w,
        x_zero=x_zero,
        w_zero=w_zero,
        epilogue=op.epilogue,
        extras=tuple(extras),
        most_terms=op.most_terms,
    )
    return draft.launch([*stages, product], op.layer, op.ops)
