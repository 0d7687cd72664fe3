"""Kernels for the matrix unit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from mlu_bridges import graph as ops
from mlu_bridges.schedule.axes import arranged, memory_order, merged, ranked
from mlu_bridges.schedule.workload import (
    Axis,
    Dim,
    Job,
    MatrixCost,
    Stream,
    Tiles,
    Workload,
    stream,
    temporary,
    window_dims,
)
from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import INT64, Shape, matrix_format, sum_type
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import WRAM, View
from mlu_sim.timing.costs import spilled_passes

_GROUP_GRANULE = 16


def _operands(op: ops.Product, views: Mapping[Name, View], rank: int) -> list[list[View]]:
    """The views that are shaped like x, like w and like the result."""
    names = ([op.x, op.x_zero], [op.w, op.w_zero], [op.out, *op.extras])
    return [[ranked(views[n], rank) for n in group if isinstance(n, Name)] for group in names]


def matmul_job(op: ops.MatMul, views: Mapping[Name, View], chip: Chip) -> Job:
    rank = len(views[op.out].shape)
    xs, ws, outs = _operands(op, views, rank)
    ws = [arranged(w, [*range(rank - 2), None, rank - 2, rank - 1]) for w in ws]
    return _matmul(op, xs, ws, outs, chip)


def _matmul(op: ops.Product, xs: list[View], ws: list[View], outs: list[View], chip: Chip) -> Job:
    """From x[*rows, K], w[*rows, N, K] and out[*rows, N]."""
    *rows, columns = outs[0].shape
    lead, depth = list(range(len(rows))), xs[0].shape[-1]
    full = (
        [arranged(x, [*lead, None, -1]) for x in xs]
        + ws
        + [arranged(o, [*lead, -1, None]) for o in outs]
    )
    sizes, _, heads = merged(tuple(rows), [ws[0].shape[i] > 1 for i in lead], full)
    if not sizes or heads[len(xs)].shape[-1] > 1:  # the instruction's M axis shares its filter
        sizes, heads = [*sizes, 1], [arranged(head, [*range(len(sizes)), None]) for head in heads]
    m, n, k = range(len(sizes) - 1, len(sizes) + 2)
    lined = [
        replace(head, shape=head.shape + view.shape[-2:], strides=head.strides + view.strides[-2:])
        for head, view in zip(heads, full, strict=True)
    ]
    wanted = (
        [[*range(m), m, k]] * len(xs)
        + [[*range(m), n, k]] * len(ws)
        + [[*range(m), m, n]] * len(outs)
    )
    streams = [stream(arranged(view, axes), axes) for view, axes in zip(lined, wanted, strict=True)]
    axes = [Axis(size, "m") for size in sizes]
    axes += [Axis(columns, "n", chip.matrix.cols), Axis(depth, "k", chip.matrix.rows)]
    batch = tuple(i for i in range(m) if lined[len(xs)].shape[i] > 1)
    gemm = (tuple(i for i in range(n) if i not in batch), (n,), (k,), (), batch)
    return _job(op, axes, streams, gemm, isa.MatMul, chip)


def conv_job(op: ops.Conv, views: Mapping[Name, View], chip: Chip) -> Job:
    rank = len(views[op.out].shape)
    last = ops.channels_last(rank)
    xs, ws, outs = (
        [arranged(view, last) for view in group] for group in _operands(op, views, rank)
    )
    taps, groups = ws[0].shape[1:-1], xs[0].shape[-1] // ws[0].shape[-1]
    reached = [
        (n - 1) * s < size
        for n, s, size in zip(outs[0].shape[1:], op.strides, xs[0].shape[1:], strict=False)
    ]
    if groups == 1 and set(taps) == {1} and not any(op.pads) and all(reached):
        steps = zip(xs[0].strides, (1, *op.strides, 1), strict=True)
        shape = (*outs[0].shape[:-1], xs[0].shape[-1])
        xs[0] = replace(xs[0], shape=shape, strides=tuple(a * b for a, b in steps))
        return _matmul(op, xs, [arranged(w, [*[None] * (rank - 1), 0, -1]) for w in ws], outs, chip)
    xs, outs = ([_split(view, rank - 1, groups) for view in group] for group in (xs, outs))
    ws = [_split(w, 0, groups) for w in ws]
    *rows, _, filters = outs[0].shape
    g, n, first_tap = rank - 1, rank, rank + 1
    tap_axes, k = range(first_tap, first_tap + len(taps)), first_tap + len(taps)
    dims = (Dim(0), *window_dims(op, tap_axes), Dim(g), Dim(k))
    streams = [Stream(xs[0], dims, fill=op.x_zero if isinstance(op.x_zero, int) else 0)]
    streams += [stream(zero, [None] * (rank + 1)) for zero in xs[1:]]
    streams += [stream(w, [g, n, *tap_axes, k]) for w in ws]
    streams += [stream(out, range(rank + 1)) for out in outs]
    axes = [Axis(size, "m") for size in rows]
    axes += [
        Axis(groups, "n", _GROUP_GRANULE if filters == 1 else 1),
        Axis(filters, "n", chip.matrix.cols),
    ]
    axes += [*(Axis(size, "k") for size in taps), Axis(ws[0].shape[-1], "k", chip.matrix.rows)]
    gemm = (tuple(range(g)), (n,), (*tap_axes, k), (g,), ())
    return _job(
        op, axes, streams, gemm, partial(isa.Conv, strides=op.strides, dilations=op.dilations), chip
    )


def _split(view: View, axis: int, groups: int) -> View:
    """With an axis of channels split into groups and channels."""
    size, stride = view.shape[axis], view.strides[axis]
    groups = groups if size > 1 else 1
    shape = (*view.shape[:axis], groups, size // groups, *view.shape[axis + 1 :])
    strides = (*view.strides[:axis], stride * (size // groups), stride, *view.strides[axis + 1 :])
    return replace(view, shape=shape, strides=strides)


def _job(
    op: ops.Product,
    axes: Sequence[Axis],
    streams: Sequence[Stream],
    gemm: tuple[Shape, ...],
    instruction: Callable[..., isa.MatMul | isa.Conv],
    chip: Chip,
) -> Job:
    """`streams` are x and its zero point, w and its zero point, the result and the extras."""
    rest = iter(streams)
    x, x_zero = next(rest), [next(rest)] if isinstance(op.x_zero, Name) else []
    w, w_zero = next(rest), [next(rest)] if isinstance(op.w_zero, Name) else []
    out, *extras = rest
    # The array takes filters either way round, so they keep the order that they have in memory.
    w = replace(w, memory=WRAM, order=tuple(memory_order(w.view)), shareable=True)
    inputs = (w, replace(x, shareable=True), *x_zero, *w_zero, *extras)

    def compute(tiles: Tiles) -> list[isa.Work]:
        w, x, *others = tiles.inputs
        given = {"x_zero": op.x_zero, "w_zero": op.w_zero}
        zeros = {key: others.pop(0) if isinstance(z, Name) else z for key, z in given.items()}
        return [
            instruction(tiles.outputs[0], x, w, **zeros, epilogue=op.epilogue, extras=tuple(others))
        ]

    number_format = matrix_format(x.view.dtype, w.view.dtype)
    assert number_format
    cost = MatrixCost(number_format, gemm, spilled_passes(chip, op.epilogue))
    sums = temporary(INT64 if op.most_terms else sum_type(x.view.dtype, w.view.dtype), out)
    workload = Workload(tuple(axes), inputs, (out,), cost, partial=sums, most_terms=op.most_terms)
    return Job(workload, compute, op.layer, op.ops)
