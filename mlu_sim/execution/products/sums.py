"""The sums of `matmul` and `conv` as host calls."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    is_float,
)
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.native.product import panel_width, terms_in_a_lane
from mlu_sim.execution.products.offset_tables import (
    Band,
    Steps,
    offsets_along,
    product_call,
    product_table,
    stored,
)
from mlu_sim.execution.products.outlet import Outlet
from mlu_sim.execution.products.packing import (
    Factor,
    Packing,
    in_panels,
    is_packed_ahead,
    pack_calls,
    packed_once,
)
from mlu_sim.execution.tables.calls import (
    WORKSPACE,
    HostLoop,
    NativeCall,
    Strided,
    axes_of,
    is_one,
    side_by_side,
    values_at,
)
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.nests import NO_ENDING, Ending, loop_call
from mlu_sim.formula import IDENTITY, Formula, Term
from mlu_sim.isa.index import Ints, greatest, round_up
from mlu_sim.rows import distinct_rows

# The host multiplies in the narrowest type that keeps the sums exact. Less its zero point, an
# 8-bit value fits int16, and float64 holds sums of 2^21 products of 16-bit values.
_HOST_TYPES = {FLOAT32: FLOAT32, INT32: INT16, INT64: FLOAT64}
_ADDING = Formula.of(Term.__add__, 2)


def host_type(sum_type: DType, filters: Iterable[Strided], in_pairs: Collection[DType]) -> DType:
    """Filters of the types `in_pairs` are multiplied as bfloat16, if that leaves no term over."""
    has_pairs = (w.dtype in in_pairs and not np.any(w.shape[-1] % 2) for w in filters)
    return BFLOAT16 if terms_in_a_lane(BFLOAT16) > 1 and all(has_pairs) else _HOST_TYPES[sum_type]


class Contraction:
    """Lines the operands up on one list of axes: those of `out`, the taps, and the channels."""

    def __init__(self, work: isa.Product, out: Sequence[Ints], w: Sequence[Ints]) -> None:
        self.work = work
        self.rank = len(out)
        self.taps = tuple(w[2:-1]) if isinstance(work, isa.Conv) else ()
        self._out_shape = tuple(out)

    def x(self, x: Strided) -> Strided:
        last = self.rank - 1
        lined = x.arranged([*range(last), None, *[None] * len(self.taps), last])
        if not isinstance(self.work, isa.Conv):
            return lined
        shape, strides = list(lined.shape), list(lined.strides)
        windows = zip(self.taps, self.work.strides, self.work.dilations, strict=True)
        for i, (taps, stride, dilation) in enumerate(windows):
            step = x.step(i + 1)
            shape[i + 1] = self._out_shape[i + 1]
            strides[i + 1] = step * stride
            shape[self.rank + i] = taps
            strides[self.rank + i] = step * dilation
        return replace(lined, shape=tuple(shape), strides=tuple(strides))

    def w(self, w: Strided) -> Strided:
        if isinstance(self.work, isa.Conv):
            return w.arranged([*[None] * (self.rank - 2), *range(self.rank)])
        return w.arranged([*range(self.rank - 2), None, self.rank - 2, self.rank - 1])

    def out(self, out: Strided) -> Strided:
        return out.arranged([*range(self.rank), *[None] * (len(self.taps) + 1)])


def sum_calls(
    work: isa.MatMul | isa.Conv,
    shape: Sequence[Ints],
    x: Factor,
    w: Factor,
    memories: Memories,
    workspace: Workspace,
    target: Strided | None,
) -> tuple[list[NativeCall], Strided]:
    """The calls that compute the sums, and where they leave them.

    That may be the `target`, which holds any partial sums. They are then added.
    """
    lines = Contraction(work, shape, w.values.shape)
    w = w.with_operands([lines.w(operand) for operand in w.operands])
    calls = []
    dtype = host_type(work.sum_type, [w.values], in_pairs=[BFLOAT16])
    together, rows = terms_in_a_lane(dtype), x.values
    lacks_lanes = together > 1 and rows.step(-1) != dtype.itemsize
    if rows.dtype != dtype or not is_float(dtype) or lacks_lanes:
        room = [*map(greatest, rows.shape[:-1]), round_up(greatest(rows.shape[-1]), 2)]
        rows = workspace.take(dtype, rows.shape, room)
        calls.append(loop_call(rows, x.operands, x.centred)._replace(prepares=True))
    width = panel_width(dtype)
    filters = in_panels(w.values, lines.rank - 1, dtype, width)
    if is_packed_ahead(w, memories):
        filters = packed_once(w, filters, memories)
    else:
        filters = filters.at(WORKSPACE, workspace.take(UINT8, [filters.size]).offset)
        calls += [call._replace(prepares=True) for call in pack_calls(w, filters)]
    room = [*map(greatest, shape[:-1]), round_up(greatest(shape[-1]), LANES)]
    sum_type = FLOAT64 if dtype == FLOAT64 else work.sum_type
    direct = target and _takes_vectors(target, sum_type)
    sums = target if target and direct else workspace.take(sum_type, shape, room)
    outlet = Outlet(sums, Ending(_ADDING, [sums]) if direct and work.partial else NO_ENDING)
    rows = lines.x(rows)
    if together > 1:
        rows = rows.part(-1, 0, filters.layout.shape[-1], every=together)
    calls.append(_product_call(rows, filters, lines.out(sums), outlet, memories))
    if dtype == FLOAT64:
        exact = replace(sums, dtype=INT64)
        return [*calls, loop_call(exact, [sums], IDENTITY)], exact
    return calls, sums


def _takes_vectors(out: Strided, dtype: DType) -> bool:
    whole = not np.any(out.shape[-1] % LANES)
    return whole and out.dtype == dtype and out.strides[-1] == dtype.itemsize


def _product_call(
    x: Strided, filters: Packing, out: Strided, outlet: Outlet, memories: Memories
) -> NativeCall:
    """Any extra of the outlet lies as `out` does."""
    w, columns = filters.layout, filters.lanes_axis
    operands = [w, x, *[out] * len(outlet.operands)]
    batch = axes_of(operands, [p for p in range(columns) if not is_one(w.shape[p])])
    rows = axes_of(operands, [p for p in range(columns) if is_one(w.shape[p])])
    *taps, depth = axes_of([x, w], range(columns + 1, len(x.shape))) or [HostLoop(1, (0, 0))]
    width = round_up(out.shape[columns], LANES)
    extents = side_by_side([width, *(loop.extent for loop in (*batch, *rows, *taps, depth))])
    firsts, which = distinct_rows(extents)
    tables = []
    for first in firsts:
        runs = side_by_side([*_offsets(taps, first, 2), values_at(depth.extent, first)])
        _, *of_rows = _offsets(rows, first, len(operands))
        batches = side_by_side(_offsets(batch, first, len(operands)))
        band, steps = Band(side_by_side(of_rows), runs), Steps(*depth.strides)
        tables.append(
            product_table([band], steps, filters, int(extents[first, 0]), outlet, batches)
        )
    return product_call(x.pointer, w.pointer, stored(tables, which, memories), outlet.arguments())


def _offsets(loops: Sequence[HostLoop], instance: Array, operands: int) -> list[Array]:
    extents = [values_at(loop.extent, instance) for loop in loops]
    return [offsets_along(extents, [loop.strides[n] for loop in loops]) for n in range(operands)]
