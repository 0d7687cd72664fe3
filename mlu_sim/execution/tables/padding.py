"""Boxes that reach outside their views."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlu_sim.dtypes import INT64, DType, is_float
from mlu_sim.execution.products.packing import Factor
from mlu_sim.execution.tables.calls import NativeCall, Pointer, Strided
from mlu_sim.execution.tables.forwarding import Standin
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.nests import NO_PADDING, Padding, fill_call, loop_call
from mlu_sim.formula import Formula
from mlu_sim.isa.index import Ints, greatest, least
from mlu_sim.isa.operands import Box
from mlu_sim.trace import Scope


def padding_of(source: Standin, scope: Scope, memories: Memories) -> Padding:
    """For a loop nest that reads the box where it lies."""
    if source.fill is None:
        return NO_PADDING
    box, tile = source.place, source.tile
    assert isinstance(box, Box)
    shape = tuple(scope.values(tile.shape))
    positions, sizes = [], []
    for axis, (start, size) in enumerate(zip(box.origin, box.view.shape, strict=True)):
        if not scope.stays_within(start, tile.shape[axis], size):
            steps = tuple(int(own == axis) for own in range(len(shape)))
            positions.append(source.seen(Strided(0, scope.value(start), INT64, shape, steps)))
            sizes.append(size)
    fill = _as_loaded(source.fill, tile.dtype)

    def blanks(count: int) -> Pointer:
        return Pointer(memories.add(np.full(count, fill, tile.dtype)), 0)

    return Padding(positions, sizes, blanks) if sizes else NO_PADDING


def padded_copy(
    out: Strided, source: Factor, origin: Sequence[Ints], limits: Sequence[int], fill: float
) -> list[NativeCall]:
    """Fill what lies before and after the view along each axis, and copy what is left.

    The source's zero point, which is one for all elements, is subtracted from both.
    """
    calls = []
    values = source.values
    for axis, (start, limit) in enumerate(zip(origin, limits, strict=True)):
        extent = out.shape[axis]
        if least(start) >= 0 and greatest(start + extent) <= limit:
            continue
        first, stop = _plain(np.clip(-start, 0, extent)), _plain(np.clip(limit - start, 0, extent))
        for margin in (out.part(axis, 0, first), out.part(axis, stop, _plain(extent - stop))):
            if greatest(margin.shape[axis]):
                calls.append(_margin_call(margin, _as_loaded(fill, values.dtype), source.zero))
        out = out.part(axis, first, _plain(stop - first))
        values = replace(values.part(axis, first, 0), shape=out.shape)
    return [*calls, loop_call(out, replace(source, values=values).operands, source.centred)]


def _margin_call(margin: Strided, fill: float, zero: Strided | int) -> NativeCall:
    if isinstance(zero, Strided):
        return loop_call(margin, [zero], Formula.of(lambda term: fill - term, 1))
    return fill_call(margin, fill - zero)


def _as_loaded(fill: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(fill).astype(dtype)) if is_float(dtype) else int(fill)


def _plain(values: Ints) -> Ints:
    """One integer where all instances agree."""
    return least(values) if least(values) == greatest(values) else values
